"""What shows that a rank which takes no steps is still at work, or has only been paused by py-spy."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from distobs.host import procfs
from distobs.host.process import RankProcess
from distobs.model.snapshot import Writing
from distobs.protocol import layout

_WRITING_SAMPLES = 3  # a second apart
_STEPPING_SAMPLES = 7
_RUNNING_SECONDS = 2.0  # a rank that moved so recently was running when it was paused


class _Written(NamedTuple):
    at: float
    thread: int
    process: int


class SignsOfWork:
    """One for each rank, observed once a second on the agent's event loop."""

    def __init__(self, process: RankProcess, cells: Sequence[float]) -> None:
        self.stopped_at: float | None = None  # by a signal or a debugger
        self.inspected = False
        self.forward_at: float | None = None
        self._process = process
        self._cells = cells
        self._forward_seconds = 0.0
        self._written: deque[_Written] = deque(maxlen=_WRITING_SAMPLES)
        self._while_stepping: deque[int] = deque(maxlen=_STEPPING_SAMPLES)  # the thread's total

    @property
    def writing(self) -> Writing | None:
        if not self._written:
            return None
        first = self._written[0]
        last = self._written[-1]
        seconds = max(1.0, last.at - first.at)
        by_thread = (last.thread - first.thread) // seconds
        return Writing(by_thread, (last.process - first.process) // seconds, self._since_step(last.thread))

    def _since_step(self, total: int) -> int:
        """The latest look that found a new step may have come after the write, so it counts from the one before."""
        earlier = list(self._while_stepping)[:-1]
        if not earlier:
            return 0
        usual = statistics.median_high([later - each for each, later in pairwise(earlier)] or [0])
        return max(0, total - earlier[-1] - 3 * usual)

    def observe(self, now: float, thread: int, has_stepped: bool) -> None:
        progress_at = self._cells[layout.PROGRESS_AT]
        self._observe_stop(now, progress_at)
        forward_seconds = self._cells[layout.PHASE_SECONDS + layout.FORWARD]
        if forward_seconds != self._forward_seconds:
            self._forward_seconds = forward_seconds
            self.forward_at = progress_at
        by_thread = procfs.written_bytes(self._process.pid, thread)
        if has_stepped or by_thread is None:
            self._written.clear()
            self._while_stepping.append(by_thread or 0)
        else:
            self._written.append(_Written(now, by_thread, procfs.written_bytes(self._process.pid) or 0))

    def _observe_stop(self, now: float, progress_at: float) -> None:
        state = self._process.state()
        by_py_spy = state == "t" and self._process.is_paused_by_py_spy()
        has_moved = now - progress_at < _RUNNING_SECONDS
        self.inspected = by_py_spy and (self.inspected or has_moved)
        if state not in ("T", "t") or by_py_spy:
            self.stopped_at = None
        elif self.stopped_at is None or progress_at > self.stopped_at:  # under strace it stops, but not for good
            self.stopped_at = now
