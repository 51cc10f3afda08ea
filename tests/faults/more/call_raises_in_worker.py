"""Each rank is a command loop that reports errors to its caller. One call raises, and its rank waits for the next."""

import queue
import threading
import traceback

import toy

EXPECT = {"kind": "rank_died", "cause": "exception", "ranks": [1], "says": "raised KeyError: 'reward'"}
WORLD = 2


class Trainer:
    def __init__(self):
        self.rank = toy.join()
        self.model, self.optimizer = toy.ddp()
        self.batches = iter(toy.batches())

    def update(self, turn):
        if self.rank == 1 and turn == 20:
            toy.fault_begins()
            print({}["reward"])  # here
        toy.train_step(self.model, self.optimizer, next(self.batches))


def driver():
    for turn in range(100):
        commands.put(("update", turn))
        if replies.get() is not None:
            return


def serve(trainer):
    while True:
        name, argument = commands.get()
        try:
            replies.put(getattr(trainer, name)(argument))
        except Exception:
            replies.put(traceback.format_exc())


commands, replies = queue.Queue(), queue.Queue()
threading.Thread(target=driver).start()
serve(Trainer())
