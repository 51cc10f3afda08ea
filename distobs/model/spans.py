"""Spans as plain data, and the ids that every process derives alike."""

from __future__ import annotations

import os
import re
import time
from hashlib import blake2b
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from distobs.model.findings import Place

Attributes = dict[str, str | int | float | bool]
Kind = Literal["internal", "server", "client"]
MAX_TRACE_RANKS = 64
MAX_ERROR = 500  # characters of a span's status
SLOWEST_STEPS = 10  # that a job lists
CULPRIT = "culprit"  # like the next, a value of `distobs.role`
WAITING = "waiting"
_Seconds = Annotated[float, Meta(ge=1e-9, le=1e10)]
_Count = Annotated[int, Meta(ge=0, le=1 << 32)]
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Span(Struct, array_like=True):
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int  # nanoseconds since the epoch
    end: int
    attributes: Attributes = {}
    error: str | None = None
    kind: Kind = "internal"


class RankSpans(Struct, omit_defaults=True):
    """Some steps of one rank. Each step's own span comes before those under it."""

    rank: int
    resource: Attributes
    steps: dict[int, list[Span]]
    size: int = 0  # of its largest step as OTLP, in bytes; 0 from an agent that does not say


class SlowStep(Struct, frozen=True, array_like=True):
    step: _Count
    seconds: _Seconds
    typical_seconds: _Seconds  # at that time
    typical_step: _Count  # the one that is kept beside it; 0 if none came before it
    rank: _Count  # on which it took that long
    mode: str  # by which the steps were counted


class StepBlame(Struct, frozen=True):
    """What one finding says of the ranks in a trace."""

    kind: str
    first_step: int  # that it is about; 0 if it names none
    stops: bool  # the steps in progress do not end
    culprits: list[int]
    waiting: list[int]
    where: list[Place]

    def covers(self, step: int, ended: bool) -> bool:
        return 0 < self.first_step <= step or (self.stops and not ended)

    def role(self, rank: int) -> str:
        if rank in self.culprits:
            return CULPRIT
        return WAITING if rank in self.waiting else ""


class StepIds(Struct, frozen=True):
    """Names steps' traces. Counting starts again when a better definition of a step turns up, hence the mode."""

    run_id: str
    attempt_key: int
    mode: str

    def trace(self, step: int) -> str:
        return _digest(f"{self.run_id}\0{self.attempt_key}\0{self.mode}\0{step}", 16)

    def root(self, step: int) -> str:
        return span_id(self.trace(step), "root")

    def title(self, step: int) -> str:
        """The id of the span around the root, whose name a list of traces shows."""
        return span_id(self.trace(step), "title")


def has_ended(spans: list[Span]) -> bool:
    """Whether the step has ended that these spans, with its own first, are of."""
    return "distobs.ended" not in spans[0].attributes


def spans_left_out(top: Span) -> int:
    count = top.attributes.get("distobs.spans.left_out")
    return count if isinstance(count, int) and count > 0 else 0


def attempt_key(origin: str, attempt: int) -> int:
    """A run's id and an attempt's number may come again: in another namespace, or after an uncounted restart."""
    return int(_digest(f"{origin}\0{attempt}", 6), 16)


def span_id(parent: str, name: object) -> str:
    return _digest(f"{parent}\0{name}", 8)


def _digest(text: str, size: int) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def random_id(size: int) -> str:
    return os.urandom(size).hex()


class TraceParent(NamedTuple):
    trace_id: str
    span_id: str
    sampled: bool


def parse_traceparent(header: str | None) -> TraceParent | None:
    """None if the header is not valid."""
    match = _TRACEPARENT.fullmatch((header or "").strip())
    if match is None or (match[1] == "00" and match[5]):
        return None
    return TraceParent(match[2], match[3], bool(int(match[4], 16) & 1))


def epoch_offset() -> int:
    """What turns this node's monotonic nanoseconds into those since the epoch."""
    return time.time_ns() - time.monotonic_ns()


def resource(run_id: str, instance: str, **attributes: str | int) -> Attributes:
    named = {name.replace("_", "."): value for name, value in attributes.items()}
    return {"service.instance.id": f"{run_id}/{instance}", "distobs.run.id": run_id, **named}
