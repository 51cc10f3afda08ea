"""The script's own counters, gauges and histograms. Updating one never raises and never blocks."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from distobs.model.catalogue import STEP_BUCKETS
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts, passive
from distobs.probe.shm import call_sites
from distobs.probe.shm.metrics import Labels, SeriesWriter
from distobs.probe.shm.recorder import recorder
from distobs.protocol.layout import SERIES_DROPPED

MAX_SERIES = 1000  # per rank; each bucket of a histogram is one
MAX_LABELS = 8
MAX_LABEL_LENGTH = 128
MAX_BUCKETS = 64
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]{0,127}")
_RESERVED_LABELS = ("run_id", "rank", "le", "quantile", "job", "instance")
_SUFFIXES = ("_total", "_sum", "_count", "_bucket", "_created")

_declared: dict[str, _Metric] = {}
_series_used = 0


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


class _Metric(SeriesWriter):
    """What the three kinds share: checking values and labels, and the limits on the script's series."""

    kind: ClassVar[str]

    def __init__(self, name: str, description: str, buckets: tuple[float, ...]) -> None:
        super().__init__(self.kind, name, description, buckets)
        self._name = name
        self._description = description

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, is the metric of the same name there."""
        return declare, (type(self), self._name, self._description, self._buckets or None)

    def _cell(self, labels: dict[str, object]) -> int | None:
        key: Labels = ()
        if labels:
            try:
                texts = [(name, _label(value)) for name, value in labels.items()]
            except Exception as error:
                interrupts.pass_on(error)
                self._drop(f"a label cannot be made text ({type(error).__name__}: {call_sites.message(error)[:100]})")
                return None
            key = tuple(sorted([(name, text) for name, text in texts if text]))
        return self._cells.get(key) or self._add_series(key)

    def _add_series(self, key: Labels) -> int | None:
        global _series_used
        for name, value in key:
            if not _NAME.fullmatch(name) or name.startswith("__") or name in _RESERVED_LABELS:
                self._drop(f"{name!r} cannot be a label's name")
                return None
            if len(value) > MAX_LABEL_LENGTH or len(key) > MAX_LABELS:
                self._drop(f"the limit is {MAX_LABELS} labels of {MAX_LABEL_LENGTH} characters")
                return None
        with self._lock:
            if key in self._cells:
                return self._cells[key]
            cell = self._create(key) if _series_used + self._size <= MAX_SERIES else None
            if cell is None:
                self._drop(f"the limit is {MAX_SERIES} series per rank")
                return None
            _series_used += self._size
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
        attachment.warn(f"metric {self._name}", f"an update of the metric {self._name} is dropped: {reason}.")


class Counter(_Metric):
    """A total that only grows, such as the tokens trained on. Get one from `distobs.counter`.

    Any thread may update it. Each set of labels, given as keywords, is a series of its own. An update never raises and
    never waits for a device: one that is not valid or is over a limit is dropped, with one warning per metric.
    """

    kind = "counter"

    def inc(self, amount: float = 1.0, /, **labels: object) -> None:
        """Add `amount`: a finite number that is not negative, or a CPU tensor that holds one."""
        if (number := self._number(amount)) is None:
            return
        if not 0 <= number < math.inf:
            self._drop(f"a counter cannot grow by {number}")
        elif cell := self._cell(labels):
            recorder.cells[cell] += number


class Gauge(_Metric):
    """A value that rises and falls, such as a gradient's norm. Get one from `distobs.gauge`.

    Threads, labels and dropped updates are as for `Counter`.
    """

    kind = "gauge"

    def set(self, value: float, /, **labels: object) -> None:
        """Replace the value by a number, or by that of a CPU tensor with one element."""
        if (number := self._number(value)) is None:
            return
        if cell := self._cell(labels):
            recorder.cells[cell] = number

    def inc(self, amount: float = 1.0, /, **labels: object) -> None:
        """Add `amount`, which may be negative. A series starts at 0."""
        if (number := self._number(amount)) is None:
            return
        if cell := self._cell(labels):
            recorder.cells[cell] += number


class Histogram(_Metric):
    """Counts of values by bucket, and their sum, as of the lengths of sequences. Get one from `distobs.histogram`.

    Threads, labels and dropped updates are as for `Counter`.
    """

    kind = "histogram"

    def observe(self, value: float, /, **labels: object) -> None:
        """Count one value: a number, or a CPU tensor that holds one. NaN is dropped."""
        if (number := self._number(value)) is None:
            return
        if math.isnan(number):
            self._drop("NaN belongs in no bucket")
        elif cell := self._cell(labels):
            self._observe(cell, number)


Kind = TypeVar("Kind", bound=_Metric)


def declare(kind: type[Kind], name: str, description: str, buckets: Sequence[float] | None = None) -> Kind:
    """The metric of that name, created if it is new. Pickles name this function, so it keeps its path."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(("distobs_", "__")):
        raise ValueError(
            f"{name!r} cannot be a metric's name: use up to 128 letters, digits and underscores, "
            "with neither a digit nor distobs_ at the start"
        )
    name = name.removesuffix("_total") if kind is Counter else name
    bounds: tuple[float, ...] = ()
    if kind is Histogram:
        bounds = tuple(float(bound) for bound in buckets or STEP_BUCKETS if bound != math.inf)
        is_rising = all(map(math.isfinite, bounds)) and list(bounds) == sorted(set(bounds))
        if not is_rising or not 0 < len(bounds) <= MAX_BUCKETS:
            raise ValueError(f"the buckets of {name} must be 1 to {MAX_BUCKETS} finite numbers in rising order")
    with SeriesWriter._lock:
        if name not in _declared:
            for other in _declared:
                if any(name == other + suffix or other == name + suffix for suffix in _SUFFIXES):
                    raise ValueError(f"the series of {name} could be mistaken for those of {other}")
            _declared[name] = kind(name, str(description)[:500], bounds)
        metric = _declared[name]
    if not isinstance(metric, kind) or (buckets is not None and bounds != metric._buckets):
        raise ValueError(f"{name} is already a {metric.kind}" + (" with other buckets" if bounds else ""))
    return metric
