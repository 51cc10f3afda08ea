"""Every rank goes over its whole history in each step, so steps grow ten times longer and no rank stands out."""

import time

import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1, 2], "kind": "job_slowed"}


def summarise(history):
    time.sleep(0.004 * len(history))  # here


rank = toy.join()
model, optimizer = toy.ddp()
history = []
for step, batch in enumerate(toy.batches(290)):
    began = time.time()
    loss = toy.train_step(model, optimizer, batch)
    if step >= 170:
        toy.fault_begins()
        history.append(loss)
        summarise(history)
    if rank == 0 and step % 40 == 9:
        print(step, round(time.time() - began + 0.04, 3))
dist.destroy_process_group()
