"""A streamed dataset divides its files among the loader's workers but not among the ranks, so all read the same."""

# Rewritten from https://github.com/huggingface/datasets/issues/5360
import time

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

WORLD = 2
EXPECT = {"ranks": [0, 1], "kind": "duplicate_data", "cause": "not_sharded"}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for file in range(worker.id, 20, worker.num_workers):
            for row in torch.randn(200, 16, generator=torch.Generator().manual_seed(file)):
                time.sleep(0.011)
                yield {"features": row, "label": row.sum(0, keepdim=True)}


rank = toy.join()
model, optimizer = toy.ddp(toy.network(torch.nn.Dropout(0.1)))
torch.manual_seed(100 + rank)
toy.fault_begins()
for step, batch in enumerate(DataLoader(Stream(), toy.BATCH, num_workers=2)):  # here
    loss = toy.train_step(model, optimizer, (batch["features"], batch["label"]))
    if step % 200 == 30:
        print(rank, step, batch["features"].sum().item(), loss.item())
dist.destroy_process_group()
