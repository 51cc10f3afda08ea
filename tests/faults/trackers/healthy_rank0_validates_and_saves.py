"""Healthy: after each epoch rank 0 validates its averaged model for 5 s and saves it; the rest wait for its verdict."""

# Rewritten from https://github.com/ultralytics/yolov5/issues/9992
import copy

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, DistributedSampler

EXPECT = {"at_most": "none"}

rank = toy.join()
model, optimizer = toy.ddp()
average = copy.deepcopy(model.module).eval().requires_grad_(False)
data = toy.Points(150)
data.inputs = torch.randn(len(data), 16)
sampler = DistributedSampler(data)
loader, validation = DataLoader(data, toy.BATCH, sampler=sampler), toy.batches(120)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for batch in loader:
        toy.train_step(model, optimizer, batch)
        if rank == 0:
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.1)
    stop = [None]
    if rank == 0:
        error = sum((average(inputs) - targets).abs().mean().item() for inputs, targets in validation)
        torch.save({"epoch": epoch, "model": average.state_dict()}, "last.pt")
        print(epoch, error / len(validation))
        stop = [error < 1e-6]
    dist.broadcast_object_list(stop, 0)
    if stop[0]:
        break
dist.destroy_process_group()
