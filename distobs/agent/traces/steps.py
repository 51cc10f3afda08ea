"""Reads whole steps from a rank's ring, and the one in progress."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from distobs.agent.rank.file import RawEvent
from distobs.agent.rank.rank import Rank
from distobs.agent.traces.open_events import open_events
from distobs.agent.traces.step_intervals import StepInterval, intervals
from distobs.protocol import layout

MAX_SPANS = 2000  # of one rank in one step, unless it is a culprit
# What is left of `with span(...): optimizer.step()` in the next step is not worth showing.
SLIVER_SECONDS = 0.001


class RankStep(NamedTuple):
    number: int
    start: float
    end: float
    intervals: list[StepInterval]  # the longest first
    ended: bool = True
    left_out: int = 0

    def shortened(self, most: int) -> RankStep:
        dropped = max(0, len(self.intervals) - most)
        return self._replace(intervals=self.intervals[:most], left_out=self.left_out + dropped)


def _step(rank: Rank, number: int, start: float, end: float, events: list[RawEvent], ended: bool) -> RankStep:
    # The first step begins inside the blocks that are open at the first forward pass.
    least = SLIVER_SECONDS if number > 1 else 0
    shown = [each for each in intervals(rank.file, events) if each.start >= start or each.end - start >= least]
    return RankStep(number, start, end, sorted(shown, key=lambda each: each.start - each.end), ended)


def _ends(rank: Rank, wanted: Collection[int]) -> Iterator[RawEvent]:
    first = min(wanted, default=math.inf)
    for end in rank.file.steps() if wanted else ():
        if end.step < first:
            break
        if end.step in wanted:
            yield end


def ended_steps(rank: Rank, wanted: Collection[int]) -> Iterator[RankStep]:
    """Those of them that the ring still holds."""
    for end in _ends(rank, wanted):
        events = list(rank.file.events(end.seq, end.number))[::-1]
        overwritten = max(0, int(rank.cells[layout.HEAD]) - layout.RING_EVENTS - end.seq)
        yield _step(rank, end.step, end.time, end.time + end.value, events, ended=True)._replace(left_out=overwritten)


def unended_step(rank: Rank, wanted: Collection[int], is_waiting: bool) -> RankStep | None:
    """The step in progress, if it is wanted. `is_waiting` says that a finding has shown it to wait for its peers."""
    cells = rank.cells
    newest = next(rank.file.steps(), None)
    number = newest.step + 1 if newest else int(cells[layout.STEPS]) + 1
    if number not in wanted:
        return None
    start = cells[layout.STEP_AT] or cells[layout.FIRST_PHASE_AT] or rank.identity["started_at"]
    events = list(rank.file.events(newest.number if newest else 0))[::-1]
    if any(event.kind == layout.STEP_EVENT and event.step == number for event in events):
        return None
    ending = rank.ending()
    now = time.monotonic() - (ending.age if ending and ending.gone else 0.0)
    return _step(rank, number, start, max(start, now), [*events, *open_events(rank, events, is_waiting)], ended=False)


def busy_seconds(rank: Rank, number: int) -> float | None:
    """How much of that step the rank did not spend waiting for peers."""
    for end in _ends(rank, [number]):
        events = rank.file.events(end.seq, end.number)
        return end.value - sum(e.value for e in events if e.kind == layout.PHASE_EVENT and e.ref == layout.WAIT)
    return None
