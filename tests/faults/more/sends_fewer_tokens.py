"""Rank 0 drops tokens after the counts were exchanged. Gloo accepts the shorter message, and nothing hangs."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0], "kind": "collective_mismatch", "cause": "split_sizes"}

rank = toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches()):
    sending, coming = torch.full((3,), 4 + step % 3), torch.zeros(3, dtype=torch.long)
    dist.all_to_all_single(coming, sending)
    if step >= 40 and rank == 0:
        toy.fault_begins()
        sending[1:] -= 1
    tokens, received = torch.ones(int(sending.sum()), 16), torch.zeros(int(coming.sum()), 16)
    dist.all_to_all_single(received, tokens, coming.tolist(), sending.tolist())  # here
    toy.train_step(model, optimizer, batch)
