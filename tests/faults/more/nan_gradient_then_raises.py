"""One rank's gradient is NaN while every loss is finite, and clipping then raises on every rank."""

import torch
import toy
from torch import nn

EXPECT = {"ranks": [1], "kind": "non_finite", "says": "gradients that are not finite in step 41.*Then: .*RuntimeError"}
WORLD = 3

rank = toy.join()
model, optimizer = toy.ddp()
for step, (inputs, targets) in enumerate(toy.batches()):
    mask = torch.ones_like(targets)
    if step == 40 and rank == 1:
        toy.fault_begins()
        mask[0] = 0
    optimizer.zero_grad()
    loss = ((model(inputs) - targets) * mask).square().sum(1).sqrt().mean()
    loss.backward()  # here
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
