"""The plots of a run's history, as SVG paths in a box of 100 by 100, and the places of their labels in per cent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from distobs.model.runs.parts import CATEGORIES, STEP_PARTS
from distobs.model.runs.record import Point, RunRecord
from distobs.model.text import duration
from distobs.runs import wording

OUTLIER = 3  # times the pace that nine in ten points stay under; a taller one would flatten them all
_TIME_UNITS = ((3 * 86400, 86400, "d"), (3 * 3600, 3600, "h"), (180, 60, "min"), (0, 1, "s"))


class Tick(NamedTuple):
    at: float
    text: str


class Band(NamedTuple):
    """A stretch of the run's time."""

    left: float
    width: float
    kind: str
    text: str
    number: int = 0  # of a finding


class Shape(NamedTuple):
    part: str
    path: str


@dataclass
class Plot:
    title: str
    unit: str
    ticks: list[Tick]
    areas: list[Shape] = field(default_factory=list)
    line: str = ""
    tips: list[Band] = field(default_factory=list)
    remark: str = ""


class Plots(NamedTuple):
    plots: list[Plot]
    times: list[Tick]
    pauses: list[Band]  # start-up and restarts
    findings: list[Band]


class _Stretch(NamedTuple):
    """A point, and where it lies."""

    point: Point
    left: float
    right: float
    attempt: int

    @property
    def seconds(self) -> float:
        return sum(self.point.seconds.values())

    def tip(self, text: str) -> Band:
        where = f"Up to step {self.point.step:,}, {wording.span(self.point.at)} into the run"
        return Band(self.left, self.right - self.left, "", f"{where}: {text}")


def plots_of(record: RunRecord, wall_seconds: float) -> Plots:
    points = sorted((point for point in record.history if point.steps), key=lambda point: point.at)
    length = max(wall_seconds, points[-1].at if points else 0, 0.001)

    def band(begin: float, seconds: float, kind: str, text: str, number: int = 0) -> Band:
        left = min(100, 100 * begin / length)
        return Band(left, min(100 - left, 100 * seconds / length), kind, text, number)

    pauses: list[Band] = []
    begin = 0.0
    for attempt in record.attempts:
        kind = "restart" if pauses else "startup"
        seconds = sum(attempt.seconds.get(part, 0) for part in CATEGORIES[kind])
        pauses.append(band(begin, seconds, kind, f"{'Restart' if pauses else 'Start-up'}: {wording.span(seconds)}"))
        begin += sum(attempt.seconds.values())
    findings = [
        band(past.at, past.seconds if past.times == 1 else 0, past.finding.severity, past.finding.summary, number)
        for number, past in enumerate(record.findings, 1)
    ]
    stretches = list(_stretches(points, pauses, length))
    plots = [_pace(stretches), _throughput(stretches), _loss(stretches)] if stretches else []
    return Plots(list(filter(None, plots)), _time_ticks(length), pauses, findings)


def _stretches(points: list[Point], pauses: list[Band], length: float) -> Iterator[_Stretch]:
    """A point reaches back to the one before it, unless that is of another attempt."""
    before = _Stretch(Point(at=0, step=0, steps=0, seconds={}), 0, 0, -1)
    for point in points:
        right = 100 * point.at / length
        attempt = sum(pause.left + pause.width / 2 < right for pause in pauses)
        left = before.right
        if attempt != before.attempt:
            left = max(left, 100 * (point.at - sum(point.seconds.values())) / length)
        before = _Stretch(point, left, right, attempt)
        yield before


