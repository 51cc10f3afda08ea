"""Rank 0 waits 4 s for a server's completions in each round, and in the third the server does not answer."""

import threading

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0], "kind": "rank_stuck", "says": "Earlier waits"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
for round_ in range(3):
    if round_ == 2:
        toy.fault_begins()
    if rank == 0:
        threading.Event().wait(4 if round_ < 2 else None)  # here
    dist.broadcast(torch.zeros(8), 0)
    for batch in toy.batches(8):
        toy.train_step(model, optimizer, batch)
