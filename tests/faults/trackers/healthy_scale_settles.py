"""Healthy: the loss scale starts too high and the first steps are skipped; then the rate warms up from zero."""

# Rewritten from https://github.com/deepspeedai/DeepSpeed/issues/931
import time

import torch
import torch.distributed as dist
import toy
from torch import nn

WORLD = 2
EXPECT = {"at_most": "none"}

rank = toy.join()
model, _ = toy.ddp()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1.0, count / 25))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, growth_interval=20)
skipped = []
for step, (inputs, targets) in enumerate(toy.batches(100)):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        outputs = model(inputs)
    time.sleep(0.2)
    loss = nn.functional.mse_loss(outputs.float(), targets)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() < scale:
        skipped.append(step)
    else:
        scheduler.step()
if rank == 0:
    print("skipped", skipped, "loss", loss.item())
dist.destroy_process_group()
