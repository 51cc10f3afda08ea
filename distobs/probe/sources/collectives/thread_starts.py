"""Where the script started each thread. A pool's thread, as under `async_save`, has no line of the script's itself."""

from __future__ import annotations

import threading
from types import FrameType, MethodType
from typing import Any

from distobs.probe.hooks.patching import opaque
from distobs.probe.hooks.stand_ins import listen
from distobs.probe.shm import call_sites
from distobs.probe.sources.base import Source
from distobs.protocol.shapes import RawFrame

MAX_THREADS = 256
_FRAMES = 3
_STARTERS = ("_start_new_thread", "_start_joinable_thread")  # before Python 3.13, and since


class ThreadStarts:
    """Owns the lines of the latest threads, by the id of their `Thread`. Any thread may start one, or ask."""

    def __init__(self) -> None:
        self._frames: dict[int, list[RawFrame]] = {}

    def install(self, source: Source) -> None:
        self._source = source
        for name in _STARTERS:
            if hasattr(threading, name):
                listen(self._starting, (threading, name))

    @opaque
    def _starting(self, caller: FrameType | None, arguments: tuple[Any, ...]) -> None:
        if not self._source.on or not arguments or type(arguments[0]) is not MethodType:
            return
        try:
            if len(self._frames) >= MAX_THREADS:
                running = set(map(id, _running().values()))
                kept = [entry for entry in self._frames.copy().items() if entry[0] in running]
                self._frames = dict(kept[: MAX_THREADS // 2])
            frames = call_sites.relevant_frames(call_sites.stack(caller)) or self.of_this_thread()
            self._frames[id(arguments[0].__self__)] = frames[:_FRAMES]
        except Exception as error:
            self._source.fail(error)

    def of_this_thread(self) -> list[RawFrame]:
        return self._frames.get(id(_running().get(threading.get_ident())), [])


def _running() -> dict[int, threading.Thread]:
    """`current_thread` would list a thread that Python has not started, such as autograd's."""
    return dict(vars(threading).get("_active", ()))


thread_starts = ThreadStarts()
