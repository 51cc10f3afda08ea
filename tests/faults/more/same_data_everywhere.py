"""No DistributedSampler, and one seed: every rank trains on the same batches."""

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader

EXPECT = {"ranks": [0, 1, 2], "kind": "duplicate_data", "cause": "not_sharded"}

rank = toy.join()
model, optimizer = toy.ddp()
data = toy.Points(350)
data.inputs = torch.randn(len(data), 16)
toy.fault_begins()
for step, batch in enumerate(DataLoader(data, toy.BATCH, shuffle=True)):  # here
    loss = toy.train_step(model, optimizer, batch)
    if step == 30:
        print(rank, "loss", loss.item())
dist.destroy_process_group()
