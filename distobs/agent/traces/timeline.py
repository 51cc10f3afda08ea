"""A rank's steps as trees of spans."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

from distobs.agent.rank.file import RawEvent
from distobs.agent.rank.rank import Rank
from distobs.agent.traces.step_intervals import StepInterval, intervals
from distobs.model.spans import Attributes, Span, StepIds, epoch_offset, span_id
from distobs.protocol import layout

MAX_SPANS = 2000  # of one rank in one step; the longest are kept
SLOW_FACTOR = 2.0
SLOW_EXCESS_SECONDS = 0.02
# What is left of `with span(...): optimizer.step()` in the next step is not worth showing.
_SLIVER_SECONDS = 0.001


class _Step(NamedTuple):
    number: int
    start: float
    end: float
    events: list[RawEvent]  # oldest first
    ended: bool


def _steps(rank: Rank, wanted: Collection[int], unended: bool) -> Iterator[_Step]:
    file = rank.file
    newest = None
    first = min(wanted, default=math.inf)
    for end in file.steps():
        newest = newest or end
        if end.step < first:
            break
        if end.step in wanted:
            yield _Step(end.step, end.time, end.time + end.value, list(file.events(end.seq, end.number))[::-1], True)
    cells = rank.cells
    number = newest.step + 1 if newest else int(cells[layout.STEPS]) + 1
    if unended and number in wanted:
        start = cells[layout.STEP_AT] or cells[layout.FIRST_PHASE_AT] or rank.identity["started_at"]
        events = list(file.events(newest.number if newest else 0))[::-1]
        ending = rank.ending()
        now = time.monotonic() - (ending.age if ending and ending.gone else 0.0)
        if not any(event.kind == layout.STEP_EVENT and event.step == number for event in events):
            yield _Step(number, start, max(start, now), [*events, *_current_phase(rank, events)], False)


def _current_phase(rank: Rank, events: list[RawEvent]) -> list[RawEvent]:
    cells = rank.cells
    if cells[layout.PHASE] == layout.OTHER:
        return []
    # All time since the first phase has been given to some phase, but for the one that still lasts.
    seconds = cells[layout.PHASE_SECONDS : layout.PHASE_SECONDS + len(layout.PHASES)]
    since = cells[layout.FIRST_PHASE_AT] + sum(seconds) if cells[layout.FIRST_PHASE_AT] else cells[layout.PROGRESS_AT]
    call = int(cells[layout.WAIT_CALL])
    seq = int(cells[layout.WAIT_SEQ])
    return [RawEvent(since, math.inf, layout.PHASE_EVENT, int(cells[layout.PHASE]), call, 0, 0, 0, seq, 0)]


def step_spans(rank: Rank, ids: StepIds, wanted: Collection[int], unended: str | None) -> dict[int, list[Span]]:
    """With `unended`, also the step in progress. It is that step's error, unless it is empty."""
    offset = epoch_offset()
    if layout.STEP_MODES[int(rank.cells[layout.STEP_MODE])] != ids.mode:
        return {}
    steps = sorted(_steps(rank, wanted, unended is not None), key=lambda step: step.number)
    return {step.number: _tree(rank, ids, step, offset, unended) for step in steps}


def _tree(rank: Rank, ids: StepIds, step: _Step, offset: int, unended: str | None) -> list[Span]:
    trace = ids.trace(step.number)
    error = unended if unended and not step.ended else None
    found = [each for each in intervals(rank.file, step.events) if _shows_in(each, step)]
    attributes: Attributes = {"distobs.rank": rank.number, "distobs.step": step.number}
    if len(found) > MAX_SPANS:
        attributes["distobs.spans.left_out"] = len(found) - MAX_SPANS
        found = sorted(found, key=lambda each: each.start - each.end)[:MAX_SPANS]
    if not step.ended:
        attributes["distobs.ended"] = False
    ending = rank.ending() if error else None
    if ending and (ending.error or ending.signal):
        error = f"{error}; this rank ended with {ending.error or ending.signal}"

    def nanoseconds(moment: float) -> int:
        return round(min(max(moment, step.start), step.end) * 1e9) + offset

    own_id = span_id(trace, rank.number)
    start = nanoseconds(step.start)
    end = nanoseconds(step.end)
    top = Span(f"rank {rank.number}", trace, own_id, ids.root(step.number), start, end, attributes, error)
    for each in found:
        if each.start < step.start or each.end > step.end + _SLIVER_SECONDS:
            each.attributes["distobs.cut"] = True
        if each.end == math.inf and not step.ended:
            each.error = error
    spans = [top]
    holders: dict[int, list[Span]] = {}  # by thread: the spans that have begun and may hold the next
    outer_first = sorted(
        found, key=lambda each: (nanoseconds(each.start), -nanoseconds(each.end), not each.holds_others, each.start)
    )
    for each in outer_first:
        start = nanoseconds(each.start)
        end = nanoseconds(each.end)
        around = holders.setdefault(each.thread, [])
        around[:] = [holder for holder in around if holder.end >= start]
        parent = next((holder for holder in reversed(around) if holder.end >= end), top)
        own_id = span_id(top.span_id, len(spans))
        spans.append(Span(each.name, trace, own_id, parent.span_id, start, end, each.attributes, each.error))
        if each.holds_others:
            around.append(spans[-1])
    return spans


def _shows_in(interval: StepInterval, step: _Step) -> bool:
    # The first step begins inside the blocks that are open at the first forward pass.
    return interval.start >= step.start or interval.end - step.start >= (_SLIVER_SECONDS if step.number > 1 else 0)


def busy_seconds(rank: Rank, number: int) -> float | None:
    """How much of that step the rank did not spend waiting for peers."""
    for step in _steps(rank, [number], unended=False):
        waits = (e.value for e in step.events if e.kind == layout.PHASE_EVENT and e.ref == layout.WAIT)
        return step.end - step.start - sum(waits)
    return None


def slow_steps(rank: Rank, after: int) -> list[RawEvent]:
    """The ends of the later steps that took much longer than is typical."""
    typical = rank.pace.typical
    if typical is None or rank.cells[layout.STEPS] <= after:
        return []
    least = max(SLOW_FACTOR * typical, typical + SLOW_EXCESS_SECONDS)
    ends = takewhile(lambda end: end.step > after, rank.file.steps())
    return [end for end in ends if end.value >= least]
