"""Healthy: the dataset keeps each decoded sample, 200 MB in a first epoch of 35 s, and grows no more."""

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader

WORLD = 2
EXPECT = {"at_most": "none"}


decoded = {}


class Cached(toy.Points):
    def __getitem__(self, index):
        if index in decoded:
            return decoded[index][0]
        decoded[index] = super().__getitem__(index), torch.ones(10_000)
        return decoded[index][0]


toy.join()
model, optimizer = toy.ddp()
loader = DataLoader(Cached(700), toy.BATCH)
for _ in range(2):
    for batch in loader:
        toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
