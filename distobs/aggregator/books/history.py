"""A run's pace and loss over time, in a bounded number of points."""

from __future__ import annotations

import math
from typing import NamedTuple

from distobs.model.runs.parts import STEADY_PARTS, STEP_PARTS, Split
from distobs.model.runs.record import MAX_POINTS, Point
from distobs.runs.work import JobWork

_PAUSES = tuple(part for part in STEP_PARTS if part not in STEADY_PARTS)


class Standing(NamedTuple):
    """Where an attempt stands."""

    steps: int
    stepped: float  # see `Ledger`
    split: Split
    now_in: str
    work: JobWork
    cpu_wait: float = 0.0  # see `Ledger`; the mean over the ranks


class History:
    """Owns the points, and the moment up to which they cover the current attempt."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._last: Standing | None = None
        self._attempt_at = 0.0  # later points are the current attempt's

    def begin_attempt(self) -> None:
        self._last = None

    def note(self, standing: Standing, at: float, step: int) -> None:
        last = self._last
        if last is None:
            self._attempt_at = at
        elif standing.steps < last.steps:  # the rank has found a better way to count them
            self.points = [point for point in self.points if point.at < self._attempt_at]
        if last is None or standing.steps < last.steps:
            self._last = standing if standing.steps else None
            return
        if standing.steps == last.steps or standing.stepped <= last.stepped:
            return
        steps = standing.steps - last.steps
        seconds = _of_whole_steps(last, standing)
        counted = standing.work.steps - last.work.steps
        loss = standing.work.loss
        point = Point(
            at=round(at, 2),
            step=step,
            steps=steps,
            seconds={part: round(spent, 5) for part, spent in seconds.items() if spent >= 1e-5},
            samples=_grown(last.work.samples, standing.work.samples, steps, counted),
            tokens=_grown(last.work.tokens, standing.work.tokens, steps, counted),
            loss=float(f"{loss:.6g}") if loss is not None and math.isfinite(loss) else None,
            cpu_wait=round(max(0.0, standing.cpu_wait - last.cpu_wait), 4) if last.cpu_wait else None,
        )
        self.points = thinned([*self.points, point])
        self._last = standing._replace(split={part: last.split[part] + seconds[part] for part in STEP_PARTS})


def _of_whole_steps(last: Standing, standing: Standing) -> Split:
    """The split runs on into a step that has not ended. That much is left for the next point."""
    seconds = {part: max(0.0, standing.split[part] - last.split[part]) for part in STEP_PARTS}
    length = standing.stepped - last.stepped
    for parts in ([standing.now_in] if standing.now_in in _PAUSES else [], STEADY_PARTS, _PAUSES):
        beyond = sum(seconds.values()) - length
        total = sum(seconds[part] for part in parts)
        if total > 0 and (beyond > 0 or parts is STEADY_PARTS):
            seconds |= {part: seconds[part] * max(0.0, 1 - beyond / total) for part in parts}
    return seconds


def _grown(before: int | None, now: int | None, steps: int, counted_steps: int) -> int | None:
    if before is None or now is None or now < before or counted_steps <= 0:
        return None
    return round((now - before) * steps / counted_steps)


def thinned(points: list[Point]) -> list[Point]:
    """The two neighbours that are shortest together become one, so the points stay of about one length."""
    while len(points) > MAX_POINTS:
        lengths = [sum(point.seconds.values()) for point in points]
        at = min(range(len(points) - 1), key=lambda at: lengths[at] + lengths[at + 1])
        points[at : at + 2] = [_merged(points[at], points[at + 1])]
    return points


def _merged(first: Point, second: Point) -> Point:
    steps = first.steps + second.steps
    loss = None
    if first.loss is not None and second.loss is not None:
        loss = float(f"{first.loss * (first.steps / steps) + second.loss * (second.steps / steps):.6g}")
    parts = first.seconds | second.seconds
    waits = [point.cpu_wait for point in (first, second) if point.cpu_wait is not None]
    return Point(
        at=second.at,
        step=second.step,
        steps=steps,
        seconds={part: round(first.seconds.get(part, 0.0) + second.seconds.get(part, 0.0), 5) for part in parts},
        samples=_joint(first.samples, second.samples, first.steps, second.steps),
        tokens=_joint(first.tokens, second.tokens, first.steps, second.steps),
        loss=loss,
        cpu_wait=round(sum(waits), 4) if waits else None,
    )


def _joint(first: int | None, second: int | None, first_steps: int, second_steps: int) -> int | None:
    """A moment without a count must not blank the hours around it."""
    if first is None or second is None:
        longer = first if first_steps >= second_steps else second
        return longer and round(longer * (first_steps + second_steps) / max(first_steps, second_steps))
    return first + second
