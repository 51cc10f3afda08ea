"""A rank's recent past, in a fixed amount of memory: where its time went, and how its memory grew."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from distobs.model.catalogue import STEP_BUCKETS
from distobs.model.snapshot import Past, Window
from distobs.protocol import layout

KEPT_WINDOWS = 8
KEPT_PACES = 15
LEAST_PAST_WINDOWS = 3
KEPT_PAST_WINDOWS = 128  # spread evenly over the run
LATELY_WINDOWS = 150  # five minutes or more
# A step has a pause in it if it takes this long, and this many times as long as the typical one.
PAUSE_SECONDS = 0.5
PAUSE_FACTOR = 3.0
_STEPS_SEARCHED = (16, 512)  # for pauses: at least, and at most
_LONG_STEPS = slice(layout.STEP_COUNTS + STEP_BUCKETS.index(PAUSE_SECONDS) + 1, layout.OP_COUNTS)
# Spacings of the memory samples: the three series span about a minute, half an hour and eight hours.
MEMORY_SPACINGS = (0.9, 30.0, 480.0)
KEPT_MEMORY_SAMPLES = 60
_LEAST_GROWTH_BYTES = 16 << 20


class CpuDelays(NamedTuple):
    """Running totals, in seconds. See `Window`."""

    runnable: float = 0.0
    throttled: float = 0.0


class _Reading(NamedTuple):
    steps: float
    long_steps: float
    at: float
    on_device: bool  # the phases are timed by the GPU
    timed_steps: float
    spent: dict[str, float]  # running totals, by the names of a Window's fields


def _read(cells: Sequence[float], now: float, on_device: bool, delays: CpuDelays) -> _Reading:
    first = layout.DEVICE_PHASE_SECONDS if on_device else layout.PHASE_SECONDS
    spent = dict(zip(layout.PHASES, cells[first : first + len(layout.PHASES)], strict=True))
    spent["seconds"] = sum(spent.values())
    del spent["other"]
    spent["gc"] = sum(cells[layout.GC_SECONDS : layout.GC_SECONDS + 3])
    spent["compile"] = cells[layout.COMPILE_SECONDS]
    spent["forwards"] = cells[layout.FORWARDS]
    spent["samples"] = cells[layout.SAMPLES]
    spent["idle"] = cells[layout.IDLE_SECONDS]
    if not on_device:
        spent["evaluating"] = cells[layout.aside_cell(layout.EVALUATION, layout.FORWARD)]
        spent["saving"] = cells[layout.aside_cell(layout.CHECKPOINT, layout.OTHER)]
    spent |= delays._asdict()
    timed_steps = cells[layout.DEVICE_STEPS if on_device else layout.STEPS]
    return _Reading(cells[layout.STEPS], sum(cells[_LONG_STEPS]), now, on_device, timed_steps, spent)


def _per_step(window: Window) -> float:
    return (window.seconds - window.paused) / window.steps


class _PastWindows:
    """A sample of all the windows that a rank has had, and the latest few minutes of them."""

    def __init__(self) -> None:
        self.summary: Past | None = None
        self._spread: list[Window] = []
        self._stride = 1
        self._count = 0
        self._latest: deque[Window] = deque(maxlen=LATELY_WINDOWS)

    def add(self, window: Window) -> None:
        self._latest.append(window)
        if self._count % self._stride == 0:
            self._spread.append(window)
        self._count += 1
        if len(self._spread) > KEPT_PAST_WINDOWS:
            self._spread = self._spread[::2]
            self._stride *= 2
        if len(self._spread) >= LEAST_PAST_WINDOWS:
            # Not the fastest, which was luck, and not the median, which follows a gradual slowdown.
            usual = sorted(self._spread, key=_per_step)[max(1, len(self._spread) // 4)]
            is_long = self._count >= 2 * LATELY_WINDOWS
            self.summary = Past(usual, sorted(self._latest, key=_per_step)[LATELY_WINDOWS // 2] if is_long else None)


class Pace:
    """How long a rank's recent steps took, and where their time went."""

    def __init__(self, latest_steps: Callable[[], Iterable[float]] = tuple) -> None:
        """`latest_steps` gives their lengths, newest first."""
        self.windows: deque[Window] = deque(maxlen=KEPT_WINDOWS)
        self._latest_steps = latest_steps
        self._past = _PastWindows()
        self._paces: deque[float] = deque(maxlen=KEPT_PACES)
        self._steps = 0.0
        self._seconds = 0.0
        self._opened: _Reading | None = None  # at the start of the window that is not closed yet

    @property
    def typical(self) -> float | None:
        return statistics.median_low(self._paces) if self._paces else None

    @property
    def past(self) -> Past | None:
        return self._past.summary

    def update(
        self, cells: Sequence[float], now: float, waits_on_device: bool, delays: CpuDelays | None = None
    ) -> bool:
        """True if steps have ended since the last call."""
        steps = cells[layout.STEPS]
        seconds = cells[layout.STEP_SECONDS]
        has_stepped = steps > self._steps
        if has_stepped:
            self._paces.append((seconds - self._seconds) / (steps - self._steps))
            self._close_window(_read(cells, now, waits_on_device, delays or CpuDelays()))
        elif steps < self._steps:
            self._paces.clear()
            self._past = _PastWindows()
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
                scale = steps / timed_steps if latest.on_device and name in (*layout.PHASES, "seconds") else 1.0
                spent[name] = round((total - opened.spent[name]) * scale, 6)
            has_long_steps = latest.long_steps > opened.long_steps and not latest.on_device
            pauses = self._pauses(int(steps)) if has_long_steps else []
            paused = round(min(sum(pauses), spent["seconds"]), 6)
            self.windows.append(Window(max(1, int(steps)), paused=paused, pauses=len(pauses), **spent))
            self._past.add(self.windows[-1])
        elif opened is not None:  # the host's times cannot be compared with the GPU's
            self._past = _PastWindows()
        self._opened = latest

    def _pauses(self, steps: int) -> list[float]:
        """By how much each of the latest steps that had a pause exceeded the typical one."""
        least, most = _STEPS_SEARCHED
        lengths = list(islice(self._latest_steps(), min(max(least, steps), most)))
        typical = statistics.median_low(lengths or [0.0])
        return [each - typical for each in lengths[:steps] if each >= max(PAUSE_SECONDS, PAUSE_FACTOR * typical)]


class Growth:
    """Samples of one kind of memory, at three spacings."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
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
