"""Nobody calls set_epoch, so the shuffling DistributedSampler gives the same order in every epoch."""

# Rewritten from https://github.com/pytorch/pytorch/issues/31771
import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, DistributedSampler

EXPECT = {"ranks": [0, 1, 2], "kind": "duplicate_data", "cause": "same_order", "says": "set_epoch"}

rank = toy.join()
model, optimizer = toy.ddp()
data = toy.Points(180)
data.inputs = torch.randn(len(data), 16)
loader = DataLoader(data, toy.BATCH, sampler=DistributedSampler(data, shuffle=True), drop_last=True)
for epoch in range(9):
    if epoch == 1:
        toy.fault_begins()
    for step, batch in enumerate(loader):  # here
        toy.train_step(model, optimizer, batch)
        if step == 0 and rank == 0:
            print(epoch, batch[0].sum().item())
dist.destroy_process_group()
