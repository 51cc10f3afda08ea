"""The timeline's charts: one for each step, with a row of bars for each rank."""

from __future__ import annotations

from typing import NamedTuple

from distobs.export import trace_files
from distobs.model.spans import RankSpans, Span

MAX_BARS = 3000
_PLAIN_KINDS = ("input", "forward", "backward", "optimizer", "wait")


class SpanBar(NamedTuple):
    span: Span
    left: float  # like the width, in percent of the chart
    width: float
    level: int
    kind: str  # its CSS class


class StepChart(NamedTuple):
    step: int
    seconds: float
    rows: dict[int, list[SpanBar]]  # by rank
    ended: bool


def has_ended(spans: list[Span]) -> bool:
    """Whether the step has ended that these spans, with its own first, are of."""
    return "distobs.ended" not in spans[0].attributes


def step_charts(ranks: list[RankSpans]) -> list[StepChart]:
    """The latest step first, each on a scale of its own."""
    charts = []
    drawn = 0
    for step in sorted({step for rank in ranks for step in rank.steps}, reverse=True):
        own = {rank.rank: rank.steps[step] for rank in ranks if step in rank.steps}
        start = min(spans[0].start for spans in own.values())
        length = max(1, max(spans[0].end for spans in own.values()) - start)
        most = max(8, MAX_BARS // 4 // len(own))
        rows = {rank: _bars(spans, start, length, most) for rank, spans in own.items()}
        charts.append(StepChart(step, length / 1e9, rows, all(map(has_ended, own.values()))))
        drawn += sum(map(len, rows.values()))
        if drawn >= MAX_BARS:
            break
    return charts


def _bars(spans: list[Span], start: int, length: int, most: int) -> list[SpanBar]:
    """The step's own span, and the `most` longest inside it."""
    longest = {span.span_id for span in sorted(spans[1:], key=lambda span: span.start - span.end)[:most]}
    drawn = [spans[0], *(span for span in spans if span.span_id in longest)]
    places = trace_files.lanes(drawn)
    levels = sorted(set(places))
    bars = []
    for span, place in zip(drawn, places, strict=True):
        left = 100 * (span.start - start) / length
        width = 100 * (span.end - span.start) / length
        bars.append(SpanBar(span, left, width, levels.index(place), "step" if span is spans[0] else _kind(span)))
    return bars


def _kind(span: Span) -> str:
    if "distobs.op" in span.attributes:
        return "wait"
    return span.name if span.name in _PLAIN_KINDS else "named"
