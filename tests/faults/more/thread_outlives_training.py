"""Rank 1's uploader is no daemon thread, and waits for files for ever once training is over."""

import queue
import threading

import torch.distributed as dist
import toy

EXPECT = {"ranks": [1], "kind": "rank_stuck", "cause": "blocked", "says": "daemon"}
WORLD = 2


def upload():
    while True:
        print(files.get())  # here


files = queue.Queue()
if toy.join() == 1:
    threading.Thread(target=upload).start()
model, optimizer = toy.ddp()
for batch in toy.batches(30):
    toy.train_step(model, optimizer, batch)
dist.destroy_process_group()
toy.fault_begins()
