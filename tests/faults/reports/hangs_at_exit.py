"""Training is over and the other ranks have left; rank 0's logger waits at exit for an upload that never ends."""

import atexit
import threading

import torch.distributed as dist
import toy

EXPECT = {"ranks": [0], "kind": ["rank_stuck", "job_stalled"], "cause": "blocked"}


def finish_uploads():
    toy.fault_begins()
    threading.Event().wait()  # here


rank = toy.join()
if rank == 0:
    atexit.register(finish_uploads)
model, optimizer = toy.ddp()
for batch in toy.batches(60):
    toy.train_step(model, optimizer, batch)
dist.barrier()
dist.destroy_process_group()
print("done")
