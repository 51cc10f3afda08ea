"""Every rank has a helper thread that is no daemon and loops for ever, so none exits when training is over."""

# Rewritten from https://github.com/pytorch/pytorch/issues/2520
import queue
import threading

import torch.distributed as dist
import toy

WORLD = 2
EXPECT = {"ranks": [0, 1], "kind": ["job_stalled", "rank_stuck"], "cause": "blocked"}


def accumulate():
    while True:
        losses.append(pending.get().item())  # here


rank = toy.join()
model, optimizer = toy.ddp()
pending, losses = queue.Queue(), []
threading.Thread(target=accumulate).start()  # here
for batch in toy.batches(100):
    pending.put(toy.train_step(model, optimizer, batch))
dist.destroy_process_group()
print(rank, "done")
toy.fault_begins()
