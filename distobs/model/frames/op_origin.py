"""Which part of torch issued an operation, and which function the script had called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_VIA = (
    ("/distributed/algorithms/join.py", "join"),
    ("/distributed/fsdp/", "FSDP"),
    ("/distributed/pipelining/", "pipelining"),
    ("/distributed/checkpoint/", "checkpoint"),
    ("/distributed/tensor/", "DTensor"),
    ("/nn/modules/_functions.py", "SyncBatchNorm"),
    ("/nn/parallel/distributed.py", "DDP"),
)


class Issuer(NamedTuple):
    via: str  # as `Call.via`
    api: str  # as `Call.api`


def issuer(op: str, inner: Sequence[tuple[str, int, str]]) -> Issuer:
    """`inner` is the file, line and function of each of torch's frames, the innermost first."""
    via = next((name for part, name in _VIA if any(part in file for file, _, _ in inner)), "")
    if not via and op == "all_reduce" and inner and "/autograd/" in inner[0][0]:
        via = "DDP"
    called = [function for file, _, function in inner if file.endswith("distributed_c10d.py")]
    return Issuer(via, called[-1] if called and not via and called[-1] != op else "")
