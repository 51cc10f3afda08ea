"""One rank's gradient is NaN while every loss is finite, and nothing looks before the all-reduce: all are suspects."""

import torch
import toy
from torch import nn

EXPECT = {"ranks": [0, 1, 2], "kind": "non_finite"}
WORLD = 3
SETTINGS = {"DISTOBS_DISABLE": "gradients"}

rank = toy.join()
model, optimizer = toy.ddp()
for step, (inputs, targets) in enumerate(toy.batches()):
    mask = torch.ones_like(targets)
    if step == 40 and rank == 1:
        toy.fault_begins()
        mask[0] = 0
    optimizer.zero_grad()
    loss = ((model(inputs) - targets) * mask).square().sum(1).sqrt().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
