"""The timeline's charts: one for each step, with a row of bars for each rank, all on one scale."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import NamedTuple

from distobs.export import trace_files
from distobs.model.spans import CULPRIT, WAITING, RankSpans, Span, has_ended, spans_left_out

MAX_BARS = 6000
OPEN_ROWS = 8  # of each chart; the other ranks are folded away
LISTED_SPANS = 8  # of each row, for screens on which nothing can hover
LATE = "late"
OTHER = "other"
PEERS = "waiting for peers"
KINDS = {
    "input": "input",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "wait": "collective, and the wait for it",
    "named": "your spans, compile, gc",
    "stop": "where the culprit stopped",
    "step": "other",
}  # by CSS class
_PHASES = ("input", "forward", "backward", "optimizer")
_LEAST_PART_SECONDS = 0.00005


class SpanBar(NamedTuple):
    span: Span
    left: float  # like the width, in percent of the chart
    width: float
    level: int
    kind: str  # a key of KINDS
    start: float  # in seconds since the step's
    seconds: float

    @property
    def line(self) -> str:
        file = self.span.attributes.get("code.file.path")
        return f"{os.path.basename(str(file))}:{self.span.attributes.get('code.line.number')}" if file else ""


class RankRow(NamedTuple):
    rank: int
    role: str  # CULPRIT, LATE, WAITING or none
    whole: SpanBar
    bars: list[SpanBar]
    left_out: int

    @property
    def longest(self) -> list[SpanBar]:
        return sorted(sorted(self.bars, key=lambda bar: -bar.seconds)[:LISTED_SPANS], key=lambda bar: bar.start)


class StepChart(NamedTuple):
    step: int
    seconds: float
    rows: list[RankRow]
    folded: list[RankRow]
    ended: bool


class AxisTick(NamedTuple):
    left: float
    text: str


class StepPart(NamedTuple):
    name: str
    seconds: float
    typical: float


class StepDifference(NamedTuple):
    """Where one rank's time went in a step and in the typical one, with the part that grew most first."""

    rank: int
    step: int
    parts: list[StepPart]


class StepCharts(NamedTuple):
    charts: list[StepChart]
    ticks: list[AxisTick]
    legend: dict[str, str]
    difference: StepDifference | None
    steps_left_out: int


