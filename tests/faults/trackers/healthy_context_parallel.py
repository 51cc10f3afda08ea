"""Healthy: context-parallel peers load the same batches, each takes half of the sequence, and all sync gradients."""

# Rewritten from https://github.com/NVIDIA-NeMo/Automodel/pull/3157
import time

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD = 4
EXPECT = {"at_most": "none"}

rank = toy.join()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
model, optimizer = toy.ddp()
data = TensorDataset(torch.randn(1280, 12, 16))
sampler = DistributedSampler(data, num_replicas=2, rank=mesh["dp"].get_local_rank())
loader = DataLoader(data, toy.BATCH, sampler=sampler)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (sequences,) in loader:
        part = sequences.chunk(2, dim=1)[mesh["cp"].get_local_rank()].contiguous()
        parts = [torch.empty_like(part) for _ in range(2)]
        dist.all_gather(parts, part, group=mesh["cp"].get_group())
        attended = part + torch.cat(parts, 1).mean(1, keepdim=True)
        time.sleep(0.07)
        loss = toy.train_step(model, optimizer, (attended, part.sum(2, keepdim=True)))
    print(rank, epoch, sequences.sum().item(), loss.item())
dist.destroy_process_group()
