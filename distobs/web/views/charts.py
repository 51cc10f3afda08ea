"""The overview's small charts, as the coordinates of SVG paths."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from distobs.model.overview import Overview, ProgressPoint
from distobs.model.snapshot import Snapshot
from distobs.model.text import duration
from distobs.runs.work import job_work

WIDTH = 240
HEIGHT = 48
MARGIN = 4
PEAK_FACTOR = 1.5  # times the chart's median
MOST_PEAKS = 6
PEAK_SPACING = 8  # in percent of the width, so that a finger can tell two apart
Series = list[tuple[float, float]]  # age and value, oldest first


class ChartNote(NamedTuple):
    """A further figure beneath a chart's own."""

    text: str
    hint: str


class ChartPeak(NamedTuple):
    """A slow step, which links to the timeline."""

    step: int
    seconds: float
    left: float  # like `top`, in percent of the chart
    top: float


@dataclass
class Chart:
    title: str
    value: str = ""  # empty if it is not known
    unit: str = ""
    bad: bool = False
    line: str = ""
    area: str = ""
    last: str = ""  # a path of no length, which a round cap makes a dot
    span: str = ""
    extremes: str = ""
    hint: str = ""
    notes: list[ChartNote] = field(default_factory=list)
    peaks: list[ChartPeak] = field(default_factory=list)


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def say_loss(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def charts(overview: Overview, snapshot: Snapshot) -> list[Chart]:
    recent = overview.recent
    paces = [(point.age, point.peak_seconds) for point in recent]
    rates = [(point.age, point.samples_per_second) for point in recent if point.samples_per_second is not None]
    losses = [(point.age, float(point.loss)) for point in recent if point.loss is not None]
    if not recent:  # a bundle has no past, and neither has a job that hung in its first seconds
        states = snapshot.ranks.values()
        typical = sorted(state.step_seconds for state in states if state.step_seconds is not None)
        paces = [(0.0, typical[len(typical) // 2])] if typical else []
        work = job_work(list(states), len(states))
        losses = [] if work.loss is None else [(0.0, work.loss)]
        samples = (work.samples or 0) / max(1, work.steps)
        if not any(state.work for state in states):
            samples = sum(state.samples / state.steps for state in states if state.steps)
        if paces and paces[0][1] and samples:
            rates = [(0.0, samples / paces[0][1])]
    throughput = _chart(Chart("Throughput", unit="samples/s"), rates, _rate, from_zero=True)
    step_time = _chart(Chart("Step time"), paces, duration, from_zero=True)
    if recent and recent[-1].peak_seconds < PEAK_FACTOR * recent[-1].step_seconds:
        step_time.value = duration(recent[-1].step_seconds)
    if step_time.line:
        step_time.peaks = _peaks(recent, snapshot.attempt)
    shown = [step_time, throughput]
    if lately := overview.throughput:
        throughput.hint = f"Over the last {duration(lately.seconds)}, with any evaluation and checkpoints."
        if lately.samples_per_second:
            throughput.value = _rate(lately.samples_per_second)
        if lately.tokens_per_second:
            throughput.notes.append(ChartNote(f"{_rate(lately.tokens_per_second)} tokens/s", "Padding counts."))
        if lately.mfu:
            throughput.notes.append(ChartNote(f"MFU {100 * lately.mfu:.3g}% (estimate)", lately.mfu_method))
    return [*shown, _chart(Chart("Loss"), losses, say_loss, from_zero=False)]


def _peaks(recent: list[ProgressPoint], attempt: int) -> list[ChartPeak]:
    """The highest first. The steps of an earlier attempt are gone with its ranks."""
    least = PEAK_FACTOR * statistics.median(point.step_seconds for point in recent)
    most = max(point.peak_seconds for point in recent)
    peaks: list[ChartPeak] = []
    for point in sorted(recent, key=lambda point: -point.peak_seconds):
        left = 100 * (WIDTH - MARGIN) * (1 - point.age / recent[0].age) / WIDTH
        is_apart = all(abs(left - other.left) >= PEAK_SPACING for other in peaks)
        if point.slowest_step and point.peak_seconds >= least and point.attempt == attempt and is_apart:
            top = 100 * (HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * point.peak_seconds / most) / HEIGHT
            peaks.append(ChartPeak(point.slowest_step, point.peak_seconds, left, top))
    return peaks[:MOST_PEAKS]


def _chart(chart: Chart, series: Series, say: Callable[[float], str], from_zero: bool) -> Chart:
    """Fills the chart in. Time runs up to the present, so the line of a job that has stopped ends short of the edge."""
    if not series:
        return chart
    chart.value = say(series[-1][1])
    chart.bad = not math.isfinite(series[-1][1])
    finite = [(age, value) for age, value in series if math.isfinite(value)]
    oldest = series[0][0]
    if len(finite) < 2 or not oldest:
        return chart
    least = min(value for _, value in finite)
    most = max(value for _, value in finite)
    low = 0.0 if from_zero else least

    def x(age: float) -> str:
        return f"{(WIDTH - MARGIN) * (1 - age / oldest):.1f}"

    def y(value: float) -> str:
        share = (value - low) / (most - low) if most > low else 0.5
        return f"{HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * share:.1f}"

    points = [f"{x(age)},{y(value)}" for age, value in finite]
    chart.line = "M" + " ".join(points)
    chart.last = f"M{points[-1]}h0"
    chart.area = f"{chart.line}V{HEIGHT}H{x(finite[0][0])}Z"
    chart.span = duration(oldest)
    chart.extremes = f"{say(least)} to {say(most)}"
    return chart
