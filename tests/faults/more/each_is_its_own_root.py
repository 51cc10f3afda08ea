"""Rank 2 takes the source of a broadcast from its own number, so two ranks send."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [2], "kind": "collective_mismatch", "cause": "root"}

rank = toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches()):
    toy.train_step(model, optimizer, batch)
    if step == 30:
        toy.fault_begins()
        dist.broadcast(torch.zeros(4), src=rank // 2 * 2)  # here
