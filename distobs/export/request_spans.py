"""Traces of what distobs itself does: a debug request or a periodic dump, down to the nodes and ranks asked."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from distobs.export.otlp import exporter
from distobs.export.outbox import Receipt
from distobs.model.spans import Attributes, Kind, Span, parse_traceparent, random_id

MAX_TRACES_PER_SECOND = 20


@dataclass
class _Trace:
    """What this process adds to one trace. It is sent in one piece."""

    spans: list[Span] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    sent: bool = False  # work that the request started may go on

    def accepted(self) -> None:
        for receipt in self.receipts:
            receipt()


class _OpenSpan(NamedTuple):
    trace: _Trace
    span: Span


_current: ContextVar[_OpenSpan | None] = ContextVar("span", default=None)
_begun: deque[float] = deque([0.0], maxlen=MAX_TRACES_PER_SECOND)


def _open() -> _OpenSpan | None:
    current = _current.get()
    return None if current is None or current.trace.sent else current


@contextlib.contextmanager
def _inside(trace: _Trace | None, span: Span) -> Iterator[Span]:
    token = _current.set(_OpenSpan(trace, span) if trace else None)
    try:
        yield span
    except BaseException as error:
        span.error = span.error or type(error).__name__
        raise
    finally:
        _current.reset(token)
        span.end = time.time_ns()
        if trace:
            trace.spans.append(span)


@contextlib.contextmanager
def root(name: str, resource: Attributes, header: str | None = None, kind: Kind = "internal") -> Iterator[Span]:
    """The outermost span of this process. Without a caller's `traceparent`, it is kept only if nodes were asked."""
    trace_id, parent, sampled = parse_traceparent(header) or (random_id(16), "", True)
    settings = exporter.settings
    sampled = sampled if parent and settings.follows_parent else settings.samples(trace_id)
    within_rate = len(_begun) < MAX_TRACES_PER_SECOND or time.monotonic() - _begun[0] >= 1
    trace = _Trace() if sampled and within_rate and exporter.sends("traces") else None
    try:
        with _inside(trace, Span(name, trace_id, random_id(8), parent, time.time_ns(), 0, {}, kind=kind)) as span:
            yield span
    finally:
        if trace:
            trace.sent = True
        if trace and (parent or len(trace.spans) > 1):
            _begun.append(time.monotonic())
            exporter.spans(resource, trace.spans[::-1], trace.accepted)


@contextlib.contextmanager
def resumed(header: str, resource: Attributes) -> Iterator[None]:
    """Puts spans under one of another process, which has already decided to keep the trace."""
    parent = parse_traceparent(header)
    trace = _Trace()
    token = _current.set(_OpenSpan(trace, Span("", parent.trace_id, parent.span_id, "", 0, 0)) if parent else None)
    try:
        yield
    finally:
        _current.reset(token)
        exporter.spans(resource, trace.spans)


def child(name: str, attributes: Attributes, kind: Kind = "internal") -> contextlib.AbstractContextManager[Span]:
    """A span under the current one. Outside a trace, it is one that nobody reads."""
    current = _open()
    if current is None:
        return contextlib.nullcontext(Span(name, "", "", "", 0, 0, attributes))
    trace, parent = current
    span = Span(name, parent.trace_id, random_id(8), parent.span_id, time.time_ns(), 0, attributes, kind=kind)
    return _inside(trace, span)


def leave_trace() -> None:
    """Stops tracing for the rest of the calling task."""
    _current.set(None)


def on_export(receipt: Receipt) -> None:
    """Has `receipt` called, on another thread, if the collector accepts the current trace."""
    if current := _open():
        current.trace.receipts.append(receipt)


def traceparent() -> str:
    current = _open()
    return f"00-{current.span.trace_id}-{current.span.span_id}-01" if current else ""
