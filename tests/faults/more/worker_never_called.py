"""The driver of a pool's thread leaves one rank out of a turn, and its peer waits in the step."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import toy

EXPECT = {"kind": "rank_stuck", "cause": "idle", "ranks": [1], "says": "is idle"}
WORLD = 2
rank = toy.join()
model, optimizer = toy.ddp()
batches, turns, pool = iter(toy.batches()), queue.Queue(), ThreadPoolExecutor(1)


def update():
    toy.train_step(model, optimizer, next(batches))  # here


for turn in range(20 if rank == 1 else 21):
    turns.put((turn, "update"))
while True:
    turn, name = turns.get()
    pool.submit(getattr(sys.modules[__name__], name)).result()
    if turn == 19:
        toy.fault_begins()
