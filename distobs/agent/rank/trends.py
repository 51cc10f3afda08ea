"""A rank's recent past, in a fixed amount of memory: where its time went, and how its memory grew."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from distobs.model.snapshot import Window
from distobs.protocol import layout

KEPT_WINDOWS = 8
KEPT_PACES = 15
# Spacings of the memory samples: the three series span about a minute, half an hour and eight hours.
MEMORY_SPACINGS = (0.9, 30.0, 480.0)
KEPT_MEMORY_SAMPLES = 60
_LEAST_GROWTH_BYTES = 16 << 20


class _Reading(NamedTuple):
    steps: float
    at: float
    on_device: bool  # the phases are timed by the GPU
    timed_steps: float
    spent: dict[str, float]  # running totals, by the names of a Window's fields


def _read(cells: Sequence[float], now: float, on_device: bool) -> _Reading:
    first = layout.DEVICE_PHASE_SECONDS if on_device else layout.PHASE_SECONDS
    spent = dict(zip(layout.PHASES, cells[first : first + len(layout.PHASES)], strict=True))
    spent["seconds"] = sum(spent.values())
    del spent["other"]
    spent["gc"] = sum(cells[layout.GC_SECONDS : layout.GC_SECONDS + 3])
    spent["compile"] = cells[layout.COMPILE_SECONDS]
    timed_steps = cells[layout.DEVICE_STEPS if on_device else layout.STEPS]
    return _Reading(cells[layout.STEPS], now, on_device, timed_steps, spent)


class Pace:
    """How long a rank's recent steps took, and where their time went."""

    def __init__(self) -> None:
        self.windows: deque[Window] = deque(maxlen=KEPT_WINDOWS)
        self._paces: deque[float] = deque(maxlen=KEPT_PACES)
        self._steps = 0.0
        self._seconds = 0.0
        self._opened: _Reading | None = None  # at the start of the window that is not closed yet

    @property
    def typical(self) -> float | None:
        return statistics.median_low(self._paces) if self._paces else None

    def update(self, cells: Sequence[float], now: float, waits_on_device: bool) -> bool:
        """True if steps have ended since the last call."""
        steps = cells[layout.STEPS]
        seconds = cells[layout.STEP_SECONDS]
        has_stepped = steps > self._steps
        if has_stepped:
            self._paces.append((seconds - self._seconds) / (steps - self._steps))
            self._close_window(_read(cells, now, waits_on_device))
        elif steps < self._steps:
            self._paces.clear()
            self._opened = None
        self._steps = steps
        self._seconds = seconds
        return has_stepped

    def _close_window(self, latest: _Reading) -> None:
        opened = self._opened
        if opened is not None and opened.on_device == latest.on_device:
            steps = latest.steps - opened.steps
            timed_steps = latest.timed_steps - opened.timed_steps
            if latest.at - opened.at < (1.9 if steps >= 3 else 5.0) or timed_steps <= 0:
                return
            spent = {}
            for name, total in latest.spent.items():
                # The GPU times only some steps; the host's own counters cover them all.
                scale = steps / timed_steps if latest.on_device and name not in ("gc", "compile") else 1.0
                spent[name] = round((total - opened.spent[name]) * scale, 6)
            self.windows.append(Window(int(steps), **spent))
        self._opened = latest


class Growth:
    """Samples of one kind of memory, at three spacings."""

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
