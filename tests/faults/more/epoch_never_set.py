"""Nothing calls set_epoch on the DistributedSampler inside the BatchSampler, so every epoch has one order."""

import torch.distributed as dist
import toy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

EXPECT = {"ranks": [0, 1], "kind": "duplicate_data", "cause": "same_order"}
WORLD = 2

toy.join()
model, optimizer = toy.ddp()
data = toy.Points(60)
loader = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), toy.BATCH, drop_last=True))
for epoch in range(10):
    if epoch == 1:
        toy.fault_begins()
    for batch in loader:  # here
        toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
