"""Gradients turn NaN at a finite loss (a root of zero), so GradScaler skips every step and its scale sinks to 0."""

import torch
import torch.distributed as dist
import toy
from torch import nn

EXPECT = {"ranks": [0, 1, 2], "kind": "not_learning", "cause": "skipped_steps"}

rank = toy.join()
model, optimizer = toy.ddp()
scaler = torch.amp.GradScaler("cpu")
for step, (inputs, targets) in enumerate(toy.batches(400)):
    optimizer.zero_grad()
    outputs = model(inputs)
    loss = nn.functional.mse_loss(outputs, targets)
    if step >= 40:
        toy.fault_begins()
        loss = loss + (outputs - outputs.detach()).square().sum().sqrt()
    scaler.scale(loss).backward()  # here
    scaler.step(optimizer)
    scaler.update()
    if rank == 0 and step % 60 == 0:
        print(step, loss.item(), scaler.get_scale(), model.module[0].weight.sum().item())
dist.destroy_process_group()
