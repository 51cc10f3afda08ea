"""One of rank 2's targets is NaN and is masked after the loss, so its loss is finite and its gradient is not."""

# Rewritten from https://github.com/pytorch/pytorch/issues/121416
import torch
import torch.distributed as dist
import toy
from torch import nn

EXPECT = {"ranks": [2], "kind": "non_finite"}

rank = toy.join()
model, optimizer = toy.ddp()
criterion = nn.HuberLoss(reduction="none")
for step, (inputs, targets) in enumerate(toy.batches(500)):
    if step == 73 and rank == 2:
        toy.fault_begins()
        targets[5] = torch.nan
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)[~targets.isnan()].mean()  # here
    loss.backward()  # here
    optimizer.step()
    if step in (73, 74):
        print(rank, step, loss.item(), model.module[2].bias.grad.item())
dist.destroy_process_group()
