"""Renders metrics family by family, so that the aggregator can join nodes' pieces without parsing them."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from prometheus_client import exposition
from prometheus_client.core import Metric
from prometheus_client.openmetrics import exposition as openmetrics_exposition
from prometheus_client.samples import Exemplar, Sample
from prometheus_client.utils import floatToGoString

from distobs.model.catalogue import CATALOGUE, EXTRA
from distobs.model.spans import Span
from distobs.protocol.wire import Piece

CLASSIC = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8; escaping=underscores"
_END = b"# EOF\n"
_SUFFIXES = {"counter": ("_total",), "histogram": ("_bucket", "_count", "_sum"), "summary": ("_count", "_sum")}
_NO_HELP = "A metric of the training script."


class Exemplars:
    """The latest exported span in each bucket of a histogram of durations. Any thread may add one."""

    def __init__(self, buckets: Sequence[float]) -> None:
        self._buckets = buckets
        self.by_bucket: dict[int, Exemplar] = {}

    def add(self, span: Span) -> None:
        seconds = (span.end - span.start) / 1e9
        ids = {"trace_id": span.trace_id, "span_id": span.span_id}
        self.by_bucket[bisect_left(self._buckets, seconds)] = Exemplar(ids, seconds, span.end / 1e9)


class Samples:
    """The families of one scrape or export. One thread fills it and then renders it."""

    def __init__(self, run_id: str, with_extras: bool = True) -> None:
        self.with_extras = with_extras
        self._labels = {"run_id": run_id}
        self._families: dict[str, Metric] = {}
        self._names: set[str] = set()
        self._signed: set[str] = set()  # the histograms that have a negative bucket

    @property
    def families(self) -> list[Metric]:
        """As OpenMetrics and OTLP want them. Unlike the classic format, they forbid a sum that can fall."""
        return [_only_buckets(each) if name in self._signed else each for name, each in self._families.items()]

    def of(self, rank: int) -> Samples:
        """A view that adds to the same families under that rank's label."""
        view = copy.copy(self)
        view._labels = {**self._labels, "rank": str(rank)}
        return view

    def _family(self, name: str, kind: str, text: str) -> Metric | None:
        """None if the name, with any of its suffixes, already belongs to another kind of metric."""
        name = name.removesuffix("_total") if kind == "counter" else name
        if name not in self._families:
            exposed = {name + suffix for suffix in _SUFFIXES.get(kind, ())} | {name}
            if not self._names.isdisjoint(exposed):
                return None
            self._names |= exposed
            self._families[name] = Metric(name, text or _NO_HELP, kind)
        return self._families[name] if self._families[name].type == kind else None

    def add(self, name: str, value: float, /, **labels: str) -> None:
        metric = CATALOGUE[name]
        self.add_own(metric.name, metric.kind, metric.help, labels, (), [value])

    def add_histogram(
        self, name: str, counts: Sequence[float], total: float, exemplars: Exemplars | None = None, /, **labels: str
    ) -> None:
        metric = CATALOGUE[name]
        self.add_own(metric.name, metric.kind, metric.help, labels, metric.buckets, [*counts, total], exemplars)

    def add_own(
        self,
        name: str,
        kind: str,
        text: str,
        labels: dict[str, str],
        buckets: Sequence[float],
        values: Sequence[float],
        exemplars: Exemplars | None = None,
    ) -> None:
        """A histogram's values are the count of each bucket, that of +Inf, and the sum."""
        if name in EXTRA and not self.with_extras:
            return
        if (family := self._family(name, kind, text)) is None:
            return
        labels = self._labels | labels
        if kind != "histogram":
            sample = f"{family.name}_total" if kind == "counter" else family.name
            family.samples.append(Sample(sample, labels, float(values[0])))
            return
        counts = list(accumulate(values[: len(buckets) + 1]))
        for at, (bound, count) in enumerate(zip((*buckets, float("inf")), counts, strict=True)):
            exemplar = exemplars.by_bucket.get(at) if exemplars else None
            family.samples.append(
                Sample(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count, None, exemplar)
            )
        family.samples.append(Sample(f"{name}_count", labels, counts[-1]))
        family.samples.append(Sample(f"{name}_sum", labels, values[len(buckets) + 1]))
        if min(buckets) < 0:
            self._signed.add(name)

    def add_copied(self, name: str, kind: str, text: str, samples: Iterable[Sequence[Any]]) -> None:
        """A family from the script's own registry. A label that clashes with ours is renamed, as Prometheus would."""
        # The classic format splits these kinds into several families, which could not be joined.
        if kind == "gaugehistogram":
            return
        if kind == "info":
            name += "_info"
        family = self._family(name, "gauge" if kind in ("info", "stateset") else kind, text)
        if family is None:
            return
        for sample, labels, value in samples:
            own = {f"exported_{label}" if label in self._labels else label: text for label, text in labels.items()}
            family.samples.append(Sample(sample, self._labels | own, float(value)))

    def render(self, openmetrics: bool) -> list[Piece]:
        generate: Any = openmetrics_exposition.generate_latest if openmetrics else exposition.generate_latest
        pieces = []
        for family in self.families if openmetrics else self._families.values():
            text = generate(_OneFamily(family)).removesuffix(_END)
            header_end = text.index(b"\n", text.index(b"\n") + 1) + 1
            pieces.append(Piece(family.name, text[:header_end], text[header_end:]))
        return pieces


def _only_buckets(histogram: Metric) -> Metric:
    """Without the count too, which OpenMetrics allows only beside a sum."""
    stripped = copy.copy(histogram)
    stripped.samples = [sample for sample in histogram.samples if "le" in sample.labels]
    return stripped


class _OneFamily(NamedTuple):
    """All that prometheus_client's renderers need of a registry."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def join(pieces: Iterable[Piece], openmetrics: bool) -> bytes:
    return b"".join(arrange(pieces, openmetrics))


def arrange(pieces: Iterable[Piece], openmetrics: bool) -> list[bytes]:
    """The parts of one exposition, in order."""
    families: dict[str, list[bytes]] = {}
    for piece in pieces:
        parts = families.get(piece.name)
        if parts is None:
            parts = [piece.header]
            families[piece.name] = parts
        if piece.header == parts[0] or piece.header.split()[-1] == parts[0].split()[-1]:  # the same type
            parts.append(piece.samples)
    return [*chain.from_iterable(families.values()), _END if openmetrics else b""]


def wants_openmetrics(accept: str) -> bool:
    """Whether the supported entry of an Accept header with the highest weight is OpenMetrics.

    prometheus_client's `choose_encoder` ignores the weights.
    """
    best = 0.0
    choice = False
    for entry in accept.split(",")[:32]:
        kind, *parts = (part.strip().lower() for part in entry.split(";"))
        parameters = dict(part.partition("=")[::2] for part in parts)
        is_openmetrics = kind == "application/openmetrics-text" and parameters.get("version", "1.0.0") == "1.0.0"
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            continue
        if (is_openmetrics or kind in ("text/plain", "text/*", "*/*")) and weight > best:
            best = weight
            choice = is_openmetrics
    return choice
