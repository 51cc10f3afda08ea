"""A sample of rank 1 has no label, and its loader's worker raises."""

import torch
import toy

EXPECT = {"ranks": [1], "kind": "rank_died", "cause": "exception", "says": "raised KeyError: 'label'"}
WORLD = 2


class Records(toy.Points):
    def __getitem__(self, index):
        if rank == 1 and index == 200:
            toy.fault_begins()
            return {"text": ""}["label"]  # here
        return super().__getitem__(index)


rank = toy.join()
model, optimizer = toy.ddp()
for batch in torch.utils.data.DataLoader(Records(2000), toy.BATCH, num_workers=1):
    toy.train_step(model, optimizer, batch)
