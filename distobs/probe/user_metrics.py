"""The script's own counters, gauges and histograms. Updating one never raises and never blocks."""

from __future__ import annotations

import math
import os
import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from distobs.model.catalogue import STEP_BUCKETS
from distobs.probe.hooks import interrupts, passive
from distobs.probe.log import warn
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.protocol.layout import SERIES_DROPPED

MAX_SERIES = 1000  # per rank; each bucket of a histogram is one
MAX_LABELS = 8
MAX_LABEL_LENGTH = 128
MAX_BUCKETS = 64
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]{0,127}")
_RESERVED_LABELS = ("run_id", "rank", "le", "quantile", "job", "instance")
_SUFFIXES = ("_total", "_sum", "_count", "_bucket", "_created")

_lock = threading.RLock()
_declared: dict[str, _Metric] = {}
_series_used = 0


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that the child lacks may have held it


os.register_at_fork(after_in_child=interrupts.fork_hook(_after_fork))


def _is_on_device(value: object) -> bool:
    return getattr(value, "is_cpu", True) is False


def _label(value: Any) -> str:
    """Printing a tensor on a device, also inside a container, would wait for that device."""
    if type(value) is str:
        return value
    if _holds_device_tensor(value):
        raise ValueError("it is a tensor on a device")
    return str.__str__(str(value))


def _holds_device_tensor(value: Any, depth: int = 3) -> bool:
    inner = passive.contents(value) if depth else ()
    return _is_on_device(value) or any(_holds_device_tensor(item, depth - 1) for item in inner)


class _Metric:
    kind: ClassVar[str]

    def __init__(self, name: str, description: str, buckets: tuple[float, ...]) -> None:
        self._name, self._description, self._buckets = name, description, buckets
        self._cells: dict[tuple[tuple[str, str], ...], int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, is the metric of the same name there."""
        return declare, (type(self), self._name, self._description, self._buckets or None)

    def _cell(self, labels: dict[str, object]) -> int | None:
        key: tuple[tuple[str, str], ...] = ()
        if labels:
            try:
                key = tuple(sorted([(name, text) for name, value in labels.items() if (text := _label(value))]))
            except Exception as error:
                interrupts.pass_on(error)
                self._drop(f"a label cannot be made text ({type(error).__name__}: {call_sites.message(error)[:100]})")
                return None
        return self._cells.get(key) or self._add_series(key)

    def _add_series(self, key: tuple[tuple[str, str], ...]) -> int | None:
        global _series_used
        for name, value in key:
            if not _NAME.fullmatch(name) or name.startswith("__") or name in _RESERVED_LABELS:
                self._drop(f"{name!r} cannot be a label's name")
                return None
            if len(value) > MAX_LABEL_LENGTH or len(key) > MAX_LABELS:
                self._drop(f"the limit is {MAX_LABELS} labels of {MAX_LABEL_LENGTH} characters")
                return None
        size = len(self._buckets) + 2 if self._buckets else 1
        with _lock:
            if key in self._cells:
                return self._cells[key]
            cell = recorder.allocate(size) if _series_used + size <= MAX_SERIES else None
            record = {"kind": self.kind, "name": self._name, "help": self._description, "buckets": self._buckets}
            if cell is None or not recorder.describe("series", record | {"labels": dict(key), "cell": cell}, True):
                self._drop(f"the limit is {MAX_SERIES} series per rank")
                return None
            _series_used += size
            self._cells[key] = cell
        return cell

    def _number(self, value: Any) -> float | None:
        if type(value) is float:
            return value
        try:
            if _is_on_device(value):
                self._drop("reading a tensor on a device would wait for it; pass a Python number")
                return None
            return float(value.item() if hasattr(value, "item") else value + 0)
        except Exception as error:
            interrupts.pass_on(error)
            self._drop(f"a {type(value).__name__} is not one number")
            return None

    def _drop(self, reason: str) -> None:
        recorder.cells[SERIES_DROPPED] += 1
        warn(f"metric {self._name}", f"an update of the metric {self._name} is dropped: {reason}.", Source.node)


class Counter(_Metric):
    kind = "counter"

    def inc(self, amount: float = 1.0, /, **labels: object) -> None:
        """Add `amount`, which may not be negative."""
        if (number := self._number(amount)) is None:
            return
        if not 0 <= number < math.inf:
            self._drop(f"a counter cannot grow by {number}")
        elif cell := self._cell(labels):
            recorder.cells[cell] += number


class Gauge(_Metric):
    kind = "gauge"

    def set(self, value: float, /, **labels: object) -> None:
        if (number := self._number(value)) is not None and (cell := self._cell(labels)):
            recorder.cells[cell] = number

    def inc(self, amount: float = 1.0, /, **labels: object) -> None:
        """Add `amount`, which may be negative."""
        if (number := self._number(amount)) is not None and (cell := self._cell(labels)):
            recorder.cells[cell] += number


class Histogram(_Metric):
    kind = "histogram"

    def observe(self, value: float, /, **labels: object) -> None:
        if (number := self._number(value)) is None:
            return
        if math.isnan(number):
            self._drop("NaN belongs in no bucket")
        elif cell := self._cell(labels):
            recorder.cells[cell + bisect_left(self._buckets, number)] += 1
            recorder.cells[cell + len(self._buckets) + 1] += number


Kind = TypeVar("Kind", bound=_Metric)


def declare(kind: type[Kind], name: str, description: str, buckets: Sequence[float] | None = None) -> Kind:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(("distobs_", "__")):
        raise ValueError(
            f"{name!r} cannot be a metric's name: use up to 128 letters, digits and underscores, "
            "with neither a digit nor distobs_ at the start"
        )
    name = name.removesuffix("_total") if kind is Counter else name
    bounds = tuple(float(bound) for bound in buckets or STEP_BUCKETS if bound != math.inf) if kind is Histogram else ()
    if kind is Histogram and not (
        0 < len(bounds) <= MAX_BUCKETS and all(map(math.isfinite, bounds)) and list(bounds) == sorted(set(bounds))
    ):
        raise ValueError(f"the buckets of {name} must be 1 to {MAX_BUCKETS} finite numbers in rising order")
    with _lock:
        if name not in _declared:
            for other in _declared:
                if any(name == other + suffix or other == name + suffix for suffix in _SUFFIXES):
                    raise ValueError(f"the series of {name} could be mistaken for those of {other}")
            _declared[name] = kind(name, str(description)[:500], bounds)
        metric = _declared[name]
    if not isinstance(metric, kind) or (buckets is not None and bounds != metric._buckets):
        raise ValueError(f"{name} is already a {metric.kind}" + (" with other buckets" if bounds else ""))
    return metric
