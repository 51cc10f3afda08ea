"""Rank 1 reaches a shard whose targets are in other units. Its loss leaps first, and drags the others' after it."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [1], "kind": "loss_spike", "says": "step 101.*gradient norm"}

rank = toy.join()
model, optimizer = toy.ddp()
for step, (inputs, targets) in enumerate(toy.batches(350)):
    if step >= 100 and rank == 1:
        toy.fault_begins()
        targets = 1000 * targets + 5000
    optimizer.zero_grad()
    (model(inputs) - targets).square().mean().backward()  # here
    torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
dist.destroy_process_group()
