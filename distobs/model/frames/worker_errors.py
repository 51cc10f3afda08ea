"""The exception that a DataLoader's worker raised, which torch passes on as text inside one of its own."""

from __future__ import annotations

import re
from typing import NamedTuple

from distobs.model.frames.origin import MACHINERY, origin

_WRAPPER = re.compile(
    r"Caught [\w.]+ in (DataLoader worker process \d+|pin memory thread|replica \d+)[^\n]*\nOriginal "
)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)$', re.M)
_LAST_LINE = re.compile(r"^(?:[\w.<>]+\.)?(\w+)(?:: (.*)|\s*\Z)", re.M | re.S)


class WorkerError(NamedTuple):
    raised_in: str
    type: str
    message: str
    frames: list[tuple[str, int, str]]  # innermost first, without torch's own


def worker_error(message: str) -> WorkerError | None:
    """None for the message of any other exception."""
    wrapper = _WRAPPER.match(message)
    last_traceback = message.rpartition("Traceback (most recent call last):")[2]
    frames = list(_FRAME.finditer(last_traceback))
    raised = _LAST_LINE.search(last_traceback, frames[-1].end()) if frames else None
    if not wrapper or not raised:
        return None
    own = [(frame[1], int(frame[2]), frame[3]) for frame in reversed(frames) if origin(frame[1]) != MACHINERY]
    return WorkerError(wrapper[1], raised[1], (raised[2] or "").strip(), own)
