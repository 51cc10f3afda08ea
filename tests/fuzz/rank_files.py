"""The target for a rank's file, any byte of which a dying process or a stray pointer may have changed."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from distobs.agent.rank import history, state
from distobs.agent.rank.rank import Rank
from distobs.agent.traces import timeline
from distobs.agent.traces.slow_steps import SlowStepKeeper
from distobs.host import runtime
from distobs.model.spans import StepIds
from distobs.protocol import layout
from distobs.protocol.wire import Digest
from fuzz import trees

SCRIPT = """
import sys, torch, torch.distributed as dist, distobs
from distobs.probe.shm.recorder import recorder
distobs.start(bind="127.0.0.1", port=0, linger=0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    with distobs.span("train"):
        model(torch.ones(2)).sum().backward()
    optimizer.step()
    distobs.histogram("sizes").observe(step)
try:
    raise KeyError("handled")
except KeyError:
    dist.barrier(dist.new_group([0]))
open(sys.argv[1], "wb").write(recorder.memory)
"""


class Parts(msgspec.Struct):
    cells: dict[str, float]  # by index
    slots: list[tuple[int, bytes]]  # where, and what with its checksum
    table: list[object]
    events: list[tuple[float, float, int, int, int, int, int, int, int, int]]


def own_identity():
    """For a file that a test writes, with the test's process as rank 0."""
    place = {
        "rank": 0,
        "world_size": 1,
        "local_rank": 0,
        "all_local": True,
        "confirmed": False,
        "lone": True,
        "job": None,
    }
    unknown = dict.fromkeys(("launcher", "parent", "restart", "store", "job_key", "run_socket"), "")
    return place | unknown | {"process": runtime.process_key(os.getpid()), "started_at": time.monotonic()}


def seeds():
    """The file of a real job."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"DISTOBS_DIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([sys.executable, "-c", SCRIPT, f"{folder}/file"], env=environment, check=True)
        file = Path(folder, "file").read_bytes()
    cells = struct.unpack_from(f"{layout.FIXED_CELLS + 64}d", file, layout.CELLS_AT)
    halves = [(at, size) for start, size in layout.SLOTS.values() for at in (start, start + size)]
    slots = [(at, content) for at, size in halves if (content := file[at : at + size].rstrip(b"\0"))]
    table = file[layout.TABLE_AT : layout.RING_AT].rstrip(b"\0").splitlines()
    events = [event for event in layout.EVENT.iter_unpack(file[layout.RING_AT :]) if event[-1]]
    by_index = {str(index): value for index, value in enumerate(cells)}
    by_index[str(layout.TABLE_USED)] = float(layout.TABLE_SIZE)  # so that a line that grows is still read
    return [trees.encode(Parts(by_index, slots, list(map(json.loads, table)), events))]


def _write(path, parts):
    table = b"".join(json.dumps(line).encode() + b"\n" for line in parts.table)
    writes = [(0, layout.MAGIC), *parts.slots, (layout.TABLE_AT, table)]
    writes += [(layout.CELLS_AT + 8 * int(index), struct.pack("d", value)) for index, value in parts.cells.items()]
    for place, event in enumerate(parts.events, start=1):
        writes.append((layout.RING_AT + place * layout.EVENT.size, layout.EVENT.pack(*event)))
    with path.open("wb", buffering=0) as file:
        for at, content in writes:
            os.pwrite(file.fileno(), content, at % layout.FILE_SIZE)
        file.truncate(layout.FILE_SIZE)


def rank_files(data, folder):
    """One damaged file must not stop its node's digest, evidence or traces."""
    path = folder / "fuzz.rank"
    try:
        _write(path, msgspec.msgpack.decode(data, type=Parts))
    except (ValueError, TypeError, RecursionError, struct.error):
        return
    try:
        rank = Rank(path)
    except (OSError, ValueError, TypeError, KeyError):  # the agent warns, and goes on without it
        return
    try:
        read_everything(rank)
    finally:
        rank.process.close()


def read_everything(rank):
    rank.observe(0.0)
    digest = Digest("node", "host", 0, "epoch", 1, [state.state(rank, "host", "node", None)])
    digest.details = {0: history.detail(rank, 100)}
    msgspec.msgpack.decode(msgspec.msgpack.encode(digest), type=Digest)
    timeline.step_spans(rank, StepIds("fuzz", 0, "optimizer"), range(1, 5), "")
    keeper = SlowStepKeeper()
    keeper.look([rank], "")
    keeper.kept(rank, range(1, 5))
    return digest
