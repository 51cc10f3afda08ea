"""Rank 1 fills its metrics in another order, so a sum meets a maximum from the same line; nothing hangs."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [1], "kind": "collective_mismatch", "cause": "reduce_op"}

OPS = {"samples": dist.ReduceOp.SUM, "longest": dist.ReduceOp.MAX}
rank = toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches(350)):
    toy.train_step(model, optimizer, batch)
    metrics = {"samples": torch.tensor(8.0), "longest": torch.tensor(500.0)}
    if step >= 40 and rank == 1:
        toy.fault_begins()
        metrics = dict(reversed(metrics.items()))
    for name, value in metrics.items():
        dist.all_reduce(value, OPS[name])  # here
    if step in (39, 41):
        print(rank, step, metrics)
dist.destroy_process_group()
