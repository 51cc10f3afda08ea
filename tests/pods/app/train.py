"""What the tests' training image runs. `toy` is found only through that image's PYTHONPATH.

A test steers it with files in the folder STEERING.
"""

import importlib.util
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
import toy

from support.steering import gate, reached


def train():
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(3):
        toy.train_step(model, optimizer, batch)
    os.chdir(os.environ["STEERING"])
    attempt = os.environ.get("DISTOBS_ATTEMPT", "0")
    reached(
        f"trained{attempt}",
        arguments=sys.argv[1:],
        user=os.getuid(),
        may_write=[os.access(path, os.W_OK) for path in ("/", os.path.expanduser("~"))],
        has_our_libraries=importlib.util.find_spec("msgspec") is not None,
        path=sys.path,
    )
    gate(f"end{attempt}")
    fault = Path(f"end{attempt}.gate").read_text()
    if fault == f"raise{rank}":
        raise KeyError("labels")
    if fault == f"hang{rank}":
        time.sleep(3600)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
