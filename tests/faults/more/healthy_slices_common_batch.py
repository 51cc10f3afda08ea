"""Healthy: every rank loads one batch and takes its part, first before the model and then inside it."""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"at_most": "none"}
WORLD = 2


class OwnPart(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = toy.network(nn.Dropout(0.1))

    def forward(self, inputs, targets, part):
        return nn.functional.mse_loss(self.network(inputs[part]), targets[part])


rank = toy.join()
model, optimizer = toy.ddp(OwnPart())
data = toy.Points(200)
data.inputs = torch.randn(len(data), 16)
own = slice(rank, None, 2)
for step, (inputs, targets) in enumerate(DataLoader(data, toy.BATCH, shuffle=True)):
    optimizer.zero_grad()
    loss = model(inputs[own], targets[own], slice(None)) if step < 30 else model(inputs, targets, own)
    loss.backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