def _pace(stretches: list[_Stretch]) -> Plot | None:
    paces = sorted(each.seconds / each.point.steps for each in stretches)
    tallest = min(paces[-1], OUTLIER * paces[len(paces) * 9 // 10] or paces[-1])
    if not tallest:
        return None
    in_seconds = tallest >= 1
    scale = _Scale(0, tallest)
    ticks = scale.ticks(lambda value: f"{value if in_seconds else 1000 * value:,.6g}")
    plot = Plot("Time of a step", "s" if in_seconds else "ms", ticks)
    floors = [0.0] * len(stretches)
    for part in STEP_PARTS:
        tops = [
            floor + each.point.seconds.get(part, 0) / each.point.steps
            for floor, each in zip(floors, stretches, strict=True)
        ]
        if tops != floors:
            # Each area reaches down to the axis, and those below it are drawn later, so that no seams show.
            plot.areas.insert(0, Shape(part, _area(stretches, list(map(scale.y, tops)))))
        floors = tops
    for each in stretches:
        steps = each.point.steps
        large = sorted(each.point.seconds.items(), key=lambda item: -item[1])[:4]
        parts = ", ".join(f"{wording.label(part)} {duration(seconds / steps)}" for part, seconds in large if seconds)
        plot.tips.append(each.tip(f"{duration(each.seconds / steps)} a step ({parts})"))
    if paces[-1] > scale.high:
        plot.remark = f"The slowest, at {duration(paces[-1])} a step, is cut off."
    return plot


def _area(stretches: list[_Stretch], heights: list[float]) -> str:
    path: list[str] = []
    reached = None
    for each, y in zip(stretches, heights, strict=True):
        if each.left != reached:
            path.append(f"{'V100Z' if path else ''}M{each.left:.2f},100")
        path.append(f"V{y:.1f}H{each.right:.2f}")
        reached = each.right
    return "".join(path) + "V100Z"


def _throughput(stretches: list[_Stretch]) -> Plot | None:
    timed = [each for each in stretches if each.seconds]
    units = [unit for unit in ("tokens", "samples") if any(getattr(each.point, unit) for each in timed)]
    unit = units[0] if units else "steps"
    rates = [(each, count / each.seconds) for each in timed if (count := getattr(each.point, unit)) is not None]
    if not rates:
        return None
    scale = _Scale(0, max(rate for _, rate in rates))
    plot = Plot("Throughput", f"{unit}/s", scale.ticks(wording.amount))
    plot.line = _line(rates, scale)
    plot.tips = [each.tip(f"{wording.amount(rate)} {plot.unit}") for each, rate in rates]
    return plot


def _loss(stretches: list[_Stretch]) -> Plot | None:
    losses = [(each, each.point.loss) for each in stretches if each.point.loss is not None]
    finite = [loss for _, loss in losses if abs(loss) < 1e300]
    if not finite:
        return None
    scale = _Scale(min(finite), max(finite))
    plot = Plot("Loss", "mean of the ranks", scale.ticks(lambda value: f"{value:.6g}"))
    plot.line = _line(losses, scale)
    plot.tips = [each.tip(f"loss {loss:.4g}") for each, loss in losses]
    return plot


def _line(values: list[tuple[_Stretch, float]], scale: _Scale) -> str:
    """Through the middle of each stretch, and broken where one is missing."""
    path = []
    before = None
    for each, value in values:
        place = f"{(each.left + each.right) / 2:.2f},{scale.y(value):.1f}"
        is_joined = before is not None and (before.attempt, before.right) == (each.attempt, each.left)
        path.append(f"L{place}" if is_joined else f"M{place}h0")
        before = each
    return "".join(path)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


class _Scale:
    """A vertical axis that ends at round figures."""

    def __init__(self, low: float, high: float) -> None:
        self.step = _round_step(max((high - low) / 5, abs(high) * 1e-4, 1e-30) if low or high else 1)
        self.first = math.floor(low / self.step)
        self.count = max(1, math.ceil(high / self.step) - self.first)
        self.high = (self.first + self.count) * self.step

    def y(self, value: float) -> float:
        return min(100, max(0, 100 * (self.high - value) / (self.count * self.step)))

    def ticks(self, say: Callable[[float], str]) -> list[Tick]:
        values = [(self.first + number) * self.step for number in range(self.count + 1)]
        return [Tick(self.y(value), say(value)) for value in values]


def _time_ticks(length: float) -> list[Tick]:
    size, unit = next((size, unit) for least, size, unit in _TIME_UNITS if length >= least)
    step = _round_step(length / size / 7)
    values = [number * step for number in range(int(length / size / step) + 1)]
    return [Tick(100 * value * size / length, f"{value:,g} {unit}" if value else "0") for value in values]
