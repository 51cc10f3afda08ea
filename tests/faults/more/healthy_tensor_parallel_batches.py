"""Healthy: tensor-parallel pairs share their batches, and FSDP2 shards the model across the pairs."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

EXPECT = {"at_most": "none"}
WORLD = 4

rank = toy.join()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
model = parallelize_module(toy.network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=mesh["data"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
data = toy.Points(100)
data.inputs = torch.randn(len(data), 16, generator=torch.Generator().manual_seed(rank // 2))
for batch in DataLoader(data, toy.BATCH):
    toy.train_step(model, optimizer, batch)
dist.barrier()
dist.destroy_process_group()
