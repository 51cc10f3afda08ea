"""A rank's steps as trees of spans."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from distobs.agent.rank.rank import Rank
from distobs.agent.traces import steps
from distobs.agent.traces.step_intervals import StepInterval
from distobs.agent.traces.steps import MAX_SPANS, SLIVER_SECONDS, RankStep
from distobs.export.trace_size import SpanBudget
from distobs.model.spans import CULPRIT, MAX_ERROR, WAITING, Attributes, Span, StepBlame, StepIds, epoch_offset, span_id
from distobs.protocol import layout


def step_spans(
    rank: Rank,
    ids: StepIds,
    wanted: Collection[int],
    unended: str | None,
    blames: Sequence[StepBlame] = (),
    budget: SpanBudget | None = None,
    kept: Iterable[RankStep] = (),
) -> dict[int, list[Span]]:
    """With `unended`, also the step in progress. It is that step's error, unless it is empty.

    `kept` stand in for the steps that the ring has lost.
    """
    offset = epoch_offset()
    if layout.STEP_MODES[int(rank.cells[layout.STEP_MODE])] != ids.mode:
        return {}
    found = {step.number: step for step in steps.ended_steps(rank, wanted)}
    for step in kept:
        # The ring overwrites a step from its start, so it may hold only a part.
        if step.number not in found or len(found[step.number].intervals) < len(step.intervals):
            found[step.number] = step
    is_waiting = any(blame.stops and blame.role(rank.number) == WAITING for blame in blames)
    if unended is not None and (current := steps.unended_step(rank, wanted, is_waiting)):
        found[current.number] = current
    trees = {}
    for number, step in sorted(found.items()):
        blame = next((b for b in blames if b.covers(number, step.ended) and b.role(rank.number)), None)
        top = _top(rank, ids, step, offset, unended, blame)
        _mark(rank, step, top, blame)
        step = _within(step, top, budget or SpanBudget())
        if step.left_out:
            top.attributes["distobs.spans.left_out"] = step.left_out
        trees[number] = _tree(step, top, offset)
    return trees


def _top(rank: Rank, ids: StepIds, step: RankStep, offset: int, unended: str | None, blame: StepBlame | None) -> Span:
    attributes: Attributes = {"distobs.rank": rank.number, "distobs.step": step.number}
    role = blame.role(rank.number) if blame else ""
    if role:
        attributes["distobs.role"] = role
    if not step.ended:
        attributes["distobs.ended"] = False
    # A viewer marks each error, so the ranks that only wait have none, and the culprit stands out.
    error = unended[:MAX_ERROR] if unended and not step.ended and role != WAITING else None
    ending = rank.ending() if error else None
    if ending and (ending.error or ending.signal):
        error = f"{error}; this rank ended with {str(ending.error or ending.signal)[:MAX_ERROR]}"
    trace = ids.trace(step.number)
    start = round(step.start * 1e9) + offset
    end = round(step.end * 1e9) + offset
    own_id = span_id(trace, rank.number)
    return Span(f"rank {rank.number}", trace, own_id, ids.root(step.number), start, end, attributes, error)


def _mark(rank: Rank, step: RankStep, top: Span, blame: StepBlame | None) -> None:
    """Says of each interval whether it is cut or still lasts, and adds one for where a culprit has stopped."""
    if blame and blame.stops and not step.ended and blame.role(rank.number) == CULPRIT:
        since = max(step.start, rank.cells[layout.PROGRESS_AT])
        stop = StepInterval(CULPRIT, since, math.inf, {"distobs.finding.kind": blame.kind}, holds_others=False)
        if place := next((place for place in blame.where if place.rank == rank.number), None):
            stop.name = f"{CULPRIT}: {os.path.basename(place.file)[:100]}:{place.line}"
            stop.attributes |= {"code.file.path": place.file, "code.line.number": place.line}
            stop.attributes["code.function.name"] = place.function
        step.intervals.insert(0, stop)
    for each in step.intervals:
        if each.start < step.start or each.end > step.end + SLIVER_SECONDS:
            each.attributes["distobs.cut"] = True
        if each.end == math.inf and not step.ended:
            each.attributes["distobs.ended"] = False
            each.error = top.error


def _within(step: RankStep, top: Span, budget: SpanBudget) -> RankStep:
    """Leaves out the shortest intervals. Parents are chosen afterwards, so no span loses its own."""
    if not (budget.is_whole or top.attributes.get("distobs.role") == CULPRIT):
        step = step.shortened(MAX_SPANS)
    room = budget.room - budget.size(top)
    return step.shortened(sum(used <= room for used in accumulate(map(budget.size, step.intervals))))


def _tree(step: RankStep, top: Span, offset: int) -> list[Span]:
    def nanoseconds(moment: float) -> int:
        return round(min(max(moment, step.start), step.end) * 1e9) + offset

    spans = [top]
    holders: dict[int, list[Span]] = {}  # by thread: the spans that have begun and may hold the next
    outer_first = sorted(
        step.intervals,
        key=lambda each: (nanoseconds(each.start), -nanoseconds(each.end), not each.holds_others, each.start),
    )
    for each in outer_first:
        start = nanoseconds(each.start)
        end = nanoseconds(each.end)
        around = holders.setdefault(each.thread, [])
        around[:] = [holder for holder in around if holder.end >= start]
        parent = next((holder for holder in reversed(around) if holder.end >= end), top)
        own_id = span_id(top.span_id, len(spans))
        spans.append(Span(each.name, top.trace_id, own_id, parent.span_id, start, end, each.attributes, each.error))
        if each.holds_others:
            around.append(spans[-1])
    return spans
