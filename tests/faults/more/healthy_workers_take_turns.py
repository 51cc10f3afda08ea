"""Healthy: command loops rest for longer than HANG_AFTER, ever longer, and one call raises and is made again."""

import queue
import threading
import time
import traceback

import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
SETTINGS = {"DISTOBS_HANG_AFTER": "5", "DISTOBS_ABORT_AFTER": "1"}
WORLD = 2


class Trainer:
    def __init__(self):
        self.rank = toy.join()
        self.model, self.optimizer = toy.ddp()
        self.batches = iter(toy.batches())
        self.has_failed = False

    def update(self, steps):
        time.sleep(0.5)
        if self.rank == 1 and steps == 21 and not self.has_failed:
            self.has_failed = True
            raise ConnectionError("the reward server is restarting")
        for _ in range(steps):
            toy.train_step(self.model, self.optimizer, next(self.batches))


def call(*command):
    commands.put(command)
    return replies.get()


def driver():
    for steps, rest in [(60, 1), (20, 8), (21, 1), (20, 12), (20, 0)]:
        while call("update", steps) is not None:
            pass
        time.sleep(rest)
    commands.put(None)


def serve(trainer):
    while command := commands.get():
        try:
            replies.put(getattr(trainer, command[0])(*command[1:]))
        except Exception:
            replies.put(traceback.format_exc())


commands, replies = queue.Queue(), queue.Queue()
threading.Thread(target=driver).start()
serve(Trainer())
dist.destroy_process_group()
