"""A script's own count of its work, and the hang that the test asks for. It does not import distobs."""

import collections
import itertools
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from support.steering import reached

STEP_SECONDS = 0.05
counts = collections.Counter()
_step_times = []
held = threading.Lock()
held.acquire()


def time_to_hang():
    """Called once in each step, which it paces. True on rank 1, once the test has asked."""
    _step_times.append(time.monotonic())
    if len(_step_times) == 3:
        print("training begins", file=sys.stderr, flush=True)
        reached("training")
    time.sleep(STEP_SECONDS)
    if dist.get_rank() != 1 or not os.path.exists("hang.gate"):
        return False
    print("the hang begins", file=sys.stderr, flush=True)
    longest_step = max(later - earlier for earlier, later in itertools.pairwise(_step_times))
    reached("hang", counts=counts, longest_step=longest_step)
    return True


def points(count):
    """Inputs and targets that differ by rank."""
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(dist.get_rank() + counts["steps"]))
    return inputs, inputs.sum(1, keepdim=True)
