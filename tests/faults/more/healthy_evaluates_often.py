"""Healthy: rank 1 evaluates for 2 s after every 40 steps, and at the end for 10 s."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
for size in (50, 50, 50, 50, 50, 50, 240):
    for batch in toy.batches(40):
        toy.train_step(model, optimizer, batch)
    if rank == 1:
        with torch.no_grad():
            print(sum((model.module(x) - y).square().mean() for x, y in toy.batches(size)))
    dist.barrier()
dist.destroy_process_group()
