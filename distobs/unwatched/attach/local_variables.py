"""Facts from the local variables that py-spy shows. Nothing else of them is kept, as they may hold secrets."""

from __future__ import annotations

import re
import zlib

from distobs.host.py_spy import SpyFrame
from distobs.host.thread_choice import LOADER_LOOP
from distobs.model.frames.origin import MACHINERY, origin
from distobs.unwatched.attach.evidence import Arguments

Stack = list[SpyFrame]  # innermost first
_CHANGES_WITH_STEPS = re.compile(r"-?\d[\d.e+-]*|<Tensor at \w+>")


def _of(stack: Stack, file: str, *functions: str) -> dict[str, str]:
    """The variables of the outermost such frame."""
    for frame in reversed(stack):
        if frame.filename.endswith(file) and frame.function in functions:
            return {variable.name: variable.repr or "" for variable in frame.locals or ()}
    return {}


def _count(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,6}", text) else None


def spawn_index(stack: Stack) -> int | None:
    return _count(_of(stack, "torch/multiprocessing/spawn.py", "_wrap").get("i"))


def spawn_count(stack: Stack) -> int | None:
    return _count(_of(stack, "torch/multiprocessing/spawn.py", "start_processes").get("nprocs"))


def is_serving(stack: Stack) -> bool:
    """A DataLoader worker of a torch that does not name them, or a manager."""
    return any(frame.function in (LOADER_LOOP, "serve_forever") for frame in stack)


def arguments(stack: Stack) -> Arguments:
    transfer = _of(stack, "/distributed_c10d.py", "send", "recv", "send_object_list", "recv_object_list")
    # The functions replace a missing group with the default one; their decorator still has what was passed.
    passed = _of(stack, "/c10d_logger.py", "wrapper")
    members = _of(stack, "/distributed_c10d.py", "new_group").get("ranks", "")
    return Arguments(
        peer=_count(transfer.get("dst") or transfer.get("src")),
        tag=_count(transfer.get("tag")),
        members=members if re.fullmatch(r"[\[(][\d, .]*[\])]", members) else "",
        names_a_group="ProcessGroup" in passed.get("args", "") + passed.get("kwargs", ""),
    )


def checksum(stack: Stack) -> int:
    """Tells two visits to one line apart, unless the line is at a module's top level, whose variables are not shown."""
    own = (frame for frame in stack if origin(frame.filename) != MACHINERY)
    values = (variable.repr or "" for frame in own for variable in frame.locals or ())
    return zlib.crc32(" ".join(value for value in values if _CHANGES_WITH_STEPS.fullmatch(value)).encode())
