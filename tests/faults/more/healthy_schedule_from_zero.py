"""Healthy: the rate warms up from 0 and ends at 0, a layer is frozen, a group's rate is 0, and an optimizer idles."""

import torch
import torch.distributed as dist
import toy
from torch import nn

EXPECT = {"at_most": "none"}
WORLD = 2

toy.join()
network = toy.network(nn.Linear(32, 32))
network[0].requires_grad_(False)
model, _ = toy.ddp(network)
groups = [{"params": network[1].parameters(), "lr": 0.0}, {"params": network[3].parameters()}]
optimizer = torch.optim.AdamW(groups, lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, min((step - 30) / 40, (200 - step) / 130)))
idle = torch.optim.SGD(network[0].parameters(), lr=0.01)
for inputs, targets in toy.batches(240):
    idle.step()
    model.zero_grad()
    (model(inputs) - targets).square().mean().backward()
    optimizer.step()
    scheduler.step()
dist.barrier()
dist.destroy_process_group()
