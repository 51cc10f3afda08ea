"""Pauses of Python's garbage collector."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter
from time import monotonic
from typing import Any

from distobs.probe.attachment import attachment
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.protocol import layout
from distobs.protocol.layout import ASIDE, COLLECTED_AT, FIRST_STEP_AT, GC_COUNTS, GC_EVENT, GC_SECONDS, PHASE, STEPS

MAX_UNRECORDED = 16384
MAX_REMEMBERED = 4096
_SHORTEST_EVENT_SECONDS = 0.001
_SET_ASIDE = layout.aside_cell(layout.COLLECTION, 0)

Pause = tuple[float, float, int, tuple[float, float]]  # start, end, generation, and the cells PHASE and ASIDE


def _callbacks(pauses: deque[Pause]) -> list[Callable[..., Any]]:
    """Callbacks that note each pause, and are made of C functions alone.

    In one written in Python, the script's signal handlers would run, and the collector discards what they raise.
    """
    details: dict[str, Any] = {}
    began = [0.0]
    now = iter(monotonic, None)
    starts = map(began.__setitem__, repeat(0), now)
    generations = map(itemgetter("generation"), map(details.__getitem__, repeat("stop")))
    positions = map(itemgetter(PHASE, ASIDE), map(attrgetter("cells"), repeat(recorder)))
    stops = map(pauses.append, zip(map(began.__getitem__, repeat(0)), now, generations, positions, strict=False))

    class Phases:
        start = property(partial(next, starts))
        stop = property(partial(next, stops))

    # Each is called with the phase's name and its details, so the second reads the property of that name.
    return [details.__setitem__, partial(getattr, Phases())]


class GcPauses(Source):
    """Owns the queue of pauses. The collector's callbacks fill it, on any thread, and `record` empties it."""

    name = "gc"
    records = "Pauses of the garbage collector"

    def __init__(self) -> None:
        super().__init__()
        self.unrecorded: deque[Pause] = deque(maxlen=MAX_UNRECORDED)
        self._set_aside: deque[tuple[float, float, int]] = deque(maxlen=MAX_REMEMBERED)  # start, seconds, phase

    def install(self) -> None:
        gc.callbacks.extend(_callbacks(self.unrecorded))
        attachment.periodic_tasks.append(self.record)

    def resume(self) -> None:
        self.unrecorded.clear()

    def record(self) -> None:
        """At the end of each step, and on the heartbeat thread for a step that takes long."""
        while True:
            try:
                began, ended, generation, (phase, aside) = self.unrecorded.popleft()
            except IndexError:
                return
            if self.on and began:
                seconds = ended - began
                generation = min(generation, 2)
                cells = recorder.cells
                cells[GC_COUNTS + generation] += 1
                cells[GC_SECONDS + generation] += seconds
                if cells[FIRST_STEP_AT] and not aside:
                    cells[_SET_ASIDE + int(phase)] += seconds
                    self._set_aside.append((began, seconds, int(phase)))
                if seconds >= _SHORTEST_EVENT_SECONDS:
                    cells[COLLECTED_AT] = ended
                    recorder.event(began, seconds, GC_EVENT, generation, 0, int(cells[STEPS]), 0, 0, 0)

    def take_back(self, since: float) -> None:
        """The pauses since then have turned out to be part of a compilation, or of start-up."""
        self.record()
        while self._set_aside and self._set_aside[-1][0] >= since:
            _, seconds, phase = self._set_aside.pop()
            recorder.cells[_SET_ASIDE + phase] -= seconds


gc_pauses = GcPauses()
