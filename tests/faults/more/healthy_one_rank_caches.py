"""Healthy: rank 1 keeps 1 MB a step for ten seconds, and then no more."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
cache = []
for batch in toy.batches(300):
    toy.train_step(model, optimizer, batch)
    if rank == 1 and len(cache) < 220:
        cache.append(torch.ones(250_000))
dist.destroy_process_group()
