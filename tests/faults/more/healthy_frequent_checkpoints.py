"""Healthy: after a quiet start rank 0 saves for 1.5 s every 30 steps, and once for 6 s; the others wait in DDP."""

import time

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
WORLD = 2


def save(shards):
    for _ in range(shards):
        torch.save(torch.ones(50_000), "last.pt")
        time.sleep(0.25)


rank = toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches(400)):
    toy.train_step(model, optimizer, batch)
    if rank == 0 and step > 160 and step % 30 == 0:
        save(24 if step == 390 else 6)
dist.destroy_process_group()
