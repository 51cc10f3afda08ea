"""Healthy: rank 0 exports the model for 8 s after the others have left, and its logger takes 5 s more at exit."""

import atexit
import threading

import toy

EXPECT = {"at_most": "none"}
WORLD = 2

rank = toy.join()
model, optimizer = toy.ddp()
for batch in toy.batches(40):
    toy.train_step(model, optimizer, batch)
if rank == 0:
    atexit.register(threading.Event().wait, 5)
    threading.Event().wait(8)