def step_charts(ranks: list[RankSpans], chosen: int | None = None, typical: int | None = None) -> StepCharts:
    """The chosen step first and the typical one last; otherwise the latest first."""
    steps: dict[int, dict[int, list[Span]]] = {}
    for rank in ranks:
        for step, spans in rank.steps.items():
            steps.setdefault(step, {})[rank.rank] = spans
    order = sorted(steps, key=lambda step: (step != chosen, step == typical, -step))
    usual = steps.get(typical or 0, {})
    roles = {step: _roles(steps[step], {} if step == typical else usual) for step in order}
    opened = _opened([rank.rank for rank in ranks], [roles[step] for step in order])
    scale = max((_length(own) for own in steps.values()), default=1)
    ended = [_length(own) for own in steps.values() if all(map(has_ended, own.values()))]
    if chosen is None and ended:  # a long pause must not squeeze the steps before it out of sight
        scale = min(scale, 2 * max(ended))
    charts = []
    drawn = 0
    for step in order:
        own = steps[step]
        start = min(spans[0].start for spans in own.values())
        most = max(8, MAX_BARS // 5 // len(own))
        rows = [_row(rank, roles[step][rank], spans, start, scale, most) for rank, spans in own.items()]
        shown = [row for row in rows if row.rank in opened]
        folded = [row for row in rows if row.rank not in opened]
        charts.append(StepChart(step, _length(own) / 1e9, shown, folded, all(map(has_ended, own.values()))))
        drawn += sum(len(row.bars) + 1 for row in rows)
        if drawn >= MAX_BARS:
            break
    used = {"step", *(bar.kind for chart in charts for row in (*chart.rows, *chart.folded) for bar in row.bars)}
    legend = {kind: name for kind, name in KINDS.items() if kind in used}
    difference = _difference(chosen, steps[chosen], usual, roles[chosen]) if chosen in steps else None
    return StepCharts(charts, _ticks(scale / 1e9), legend, difference, len(order) - len(charts))


def _length(own: dict[int, list[Span]]) -> int:
    return max(1, max(spans[0].end for spans in own.values()) - min(spans[0].start for spans in own.values()))


def _seconds(span: Span) -> float:
    return max(0, span.end - span.start) / 1e9


def _kind(span: Span) -> str:
    if "distobs.op" in span.attributes or span.name == "wait":
        return "wait"
    if "distobs.finding.kind" in span.attributes:
        return "stop"
    return span.name if span.name in _PHASES else "named"


def _parts(spans: list[Span]) -> Counter[str]:
    """Nanoseconds by name. Each moment goes to the wait, or else to the innermost span, that was under way."""
    top = spans[0]
    inner = [span for span in spans[1:] if _kind(span) != "stop" and top.start <= span.start < span.end <= top.end]
    edges = sorted(edge for at, span in enumerate(inner) for edge in ((span.start, at), (span.end, at)))
    parts: Counter[str] = Counter()
    under_way: dict[int, None] = {}  # an ordered set
    waits = 0
    since = top.start
    for moment, at in edges:
        name = inner[next(reversed(under_way))].name if under_way else OTHER
        parts[PEERS if waits else name] += moment - since
        since = moment
        begins = at not in under_way
        if begins:
            under_way[at] = None
        else:
            del under_way[at]
        if _kind(inner[at]) == "wait":
            waits += 1 if begins else -1
    parts[OTHER] += top.end - since
    return parts


def _busy(parts: Counter[str]) -> int:
    return parts.total() - parts[PEERS]


def _roles(own: dict[int, list[Span]], usual: dict[int, list[Span]]) -> dict[int, str]:
    """As the findings have them. Without any, those of a slow step in which some ranks worked while others waited."""
    roles = {rank: str(spans[0].attributes.get("distobs.role", "")) for rank, spans in own.items()}
    roles = {rank: role if role in (CULPRIT, WAITING) else "" for rank, role in roles.items()}
    if any(roles.values()) or not usual or _length(own) < 2 * _length(usual) or not all(map(has_ended, own.values())):
        return roles
    most_of_it = (_length(own) - _length(usual)) / 2
    pairs = {rank: (_parts(spans), _parts(usual[rank])) for rank, spans in own.items() if rank in usual}
    late = [rank for rank, (now, before) in pairs.items() if _busy(now) - _busy(before) > most_of_it]
    waiting = [rank for rank, (now, before) in pairs.items() if now[PEERS] - before[PEERS] > most_of_it]
    return roles | dict.fromkeys(waiting, WAITING) | dict.fromkeys(late if waiting else (), LATE)


def _opened(ranks: list[int], roles: list[dict[int, str]]) -> set[int]:
    """The same ranks in every chart: those that stand out, and some others to compare them with."""
    marked = dict.fromkeys(rank for each in roles for rank, role in each.items() if role in (CULPRIT, LATE))
    return set(list(dict.fromkeys([*list(marked)[: OPEN_ROWS - 2], *ranks]))[:OPEN_ROWS])


def _difference(
    step: int, own: dict[int, list[Span]], usual: dict[int, list[Span]], roles: dict[int, str]
) -> StepDifference | None:
    """Of a rank that stands out, or else of the one whose own work grew most."""
    pairs = {rank: (_parts(spans), _parts(usual[rank])) for rank, spans in own.items() if rank in usual}
    if not pairs:
        return None
    rank = max(pairs, key=lambda rank: (roles[rank] in (CULPRIT, LATE), _busy(pairs[rank][0]) - _busy(pairs[rank][1])))
    now, before = pairs[rank]
    parts = [StepPart(name, now[name] / 1e9, before[name] / 1e9) for name in now | before]
    parts = [part for part in parts if max(part.seconds, part.typical) >= _LEAST_PART_SECONDS]
    return StepDifference(rank, step, sorted(parts, key=lambda part: part.typical - part.seconds)[:LISTED_SPANS])


def _row(rank: int, role: str, spans: list[Span], start: int, scale: int, most: int) -> RankRow:
    """With the `most` longest spans."""
    longest = set(sorted(range(1, len(spans)), key=lambda at: -_seconds(spans[at]))[:most])
    drawn = [span for at, span in enumerate(spans) if at in longest]
    places = trace_files.lanes(drawn)
    levels = sorted(set(places))

    def bar(span: Span, level: int, kind: str) -> SpanBar:
        after = span.start - start
        return SpanBar(
            span, 100 * after / scale, 1e11 * _seconds(span) / scale, level, kind, after / 1e9, _seconds(span)
        )

    bars = [bar(span, levels.index(place), _kind(span)) for span, place in zip(drawn, places, strict=True)]
    return RankRow(rank, role, bar(spans[0], 0, "step"), bars, len(spans) - 1 - len(bars) + spans_left_out(spans[0]))


def _ticks(seconds: float) -> list[AxisTick]:
    """Three to five round figures, which fit a phone."""
    units = (("h", 3600.0, 7200), ("min", 60.0, 180), ("s", 1.0, 1))
    unit, size = next(((unit, size) for unit, size, least in units if seconds >= least), ("ms", 0.001))
    length = seconds / size
    power = 10 ** math.floor(math.log10(length / 5))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if length / (power * factor) < 5)
    values = [at * spacing for at in range(int(length / spacing) + 1)]
    return [AxisTick(100 * value / length, f"{value:g} {unit}" if value else "0") for value in values]
