"""What each part of a step costs in a run, and how sure its history is of that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from distobs.model.runs.parts import STEP_PARTS
from distobs.model.runs.record import Point

OCCASIONAL = ("checkpoint", "evaluation", "idle")
STEADY = tuple(part for part in STEP_PARTS if part not in OCCASIONAL)
STRETCHES = 5
SPILL = 1 / 3
# In a long run, a slow spell counts once it outlasts both of these.
SPELL_SECONDS = 60.0
SPELL_SHARE = 0.2


class Cost(NamedTuple):
    """In seconds a step, but for `burst`."""

    low: float  # what is left if all that may be chance is taken away
    typical: float
    high: float  # the most that it may be, where the history does not say in which step a pause came
    burst: float  # the seconds that the part takes now and then, which a shorter run may have missed


class StepCosts:
    """A run's history, with its times multiplied by `scale`. It is never changed."""

    def __init__(self, history: Sequence[Point], scale: float = 1.0) -> None:
        points = [point for point in history if _is_sound(point)]
        self._counts = [point.steps for point in points]
        self._seconds = {part: [scale * point.seconds.get(part, 0.0) for point in points] for part in STEP_PARTS}
        self._lengths = [sum(point.seconds.values()) for point in points]
        self._cpu_waits = [scale * point.cpu_wait for point in points if point.cpu_wait is not None]
        self.points = len(points)
        self.steps = sum(self._counts)

    def cost(self, part: str) -> Cost:
        seconds = self._seconds[part]
        return self._occasional(seconds) if part in OCCASIONAL else self._steady(seconds)

    def cpu_wait(self) -> float | None:
        """The seconds of a typical step in which a rank had no CPU to run on; None if that was not measured."""
        return self._steady(self._cpu_waits).typical if len(self._cpu_waits) == self.points else None

    def unrest(self) -> float:
        """How far the middle three stretches' steps lie apart, as a share of the median."""
        steady = [sum(each) for each in zip(*(self._seconds[part] for part in STEADY), strict=True)]
        _, low, middle, high, _ = sorted(self._stretches(steady))
        return (high - low) / middle if middle > 0 else 0.0

    def _stretches(self, seconds: Sequence[float]) -> list[float]:
        """The mean in each of STRETCHES equal ranges of steps. A point on a border is shared out."""
        width = self.steps / STRETCHES
        means = [0.0] * STRETCHES
        start = 0
        for count, spent in zip(self._counts, seconds, strict=True):
            for at in range(STRETCHES):
                shared = min(start + count, (at + 1) * width) - max(start, at * width)
                means[at] += max(0.0, shared) / count * spent / width
            start += count
        return means

    def _steady(self, seconds: Sequence[float]) -> Cost:
        _, low, middle, _, _ = sorted(self._stretches(seconds))
        lasting = self._without_spell(seconds)
        usual = statistics.median(spent / count for spent, count in zip(seconds, self._counts, strict=True))
        excesses = sorted(spent - usual * count for spent, count in zip(seconds, self._counts, strict=True))
        return Cost(max(low, lasting), max(middle, lasting), max(middle, lasting), max(0.0, excesses[-2]))

    def _without_spell(self, seconds: Sequence[float]) -> float:
        """The mean without the slowest points, or 0 if the run is too short to spare them."""
        to_spare = max(SPELL_SECONDS, SPELL_SHARE * sum(self._lengths))
        if to_spare > sum(self._lengths) / 2:
            return 0.0
        kept = sorted(range(self.points), key=lambda at: seconds[at] / self._counts[at])
        while kept and to_spare > 0:
            to_spare -= self._lengths[kept.pop()]
        return sum(seconds[at] for at in kept) / sum(self._counts[at] for at in kept) if kept else 0.0

    def _occasional(self, seconds: Sequence[float]) -> Cost:
        events = _events(seconds)
        sizes = sorted(events.values())
        if len(events) < 2 or max(events) - min(events) < 2:  # two in a row may be the halves of one
            return Cost(0.0, sum(sizes) / self.steps, sum(sizes) / self.steps, sum(sizes))
        size = statistics.fmean([*sizes[:-1], sizes[-2]])  # the longest may have met a busy disk
        first, *_, last = events
        widest = sum(self._counts[first : last + 1])
        play = self._counts[first] + self._counts[last]  # each lies somewhere among its point's steps
        # The gaps between them tell their rate better than their number does, unless they come in a cluster.
        low, typical, high = (
            size * min((len(events) - 1) / max(1, span), (len(events) + 1) / self.steps)
            for span in (widest, widest - play / 2, widest - play)
        )
        return Cost(low, typical, high, sizes[-2])


def _events(seconds: Sequence[float]) -> dict[int, float]:
    """Their seconds, by point. Ranks report at different moments, so a little of one may lie in the next point."""
    events = {at: spent for at, spent in enumerate(seconds) if spent > 0}
    for at in sorted(events, key=lambda at: seconds[at]):
        larger = max((at - 1, at + 1), key=lambda beside: seconds[beside] if beside in events else 0.0)
        if larger in events and seconds[at] < SPILL * seconds[larger]:
            events[larger] += events.pop(at)
    # The last point may have the first moment of one that the run ends with.
    usual = statistics.median_high(events.values()) if events else 0.0
    return {at: spent for at, spent in events.items() if at < len(seconds) - 1 or spent >= SPILL * usual}


def _is_sound(point: Point) -> bool:
    return point.steps > 0 and all(math.isfinite(spent) and spent >= 0 for spent in point.seconds.values())
