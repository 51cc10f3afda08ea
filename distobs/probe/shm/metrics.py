"""Metrics in the rank's file, ours and the script's. Each series describes itself, so the agent needs no list."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left

from distobs.model import catalogue
from distobs.probe.hooks import interrupts
from distobs.probe.shm.recorder import recorder
from distobs.protocol import records

MAX_SERIES = 48  # per metric of ours; further labels count as "other"
MAX_LABEL_LENGTH = 64

Labels = tuple[tuple[str, str], ...]


class SeriesWriter:
    """The series of one metric, each a record in the rank's table and a run of cells. Any thread may write."""

    _lock = threading.RLock()  # for creating a series; an update takes no lock

    def __init__(self, kind: str, name: str, text: str, buckets: tuple[float, ...], while_alive: bool = False) -> None:
        self._buckets = buckets
        self._size = len(buckets) + 2 if buckets else 1  # a histogram's buckets, +Inf and the sum
        self._record = records.SeriesRecord(
            kind=kind, name=name, help=text, buckets=buckets, while_alive=while_alive, labels={}, cell=0
        )
        self._cells: dict[Labels, int | None] = {}

    def _create(self, labels: Labels) -> int | None:
        """The first cell of a new series, or None if the file is full."""
        cell = recorder.allocate(self._size)
        if cell is None:
            return None
        record = self._record | {"labels": dict(labels), "cell": cell}
        return cell if recorder.describe(records.SERIES, record, essential=True) else None

    def _observe(self, cell: int, value: float) -> None:
        recorder.cells[cell + bisect_left(self._buckets, value)] += 1
        recorder.cells[cell + self._size - 1] += value


class RankMetric(SeriesWriter):
    """A metric of distobs that a rank records off the hot path, exported as `distobs_NAME`.

    With `buckets` it is a histogram, with a name that ends in `_total` a counter, and else a gauge. A series appears
    at its first update. With `while_alive` it goes when the rank ends.
    """

    # Not the script's lock: its signal handlers may wait for that one while their thread holds the recorder's.
    _lock = threading.RLock()

    def __init__(
        self, name: str, text: str, *labels: str, buckets: tuple[float, ...] = (), while_alive: bool = False
    ) -> None:
        self.declared = catalogue.declare("rank", name, text, labels, buckets)
        super().__init__(self.declared.kind, self.declared.name, text, buckets, while_alive)

    def add(self, amount: float = 1.0, /, **labels: str) -> None:
        if cell := self._cell(labels):
            recorder.cells[cell] += amount

    def set(self, value: float, /, **labels: str) -> None:
        if cell := self._cell(labels):
            recorder.cells[cell] = value

    def observe(self, value: float, /, **labels: str) -> None:
        if cell := self._cell(labels):
            self._observe(cell, value)

    def _cell(self, labels: dict[str, str]) -> int | None:
        key = tuple((name, labels[name][:MAX_LABEL_LENGTH]) for name in self.declared.labels)
        if key not in self._cells:
            with self._lock:
                if len(self._cells) >= MAX_SERIES:
                    key = tuple((name, "other") for name in self.declared.labels)
                if key not in self._cells:
                    self._cells[key] = self._create(key)
        return self._cells[key]


def _after_fork() -> None:
    """A thread that the child lacks may have held a lock."""
    SeriesWriter._lock = threading.RLock()
    RankMetric._lock = threading.RLock()


os.register_at_fork(after_in_child=interrupts.fork_hook(_after_fork))
