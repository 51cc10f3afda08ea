"""Which threads and frames are kept of a process that has too many. A limit must never cost the telling ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from distobs.model.origin import USER, origin

MAX_THREADS = 128
MAX_FRAMES = 256
_OUTER_FRAMES = 32
Dumped = dict[str, Any]  # a thread or a frame, as py-spy gives it


def chosen_threads(dumped: list[Dumped], trains: Callable[[Dumped], bool]) -> list[Dumped]:
    """The training and main threads, then one of each different stack, and only then a pool's many equal ones."""
    if len(dumped) <= MAX_THREADS:
        return dumped
    seen: Counter[object] = Counter()

    def priority(thread: Dumped) -> tuple[bool, int, bool]:
        is_essential = trains(thread) or thread["thread_name"] == "MainThread" or thread.get("owns_gil")
        stack = tuple((frame["filename"], frame["line"]) for frame in thread["frames"])
        seen[stack] += 1
        return not is_essential, seen[stack], not any(map(_is_telling, thread["frames"]))

    return sorted(dumped, key=priority)[:MAX_THREADS]


def chosen_frames(thread: Dumped) -> list[tuple[str, int, str]]:
    """The innermost ones, and the user's own from under a library's deep recursion."""
    frames = thread["frames"]
    if len(frames) > MAX_FRAMES:
        inner = MAX_FRAMES - _OUTER_FRAMES
        frames = frames[:inner] + [frame for frame in frames[inner:] if _is_telling(frame)][:_OUTER_FRAMES]
    return [(frame["filename"], frame["line"], frame["name"]) for frame in frames]


def _is_telling(frame: Dumped) -> bool:
    return origin(frame["filename"]) == USER or frame["name"] == "_worker_loop"
