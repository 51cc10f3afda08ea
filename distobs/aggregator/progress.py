"""The job's recent step time, throughput and loss, in a fixed amount of memory."""

from __future__ import annotations

import math
import statistics
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from distobs.model.overview import ProgressPoint, Throughput
from distobs.model.snapshot import RankState, Snapshot
from distobs.model.spans import SlowStep
from distobs.protocol.layout import STEP_MODES
from distobs.runs.work import JobWork, job_work

KEPT_POINTS = 120
SPACING_SECONDS = 0.9
RANKS_PER_SECOND = 4096  # a larger job is sampled less often
THROUGHPUT_SECONDS = 60.0
_LATE_SECONDS = 10.0  # by which reports may lag


class _Totals(NamedTuple):
    """The job's, with the mean of the steps that its ranks had taken by then."""

    ranks: int
    steps: float
    samples: float
    tokens: float
    peak_seconds: float  # that the FLOPs would have taken at the devices' peak


class _Noted(NamedTuple):
    at: float
    seconds: float  # that its steps took together
    point: ProgressPoint
    first_step: int


def _totals(states: list[RankState], work: JobWork) -> _Totals:
    steps = [state.work.steps for state in states if state.work]
    if not steps:  # nothing is trained, as in inference
        drawn = sum(state.samples for state in states)
        return _Totals(len(states), statistics.fmean(state.steps for state in states), drawn, 0, 0)
    peak_seconds = work.flops / work.mfu.peak_flops / len(states) if work.flops and work.mfu else 0
    return _Totals(len(states), sum(steps) / len(steps), work.samples or 0, work.tokens or 0, peak_seconds)


class Progress:
    """Owns the recent points, and where each rank stood at the last one. Used on the event loop."""

    def __init__(self) -> None:
        self._points: deque[_Noted] = deque(maxlen=KEPT_POINTS)
        # Each rank's steps, and when the last one ended. Plain tuples, for speed: a large job has many.
        self._counts: dict[int, tuple[int, float]] = {}
        self._totals = _Totals(0, 0, 0, 0, 0)
        self._mfu_method = ""
        self._attempt = 0
        self._mode = 0
        self._counted_since = -math.inf  # the numbers of earlier points are of another count of the steps
        self._due_at = 0.0

    def recent(self) -> list[ProgressPoint]:
        now = time.monotonic()
        return [msgspec.structs.replace(point, age=round(now - at, 2)) for at, _, point, _ in self._points]

    def throughput(self) -> Throughput | None:
        """Each point weighs as much as it took, so a pause lowers the figure by its share of the time."""
        latest = []
        seconds = 0.0
        for noted in reversed(self._points):
            latest.append(noted)
            seconds += noted.seconds
            if seconds >= THROUGHPUT_SECONDS:
                break
        if not latest:
            return None

        def mean(name: str) -> float | None:
            known = [(rate, each.seconds) for each in latest if (rate := getattr(each.point, name)) is not None]
            weight = sum(seconds for _, seconds in known)
            return sum(rate * seconds for rate, seconds in known) / weight if weight else None

        return Throughput(seconds, mean("samples_per_second"), mean("tokens_per_second"), mean("mfu"), self._mfu_method)

    def current_mfu(self, now: float) -> float | None:
        """It falls while a step is overdue."""
        lately = self.throughput()
        if lately is None or lately.mfu is None:
            return None
        at, _, point, _ = self._points[-1]
        overdue = max(0.0, now - at - point.step_seconds - _LATE_SECONDS)
        return lately.mfu * max(0.0, 1 - overdue / max(THROUGHPUT_SECONDS, lately.seconds))

    def note(self, snapshot: Snapshot, now: float, slow_steps: Iterable[SlowStep] = ()) -> None:
        if now >= self._due_at:
            self._due_at = now + max(SPACING_SECONDS, len(snapshot.ranks) / RANKS_PER_SECOND)
            self._add_point(snapshot, now)
            self._add_peaks(slow_steps)

    def _add_peaks(self, slow_steps: Iterable[SlowStep]) -> None:
        """A point is a mean over several steps, which would hide one that is slow. Its news may come a little later."""
        own = [noted for noted in self._points if noted.at >= self._counted_since]
        ends = [noted.point.step for noted in own]
        for slow in slow_steps:
            at = bisect_left(ends, slow.step)
            if (
                at < len(own)
                and slow.step >= own[at].first_step
                and slow.seconds > (own[at].point.slowest_seconds or 0)
            ):
                own[at].point.slowest_step = slow.step
                own[at].point.slowest_seconds = slow.seconds

    def _add_point(self, snapshot: Snapshot, now: float) -> None:
        states = list(snapshot.ranks.values())
        counts = {s.rank: (s.steps, s.uptime - s.step_age) for s in states if s.step_age is not None}
        mode = max(map(STEP_MODES.index, {state.step_mode for state in states}), default=0)
        if snapshot.attempt != self._attempt or mode > self._mode:
            self._attempt = snapshot.attempt
            self._mode = mode
            self._counted_since = now
            self._counts = {}
            for noted in self._points:
                if noted.point.attempt == self._attempt:  # its peak stays, but no longer opens a step
                    noted.point.slowest_step = None
        pairs = [(self._counts[rank], mark) for rank, mark in counts.items() if rank in self._counts]
        moved = [(old, new) for old, new in pairs if new[0] > old[0] and new[1] > old[1]]
        # Nodes report at different moments, so a step counts once most ranks have shown it.
        if 2 * len(moved) < len(pairs) and all(new[0] >= old[0] for old, new in pairs):
            return
        self._counts = counts
        if not counts:
            return
        work = job_work(states, len(states))
        earlier = self._totals
        self._totals = _totals(states, work)
        self._mfu_method = work.mfu.method if work.mfu else ""
        if not moved:
            return
        seconds = statistics.median((new[1] - old[1]) / (new[0] - old[0]) for old, new in moved)
        steps = self._totals.steps - earlier.steps

        def rate(name: str) -> float | None:
            before: float = getattr(earlier, name)
            after: float = getattr(self._totals, name)
            is_comparable = earlier.ranks == len(states) and steps > 0 and 0 < before < after
            return (after - before) / steps / seconds if is_comparable else None

        loss = None if work.loss is None else f"{work.loss:.6g}"
        step = max(new[0] for _, new in moved)
        point = ProgressPoint(0.0, step, seconds, rate("samples"), loss, rate("tokens"), rate("peak_seconds"))
        point.attempt = self._attempt
        together = statistics.median(new[1] - old[1] for old, new in moved)
        self._points.append(_Noted(now, together, point, min(old[0] for old, _ in moved) + 1))
