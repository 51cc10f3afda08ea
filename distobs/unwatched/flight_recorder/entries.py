"""What one entry of a dump says, in the rules' words."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from distobs.model.op_origin import issuer
from distobs.model.origin import MACHINERY, USER, origin
from distobs.model.snapshot import Frame, Frames

MAX_FRAMES = 12
MAX_NAME = 100
Entry = dict[str, Any]

# Collectives that no member can finish before every other one has begun.
NEED_EVERYONE = frozenset(["all_reduce", "all_gather", "reduce_scatter", "barrier"])
_NAMES = (
    ("barrier", "barrier"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
    ("broadcast", "broadcast"),
)
_SIZED_BY = dict.fromkeys(["all_reduce", "all_gather", "broadcast", "reduce", "gather", "send"], "input")
_SIZED_BY |= dict.fromkeys(["reduce_scatter", "scatter", "recv"], "output")
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_DTYPES |= {"short": "int16", "char": "int8", "byte": "uint8"}
_TRANSFER = re.compile(r"(send|recv)(?: ([0-9]{1,9}) ?(?:->|<-) ?([0-9]{1,9}))?")


class Name(NamedTuple):
    backend: str
    op: str
    peer: int | None = None  # of a send or receive, counted within the group
    uneven: bool = False  # ranks may give it tensors of different sizes


@lru_cache(maxsize=4096)
def parse_name(profiling_name: str) -> Name:
    backend, _, name = profiling_name[:MAX_NAME].rpartition(":")
    if transfer := _TRANSFER.match(name):
        return Name(backend, transfer[1], int(transfer[3]) if transfer[3] else None)
    squeezed = name.replace("_", "").lower()
    op = next((op for part, op in _NAMES if part in squeezed), name.strip("_").removesuffix("_oop"))
    uneven = name.endswith(("_v", "_oop")) or name in ("ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")
    return Name(backend, op or "collective", None, uneven)


def tensors(entry: Entry, name: Name) -> tuple[int, str, str]:
    """The number of elements on which ranks must agree (or -1), the dtype, and the shape."""
    if name.uneven or (name.op not in _SIZED_BY and name.op != "all_to_all"):
        return -1, "", ""
    side = _SIZED_BY.get(name.op, "input")
    # NCCL records a scatter's sides the other way round.
    if (name.op == "recv" and not entry.get("output_sizes")) or (name.op, name.backend) == ("scatter", "nccl"):
        side = "input"
    sizes, dtypes = entry.get(f"{side}_sizes") or (), entry.get(f"{side}_dtypes") or ("",)
    dtype = dtypes[0][:MAX_NAME].lower().removeprefix("c10::")
    dtype = _DTYPES.get(dtype, dtype)
    if name.op == "all_to_all" or not sizes:
        return -1, dtype, ""
    shapes = [[int(size) for size in shape] for shape in sizes]
    return sum(map(math.prod, shapes)), dtype, str(shapes[0])[:MAX_NAME] if len(shapes) == 1 else ""


def is_finished(entry: Entry, on_host: bool) -> bool:
    """Gloo never changes `state`, and retires what failed too. On a device, retired alone means given up."""
    return entry.get("state") == "completed" or (on_host and bool(entry.get("retired")))


def call_site(recorded: list[Entry], op: str) -> tuple[Frames, str, str]:
    """The frames outside torch, the part of torch that issued the operation, and the function that was called."""
    # With TORCH_NCCL_TRACE_CPP_STACK, native frames lie among Python's.
    python = [
        (frame["filename"], frame["line"], frame["name"][:MAX_NAME])
        for frame in recorded
        if frame["filename"].endswith((".py", ">"))
    ]
    inner = list(takewhile(lambda frame: origin(frame[0]) == MACHINERY, python))
    outside = (frame for frame in python if origin(frame[0]) != MACHINERY)
    frames = tuple(
        Frame(file[-400:], line, function)
        for depth, (file, line, function) in enumerate(outside)
        if origin(file) == USER or depth < 3
    )
    return frames[:MAX_FRAMES], *issuer(op, inner)
