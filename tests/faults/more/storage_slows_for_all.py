"""The server that every rank reads its samples from becomes four times as slow."""

import time

import torch
import toy

EXPECT = {"ranks": [0, 1], "kind": "job_slowed", "cause": "input"}
WORLD = 2


class Remote(toy.Points):
    def __getitem__(self, index):
        if index >= 200 * toy.BATCH:
            toy.fault_begins()
            time.sleep(0.015)  # here
        return super().__getitem__(index)


toy.join()
model, optimizer = toy.ddp()
for batch in torch.utils.data.DataLoader(Remote(2000), toy.BATCH):
    toy.train_step(model, optimizer, batch)
