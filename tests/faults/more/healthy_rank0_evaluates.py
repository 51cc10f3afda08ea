"""Healthy: rank 0 evaluates the inner module for 10 s while the others wait for its verdict."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}

rank = toy.join()
model, optimizer = toy.ddp(toy.network(torch.nn.BatchNorm1d(32)))
for epoch in range(2):
    for batch in toy.batches(60):
        toy.train_step(model, optimizer, batch)
    verdict = [None]
    if rank == 0 and epoch == 0:
        model.eval()
        with torch.no_grad():
            verdict = [sum((model.module(x) - y).square().mean().item() for x, y in toy.batches(240))]
        model.train()
    dist.broadcast_object_list(verdict, src=0)
dist.barrier()
dist.destroy_process_group()
