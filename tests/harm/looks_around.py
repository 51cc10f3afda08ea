"""Looks at the interpreter for traces of a watcher, and ends through os._exit with no Python frame below it."""

import _thread
import atexit
import copy
import gc
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import types
import weakref
from functools import partial
from sys import exit as exit_imported_early
from unittest import mock

import torch
from tiny import model, step

with mock.patch("time.sleep") as mocked_sleep:
    step()

print("threads:", [thread.name for thread in threading.enumerate()])
# A watcher's thread may be at work for a moment, but not for all of these.
print("stacks:", min(time.sleep(0.01) or len(sys._current_frames()) for _ in range(50)))
try:
    print("a child:", os.waitpid(-1, os.WNOHANG))
except ChildProcessError:
    print("no child")

# With the signal blocked, any other thread that takes it would end the process.
torch.set_num_threads(1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
print("waited for:", signal.sigwait([signal.SIGUSR1]), "blocked:", signal.pthread_sigmask(signal.SIG_BLOCK, []))


class Trainer:
    leave = sys.exit


try:
    Trainer().leave(3)
except SystemExit as error:
    print("status:", error.code)
for function in (sys.exit, os._exit, exit_imported_early, sys.excepthook):
    print(function, function.__module__, function.__name__, isinstance(function, types.BuiltinFunctionType))
    print(pickle.loads(pickle.dumps(function)) == function == copy.deepcopy(function), function.__doc__[:20])
print(pickle.dumps(len), sys.excepthook is sys.__excepthook__, exit_imported_early == sys.exit)
print(inspect.getfullargspec(torch.nn.parallel.DistributedDataParallel).args)


def preempted(*_):
    raise SystemExit(42)


class Cycle:
    def __init__(self):
        self.itself = self


def signal_when_freed(thing):
    """From C, so that the handler runs in the next Python code: the script's, or a watcher's callback."""
    return weakref.ref(thing, partial(next, map(_thread.interrupt_main, [signal.SIGTERM])))


signal.signal(signal.SIGTERM, preempted)
for name in ("collection", "freed module"):
    try:
        held = [Cycle() if name == "collection" else torch.nn.Linear(4, 1)]
        if name == "freed module":
            held[0](torch.ones(2, 4))
        reference = signal_when_freed(held[0])
        held.clear()
        gc.collect()
        step()
        print("lost the signal in a", name)
    except SystemExit as error:
        print("got the signal in a", name, error.code)

print(mocked_sleep.call_count, model.weight.sum().item(), flush=True)
atexit.register(os._exit, 7)
