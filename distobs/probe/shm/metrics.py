"""Metrics of the catalogue that are off the hot path, and whose labels are known only as they turn up."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left
from collections import Counter

from distobs.model.catalogue import CATALOGUE
from distobs.probe.hooks import interrupts
from distobs.probe.shm.recorder import recorder

MAX_SERIES = 48  # per metric; further labels count as "other"
MAX_LABEL_LENGTH = 64

_lock = threading.RLock()
_cells: dict[tuple[str, ...], int | None] = {}
_series: Counter[str] = Counter()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that the child lacks may have held it


os.register_at_fork(after_in_child=interrupts.fork_hook(_after_fork))


def _cell(name: str, labels: dict[str, str]) -> int | None:
    metric = CATALOGUE[name]
    key = (name, *(labels[label][:MAX_LABEL_LENGTH] for label in metric.labels))
    if key not in _cells:
        with _lock:
            if _series[name] >= MAX_SERIES:
                key = (name, *["other"] * len(metric.labels))
            if key not in _cells:
                _series[name] += 1
                cell = recorder.allocate(len(metric.buckets) + 2)
                record = {"name": name, "labels": dict(zip(metric.labels, key[1:], strict=True)), "cell": cell}
                _cells[key] = cell if cell and recorder.describe("tally", record, essential=True) else None
    return _cells[key]


def record_metric(name: str, value: float = 1.0, /, **labels: str) -> None:
    """Add to a counter, set a gauge or observe a value, as the catalogue declares `name`."""
    metric = CATALOGUE[name]
    if (cell := _cell(name, labels)) is None:
        return
    if metric.kind == "gauge":
        recorder.cells[cell] = value
    elif metric.kind == "counter":
        recorder.cells[cell] += value
    else:
        recorder.cells[cell + bisect_left(metric.buckets, value)] += 1
        recorder.cells[cell + len(metric.buckets) + 1] += value
