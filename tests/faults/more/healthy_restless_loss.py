"""Healthy: a negative loss with a heavy tail, a second task on another scale, and spikes that pass."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
torch.manual_seed(rank)
for step, (inputs, targets) in enumerate(toy.batches(300)):
    loss = (model(inputs) - targets).square().mean() + (2 * torch.randn(())).exp() - 20
    if step > 100 and step % 3 == 0:
        loss = loss + 500
    if step % 70 > 65:
        loss = loss + 1e6
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
