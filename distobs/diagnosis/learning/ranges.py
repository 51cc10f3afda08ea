"""Learns the range of a loss or a gradient norm from its values, and notices when they stay above it."""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from distobs.model.learning import Excursion

KEPT_VALUES = 400
LEAST_VALUES = 20  # before there is a range
BLOCK = 10  # values that join the range together, once as many newer ones have come
WIDTHS = 4.0  # the limit is at least this many widths of the range above it
LEAST_SETBACK = 0.25  # of the way that the loss has come down
MOST_SETBACK = 0.75
FAR_OUT = 3.0  # times as far above the usual level as the limit is
LATEST = 12  # values that say whether it is still out
LEAST_OUT = 9
MOST_OUT_WHEN_BACK = 4
LEAST_VALUES_OUT = 5  # before anyone is told
RATE_FACTOR = 1.5
RATE_STEPS = 20  # how far back a rise of the rate is looked for
# A policy's loss begins at zero and rises with its KL term. Its scale is that of normalised advantages.
ZERO = 1e-5
POLICY_SCALE = 1.0
NEW_RANGE_SECONDS = 3600.0  # a level that has lasted this long, and this many steps, is the new range
NEW_RANGE_STEPS = 1000


class StepValue(NamedTuple):
    step: int
    value: float  # the mean of the step's, as there may be one for each micro-batch or network
    rate: float  # that of the step before
    at: float


class _Range(NamedTuple):
    low: float
    middle: float
    high: float
    limit: float


@dataclass
class _Away:
    """The values since one was above the limit."""

    first: StepValue
    usual: _Range
    before: list[StepValue]
    readings: deque[StepValue] = field(default_factory=lambda: deque(maxlen=KEPT_VALUES))
    is_confirmed: bool = False

    @property
    def latest(self) -> list[float]:
        return [each.value for each in islice(reversed(self.readings), LATEST)]


class RangeTracker:
    """Owns the recent values of one series. `factor` is how many times its usual size a value must be, to be out."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._usual: deque[StepValue] = deque(maxlen=KEPT_VALUES)
        self._joined = 0
        self._recent: list[StepValue] = []  # too new for the range, which would else follow a steady rise
        self._start: float | None = None
        self._began_at_zero = False
        self._range: _Range | None = None
        self._away: _Away | None = None
        self._longest_away = 0
        self._lenient_values = 0

    def allow_a_new_start(self) -> None:
        """A new optimizer may come with new weights, as for the next fold. Then the loss is back where it began."""
        self._lenient_values = KEPT_VALUES
        self._range = self._work_out_range()

    def add(self, reading: StepValue) -> None:
        away = self._away
        if away is None:
            if self._range is None or reading.value <= self._range.limit:
                self._accept([reading])
                return
            away = _Away(reading, self._range, [*self._usual, *self._recent][-RATE_STEPS:])
            self._away = away
        away.readings.append(reading)
        latest = [value > away.usual.limit for value in away.latest]
        away.is_confirmed |= sum(latest) >= LEAST_OUT
        steps = reading.step - away.first.step + 1
        # One that is confirmed ends less readily, so that a level near the limit does not come and go.
        is_back = (
            sum(latest) <= MOST_OUT_WHEN_BACK if away.is_confirmed else len(latest) - sum(latest) > LATEST - LEAST_OUT
        )
        is_settled = steps >= NEW_RANGE_STEPS and reading.at - away.first.at >= NEW_RANGE_SECONDS
        if is_back or is_settled:
            self._away = None
            if is_back:
                self._longest_away = max(self._longest_away, steps)
            self._accept(list(away.readings))

    def _accept(self, readings: list[StepValue]) -> None:
        self._recent += readings
        self._lenient_values = max(0, self._lenient_values - len(readings))
        kept_back = BLOCK if self._range else 0
        if len(self._recent) >= BLOCK + kept_back:
            joining = len(self._recent) - kept_back
            self._usual.extend(self._recent[:joining])
            self._joined += joining
            del self._recent[:joining]
            self._range = self._work_out_range()

    def _work_out_range(self) -> _Range | None:
        # The later half of the run so far: the first descent would make any range wide.
        count = max(LEAST_VALUES, self._joined // 2)
        values = sorted(each.value for each in list(self._usual)[-count:])
        if len(values) < LEAST_VALUES:
            return None
        low, middle, high = (values[round(share * (len(values) - 1))] for share in (0.1, 0.5, 0.9))
        if self._start is None:
            self._start = middle
            self._began_at_zero = abs(self._usual[0].value) < ZERO
        limit = max(high + WIDTHS * (high - low), middle + self._least_rise(middle, self._start))
        if self._lenient_values:
            limit = max(limit, self._start + 4 * abs(self._start))
        if limit <= high:  # a value that has always been zero has no scale
            limit = math.inf
        return _Range(low, middle, high, max(limit, POLICY_SCALE) if self._began_at_zero else limit)

    def _least_rise(self, middle: float, start: float) -> float:
        """Near zero, any factor is noise. Far from it, as for a negative loss, only the progress gives a scale."""
        progress = start - middle
        by_size = (self._factor - 1) * abs(middle)
        if progress > abs(middle) / 4:
            by_size = min(by_size, (self._factor - 1) * MOST_SETBACK * progress)
        return max(by_size, LEAST_SETBACK * progress)

    def excursion(self) -> Excursion | None:
        away = self._away
        if away is None or len(away.readings) < LEAST_VALUES_OUT:
            return None
        usual = away.usual
        last = away.readings[-1]
        level = statistics.median(away.latest)
        if level <= usual.limit:
            return None
        excursion = Excursion(
            step=away.first.step,
            steps=last.step - away.first.step + 1,
            seconds=last.at - away.first.at if away.is_confirmed else 0.0,
            low=usual.low,
            high=usual.high,
            first=away.first.value,
            level=level,
            is_abrupt=away.first.value - usual.middle >= FAR_OUT * (usual.limit - usual.middle),
            usual_steps=self._longest_away,
        )
        _add_rise_of_rate(excursion, [*away.before, away.first])
        return excursion


def _add_rise_of_rate(excursion: Excursion, readings: list[StepValue]) -> None:
    """The latest jump. A rate of zero may only be one that is not known yet."""
    for earlier, later in pairwise(readings):
        if later.rate >= RATE_FACTOR * earlier.rate > 0:
            excursion.rates = (earlier.rate, later.rate)
            excursion.rate_step = later.step - 1
