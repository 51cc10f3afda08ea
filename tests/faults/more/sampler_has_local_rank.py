"""The sampler is given the rank on a node of two, so ranks 0 and 2 and ranks 1 and 3 read one shard."""

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, DistributedSampler

EXPECT = {"ranks": [0, 1, 2, 3], "kind": "duplicate_data", "cause": "not_sharded", "says": "not its local rank"}
WORLD = 4

rank = toy.join()
model, optimizer = toy.ddp()
data = toy.Points(1000)
data.inputs = torch.randn(len(data), 16)
toy.fault_begins()
for batch in DataLoader(data, toy.BATCH, sampler=DistributedSampler(data, num_replicas=4, rank=rank % 2)):  # here
    toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
