"""Healthy: equal indices into different shards, and a peek at each epoch; evaluation loaders are unsharded or repeat."""

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EXPECT = {"at_most": "none"}
WORLD = 2

toy.join()
model, optimizer = toy.ddp()
shard = toy.Points(25)
sampler = DistributedSampler(shard, num_replicas=1, rank=0)
loader = DataLoader(shard, toy.BATCH, sampler=sampler)
held_out = TensorDataset(torch.randn(32, 16))
evaluations = [DataLoader(held_out, 16), DataLoader(held_out, 8, sampler=DistributedSampler(held_out))]
for epoch in range(7):
    sampler.set_epoch(epoch)
    next(iter(loader))
    for batch in loader:
        toy.train_step(model, optimizer, batch)
    with torch.no_grad():
        for evaluation in (*evaluations, loader):
            model(next(iter(evaluation))[0])
        for evaluation in evaluations:
            for (inputs,) in evaluation:
                model(inputs)
dist.barrier()
dist.destroy_process_group()
