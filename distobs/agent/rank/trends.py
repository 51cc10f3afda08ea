"""A rank's recent past, in a fixed amount of memory: where its time went, and how its memory grew."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence

from distobs.model.snapshot import Window
from distobs.protocol import layout

KEPT_WINDOWS = 8
KEPT_PACES = 15
# Spacings of the memory samples: the three series span about a minute, half an hour and eight hours.
MEMORY_SPACINGS = (0.9, 30.0, 480.0)
KEPT_MEMORY_SAMPLES = 60
_LEAST_GROWTH_BYTES = 16 << 20


def _totals(cells: Sequence[float], on_device: bool) -> list[float]:
    """Running totals in the order of a Window's fields."""
    first = layout.DEVICE_PHASE_SECONDS if on_device else layout.PHASE_SECONDS
    phases = list(cells[first : first + len(layout.PHASES)])
    return [
        cells[layout.DEVICE_STEPS if on_device else layout.STEPS],
        sum(phases),
        phases[layout.WAIT],
        phases[layout.INPUT],
        sum(cells[layout.GC_SECONDS : layout.GC_SECONDS + 3]),
        cells[layout.COMPILE_SECONDS],
        phases[layout.FORWARD],
        phases[layout.BACKWARD],
        phases[layout.OPTIMIZER],
    ]


class Pace:
    def __init__(self) -> None:
        self.windows: deque[Window] = deque(maxlen=KEPT_WINDOWS)
        self._paces: deque[float] = deque(maxlen=KEPT_PACES)
        self._last = (0.0, 0.0)
        self._opened: tuple[float, float, bool, list[float]] | None = None

    @property
    def typical(self) -> float | None:
        return statistics.median_low(self._paces) if self._paces else None

    def update(self, cells: Sequence[float], now: float, waits_on_device: bool) -> bool:
        """True if steps have ended since the last call."""
        steps, seconds = cells[layout.STEPS], cells[layout.STEP_SECONDS]
        (last_steps, last_seconds), self._last = self._last, (steps, seconds)
        if steps < last_steps:
            self._paces.clear()
            self._opened = None
        if steps <= last_steps:
            return False
        self._paces.append((seconds - last_seconds) / (steps - last_steps))
        self._close_window(steps, now, waits_on_device, _totals(cells, waits_on_device))
        return True

    def _close_window(self, steps: float, now: float, on_device: bool, totals: list[float]) -> None:
        if self._opened is not None and self._opened[2] == on_device:
            opened_steps, opened_at, _, before = self._opened
            if now - opened_at < (1.9 if steps - opened_steps >= 3 else 5.0) or totals[0] <= before[0]:
                return
            counted, *spent = (after - earlier for after, earlier in zip(totals, before, strict=True))
            # The GPU times only some steps; the host's own counters cover them all.
            scale = (steps - opened_steps) / counted if on_device else 1.0
            spent = [value if place in (3, 4) else value * scale for place, value in enumerate(spent)]
            self.windows.append(Window(int(steps - opened_steps), *(round(value, 6) for value in spent)))
        self._opened = (steps, now, on_device, totals)


class Growth:
    def __init__(self) -> None:
        self._series: list[deque[tuple[float, float]]] = [deque(maxlen=KEPT_MEMORY_SAMPLES) for _ in MEMORY_SPACINGS]
        self._lowest = [float("inf")] * len(MEMORY_SPACINGS)

    def add(self, now: float, size: float) -> None:
        """Each sample is the lowest size since the one before it: a leak raises the floor, a step only the peak."""
        for level, (series, spacing) in enumerate(zip(self._series, MEMORY_SPACINGS, strict=True)):
            self._lowest[level] = min(self._lowest[level], size)
            if not series or now - series[-1][0] >= spacing:
                series.append((now, self._lowest[level]))
                self._lowest[level] = float("inf")

    def rising(self, now: float) -> list[list[tuple[float, float]]]:
        """The series that have risen at all, as (age, bytes). A steady rank's digest carries none."""
        return [
            [(round(now - at, 2), size) for at, size in series]
            for series in self._series
            if len(series) > 4 and series[-1][1] - min(size for _, size in series) >= _LEAST_GROWTH_BYTES
        ]
