"""Healthy: as in GRPO, rank 0 asks a server for 4 s for completions, broadcasts them, and all take eight steps."""

import time

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}

rank = toy.join()
model, optimizer = toy.ddp()
for _ in range(7):
    completions = torch.zeros(3, 8, 8, 16)
    if rank == 0:
        time.sleep(4)
        completions.normal_()
    dist.broadcast(completions, 0)
    for inputs in completions[rank]:
        time.sleep(0.05)
        toy.train_step(model, optimizer, (inputs, inputs.sum(1, keepdim=True)))
dist.destroy_process_group()
