"""Spans as files: OTLP's JSON, and the Chrome trace format that Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distobs import __version__
from distobs.model.spans import CULPRIT, WAITING, Attributes, RankSpans, Span

_KINDS = {"internal": 1, "server": 2, "client": 3}
_STATUS_ERROR = 2


class LanePlace(NamedTuple):
    lane: int
    depth: int


def _value(value: object) -> dict[str, object]:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue": value} if isinstance(value, float) else {"stringValue": value}


def _pairs(attributes: Attributes) -> list[dict[str, object]]:
    return [{"key": name, "value": _value(value)} for name, value in attributes.items()]


def _otlp_span(span: Span) -> dict[str, object]:
    return {
        "traceId": span.trace_id,
        "spanId": span.span_id,
        "parentSpanId": span.parent_id,
        "name": span.name,
        "kind": _KINDS[span.kind],
        "startTimeUnixNano": str(span.start),
        "endTimeUnixNano": str(span.end),
        "attributes": _pairs(span.attributes),
        "status": {"code": _STATUS_ERROR, "message": span.error} if span.error else {},
    }


def otlp_json(service: str, groups: Iterable[tuple[Attributes, Sequence[Span]]]) -> dict[str, object]:
    scope = {"name": "distobs", "version": __version__}
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": _pairs({"service.name": service, **resource})},
                "scopeSpans": [{"scope": scope, "spans": list(map(_otlp_span, spans))}],
            }
            for resource, spans in groups
            if spans
        ]
    }


def lanes(spans: Sequence[Span]) -> list[LanePlace]:
    """The lane and the depth of each of a rank's spans, which are in the order of their starts.

    Within a lane spans nest. One that only overlaps another, as an asynchronous collective does, takes the next.
    """
    ends: list[list[int]] = []
    places = []
    for span in spans:
        for stack in ends:
            while stack and stack[-1] <= span.start and stack[-1] < span.end:
                stack.pop()
        lane = next((at for at, stack in enumerate(ends) if not stack or stack[-1] >= span.end), len(ends))
        if lane == len(ends):
            ends.append([])
        places.append(LanePlace(lane, len(ends[lane])))
        ends[lane].append(span.end)
    return places


def perfetto(ranks: Sequence[RankSpans]) -> dict[str, object]:
    """The Chrome trace. Times count from the first span, as a Unix time leaves a double no digits for nanoseconds."""
    first = min((spans[0].start for rank in ranks for spans in rank.steps.values()), default=0)
    events: list[dict[str, object]] = []
    for rank in ranks:
        events += _rank_events(rank, first)
    return {"displayTimeUnit": "ms", "otherData": {"start_unix_nano": str(first)}, "traceEvents": events}


def _rank_events(rank: RankSpans, first: int) -> list[dict[str, object]]:
    pid = rank.rank + 1
    roles = {str(spans[0].attributes.get("distobs.role")) for spans in rank.steps.values()}
    role = next((f" ({role})" for role in (CULPRIT, WAITING) if role in roles), "")
    # Perfetto writes the pid after the name, where it would read as a part of the host's.
    name = f"rank {rank.rank}{role} on {rank.resource.get('host.name')}, track"
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}},
        {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": rank.rank}},
    ]
    threads: set[int] = set()
    for step, spans in rank.steps.items():
        for span, (lane, _) in zip(spans, lanes(spans), strict=True):
            threads.add(lane + 1)
            events.append(
                {
                    "ph": "X",
                    "name": f"step {step}" if span is spans[0] else span.name,
                    "ts": (span.start - first) / 1000,
                    "dur": (span.end - span.start) / 1000,
                    "pid": pid,
                    "tid": lane + 1,
                    "args": {**span.attributes, "error": span.error} if span.error else span.attributes,
                }
            )
    return events + [
        {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": "lane"}} for tid in sorted(threads)
    ]
