"""The figures that the map can be coloured by. A rank that has not shown one is left out, never 0."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from distobs.aggregator.overview import RECENT_WINDOWS
from distobs.model.snapshot import RankState
from distobs.model.text import duration, size

LEVELS = 5
Values = dict[int, float]


def per_step(state: RankState, phase: str) -> float | None:
    if windows := state.windows[-RECENT_WINDOWS:]:
        # One loop, since this runs for every rank of a large job at each refresh.
        steps = 0.0
        seconds = 0.0
        for window in windows:
            steps += window.steps
            seconds += getattr(window, phase)
        return seconds / steps if steps else None
    return state.phase_seconds[phase] / state.steps if state.steps and phase in state.phase_seconds else None


def _each(read: Callable[[RankState], float | None], states: Iterable[RankState]) -> Values:
    values = {state.rank: read(state) for state in states}
    return {rank: value for rank, value in values.items() if value is not None}


def _waited_for(states: Iterable[RankState]) -> Values:
    """The rank that comes last to a collective is the one that does not wait in it."""
    waits = _each(lambda state: per_step(state, "wait"), states)
    usual = statistics.median_high(waits.values()) if waits else 0.0
    return {rank: max(0.0, usual - own) for rank, own in waits.items()}


@dataclass(frozen=True)
class Figure:
    label: str
    meaning: str
    values: Callable[[Iterable[RankState]], Values]
    say: Callable[[float], str] = duration


FIGURES = {
    "waited_for": Figure("Waited for", "Per step, how much longer the typical rank waits than this one.", _waited_for),
    "input": Figure(
        "Input wait", "Per step, the time spent waiting for a batch.", partial(_each, partial(per_step, phase="input"))
    ),
    "memory": Figure("Memory", "The process's resident memory.", partial(_each, lambda state: state.rss), size),
}


@dataclass(frozen=True)
class Scale:
    low: float
    step: float

    def level(self, value: float) -> int:
        return min(LEVELS, 1 + int((value - self.low) / self.step))

    @property
    def bounds(self) -> list[float]:
        return [self.low + self.step * level for level in range(LEVELS)]


def scale_of(name: str, values: Values, step_seconds: float) -> Scale:
    """It spans a quarter of the memory or of a step at least, so that noise does not look like a difference."""
    low = min(values.values())
    least = (low if name == "memory" else step_seconds) / 4
    return Scale(low, max(max(values.values()) - low, least, 1e-3) / LEVELS)
