"""The samples of a scrape as OTLP's data points, named so that the standard mapping gives the same names back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distobs.export.prometheus import Samples
from distobs.model.catalogue import PREFIX

_UNITS = {"_seconds": "s", "_bytes": "By"}


@dataclass
class DataPoint:
    name: str
    unit: str
    help: str
    kind: str  # counter, gauge or histogram
    labels: dict[str, str]
    start: int
    time: int
    value: float | None = None  # a histogram's sum
    bounds: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    exemplars: list[Any] = field(default_factory=list)  # prometheus_client's
    has_ended: bool = False  # it has no value, and tells the store that the series is over


class OtlpName(NamedTuple):
    name: str
    unit: str


def otlp_name(family: str) -> OtlpName:
    """The script's own names stay as they are, and have no unit."""
    if not family.startswith(PREFIX):
        return OtlpName(family, "")
    suffix = next((suffix for suffix in _UNITS if family.endswith(suffix)), "")
    return OtlpName("distobs." + family.removeprefix(PREFIX).removesuffix(suffix), _UNITS.get(suffix, ""))


def points(samples: Samples, start: int, now: int, common: Mapping[str, str]) -> Iterator[DataPoint]:
    """Each has the `common` labels, unless it has its own of that name."""
    for family in samples.families:
        name, unit = otlp_name(family.name)
        histograms: dict[object, DataPoint] = {}
        for sample in family.samples:
            labels = {**common, **sample.labels}
            part = sample.name.removeprefix(family.name)
            if family.type != "histogram":
                kind = "counter" if family.type == "counter" else "gauge"
                own_name = name + part.removesuffix("_total")  # a summary is several gauges
                yield DataPoint(own_name, unit, family.documentation, kind, labels, start, now, sample.value)
                continue
            bound = labels.pop("le", None)
            empty = DataPoint(name, unit, family.documentation, "histogram", labels, start, now)
            point = histograms.setdefault(tuple(labels.items()), empty)
            if part == "_sum":
                point.value = sample.value
            elif bound is not None:
                point.counts.append(int(sample.value) - sum(point.counts))
                if bound != "+Inf":
                    point.bounds.append(float(bound))
                if sample.exemplar:
                    point.exemplars.append(sample.exemplar)
        yield from histograms.values()


def ended(earlier: Iterable[DataPoint], current: Iterable[DataPoint], now: int) -> list[DataPoint]:
    """A last point for each gauge that has gone, such as a finding. Prometheus would else show it for five minutes."""
    standing = {(point.name, *point.labels.items()) for point in current}
    gone = (point for point in earlier if (point.name, *point.labels.items()) not in standing)
    return [replace(point, time=now, value=None, has_ended=True) for point in gone]
