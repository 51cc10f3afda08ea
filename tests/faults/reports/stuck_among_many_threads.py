"""Rank 1 blocks while a pool of 140 idle threads exists."""

import threading

import toy

EXPECT = {"ranks": [1], "kind": "rank_stuck", "cause": "blocked"}

rank = toy.join()
model, optimizer = toy.ddp()
never = threading.Event()
for _ in range(140):
    threading.Thread(target=never.wait, daemon=True).start()
for step, batch in enumerate(toy.batches()):
    if step == 40 and rank == 1:
        toy.fault_begins()
        never.wait()  # here
    toy.train_step(model, optimizer, batch)
