"""One rank's gradients are NaN in every step. The fused optimizer is stepped, and told by the GradScaler to skip."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1], "kind": "not_learning", "cause": "skipped_steps", "says": "begin on rank 1"}
WORLD = 2

rank = toy.join()
model, _ = toy.ddp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
scaler = torch.amp.GradScaler("cpu")
for step, (inputs, targets) in enumerate(toy.batches(300)):
    mask = torch.ones_like(targets)
    if step >= 40 and rank == 1:
        toy.fault_begins()
        mask[0] = 0
    optimizer.zero_grad()
    scaler.scale(((model(inputs) - targets) * mask).square().sum(1).sqrt().mean()).backward()  # here
    scaler.step(optimizer)
    scaler.update()
dist.destroy_process_group()
