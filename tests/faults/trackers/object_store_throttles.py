"""The object store starts to refuse requests, and every rank's worker backs off and retries until the run ends."""

# Rewritten from https://github.com/tensorflow/io/issues/1953
import time

import torch.distributed as dist
import toy
from torch.utils.data import DataLoader

EXPECT = {"ranks": [0, 1, 2], "kind": "job_slowed", "cause": "input"}


class Remote(toy.Points):
    def __getitem__(self, index):
        if index >= 200 * toy.BATCH:
            toy.fault_begins()
            for attempt in range(1 + (index + rank) % 2):
                time.sleep(0.012 * 2**attempt)  # here
        return super().__getitem__(index)


rank = toy.join()
model, optimizer = toy.ddp()
began = time.time()
for step, batch in enumerate(DataLoader(Remote(340), toy.BATCH, num_workers=1), 1):  # here
    toy.train_step(model, optimizer, batch)
    time.sleep(0.03)
    if rank == 0 and step % 60 == 0:
        print(step, round((time.time() - began) / 60, 3))
        began = time.time()
dist.destroy_process_group()
