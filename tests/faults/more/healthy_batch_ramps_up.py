"""Healthy: the batch grows fourfold after a warm-up, and the steps with it."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
WORLD = 2

toy.join()
model, optimizer = toy.ddp()
for size, steps in ((8, 200), (32, 80)):
    for batch in torch.utils.data.DataLoader(toy.Points(steps * size // toy.BATCH), size):
        toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
