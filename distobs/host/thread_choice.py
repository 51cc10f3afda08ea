"""From py-spy's threads to those that are shown. A limit on their number or depth must never cost a relevant one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from distobs.host import source_text
from distobs.host.py_spy import SpyFrame, SpyThread
from distobs.model.frames.origin import USER, origin
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Frame, Thread

MAX_THREADS = 128
MAX_FRAMES = 256
LOADER_LOOP = "_worker_loop"  # the function that a DataLoader worker runs
_OUTER_FRAMES = 32
Describe = Callable[[str, int, str, source_text.Runner], Frame]


def chosen_threads(threads: list[SpyThread], trains: Callable[[SpyThread], bool]) -> list[SpyThread]:
    """The training and main threads, then one of each different stack, and only then a pool's many equal ones."""
    if len(threads) <= MAX_THREADS:
        return threads
    seen: Counter[object] = Counter()

    def priority(thread: SpyThread) -> tuple[object, ...]:
        is_essential = trains(thread) or thread.thread_name == "MainThread" or thread.owns_gil
        stack = tuple((frame.filename, frame.line) for frame in thread.frames)
        seen[stack] += 1
        return not is_essential, seen[stack], not any(map(_is_relevant, thread.frames))

    return sorted(threads, key=priority)[:MAX_THREADS]


def chosen_frames(frames: list[SpyFrame]) -> list[SpyFrame]:
    """The innermost ones, and the user's own from under a library's deep recursion."""
    if len(frames) <= MAX_FRAMES:
        return frames
    inner = MAX_FRAMES - _OUTER_FRAMES
    return frames[:inner] + [frame for frame in frames[inner:] if _is_relevant(frame)][:_OUTER_FRAMES]


def _is_relevant(frame: SpyFrame) -> bool:
    return origin(frame.filename) == USER or frame.function == LOADER_LOOP


def loader_workers(threads: list[SpyThread]) -> list[SpyThread]:
    """Those that are DataLoader workers, without the frames that a forked one still has of its parent."""
    workers = []
    for thread in threads:
        functions = [frame.function for frame in thread.frames]
        if LOADER_LOOP in functions:
            own = thread.frames[: functions.index(LOADER_LOOP) + 1]
            workers.append(replace(thread, thread_name="DataLoader worker", frames=own))
    return workers


def shown(thread: SpyThread, role: str, runner: source_text.Runner, describe: Describe = source_text.frame) -> Thread:
    frames = tuple(describe(frame.filename, frame.line, frame.name, runner) for frame in chosen_frames(thread.frames))
    name = mask_text(thread.thread_name or "unnamed")[:200]
    return Thread(name, frames, role, thread.pid, thread.active, thread.owns_gil)
