"""Rank 0 evaluates for longer than the group's timeout, which the script has lowered after start-up."""

from datetime import timedelta

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0], "kind": "rank_stuck", "cause": "busy", "severity": "warning", "says": "timeout is 15 s"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=15))
for batch in toy.batches(30):
    toy.train_step(model, optimizer, batch)
toy.fault_begins()
if rank == 0:
    with torch.no_grad():
        print(sum((model.module(x) - y).square().mean() for x, y in toy.batches(1000)))  # here
dist.barrier()
