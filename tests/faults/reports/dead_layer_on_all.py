"""The model declares a layer that no rank uses, so DDP raises on every rank in the second step."""

import toy
from torch import nn

EXPECT = {"ranks": [0, 1, 2], "kind": ["rank_died", "collective_mismatch"], "cause": "unused_parameters", "says": "pooler"}  # fmt: skip


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pooler = toy.network(), nn.Linear(4, 4)

    def forward(self, inputs):
        return self.body(inputs)


toy.join()
model, optimizer = toy.ddp(Encoder())
toy.fault_begins()
for batch in toy.batches():
    toy.train_step(model, optimizer, batch)  # here
