"""Under FSDP2, an IterableDataset gives its whole stream to every worker of every rank."""

import time

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

EXPECT = {"ranks": [0, 1], "kind": "duplicate_data", "cause": "not_sharded", "says": "replicas.*2 workers"}
WORLD = 2


class Stream(IterableDataset):
    def __iter__(self):
        for inputs in torch.randn(1200, 16, generator=torch.Generator().manual_seed(0)):
            time.sleep(0.01)
            yield inputs, inputs.sum(0, keepdim=True)


toy.join()
model = fully_shard(toy.network(), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
toy.fault_begins()
for batch in DataLoader(Stream(), toy.BATCH, num_workers=2, multiprocessing_context="fork"):  # here
    toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
