"""Turns one step's events into named intervals of time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from distobs.agent.rank.file import RankFile, RawEvent
from distobs.model.frames.origin import USER, origin
from distobs.model.spans import Attributes
from distobs.protocol import layout, records

# One phase ends at the very reading of the clock at which the next begins. Any code between them takes longer.
_TOUCHING_SECONDS = 2e-7


@dataclass(slots=True)
class StepInterval:
    name: str
    start: float
    end: float  # infinite while it lasts
    attributes: Attributes = field(default_factory=dict)
    thread: int = 0
    holds_others: bool = True
    error: str | None = None


def intervals(file: RankFile, events: list[RawEvent]) -> list[StepInterval]:
    """`events` are oldest first."""
    phases = [event for event in events if event.kind == layout.PHASE_EVENT]
    pauses = [
        StepInterval("gc", each.time, each.time + each.value, {"distobs.gc.generation": each.ref}, holds_others=False)
        for each in events
        if each.kind == layout.GC_EVENT
    ]
    return [*_named(file, events), *_phases(phases), *_operations(file, events, phases), *pauses]


def _phases(pieces: list[RawEvent]) -> list[StepInterval]:
    """The ring has a piece for each time that a phase was interrupted, as forward is by a wait. Join them again."""
    whole: list[StepInterval] = []
    nested: list[StepInterval] = []
    for piece in pieces:
        name = layout.PHASES[piece.ref]
        if nested and abs(piece.time - nested[0].end) > _TOUCHING_SECONDS:
            nested = []
        names = [each.name for each in nested]
        if name in names:
            del nested[names.index(name) + 1 :]
        elif piece.ref != layout.WAIT:
            nested.append(StepInterval(name, piece.time, 0.0))
            whole.append(nested[-1])
        for each in nested:
            each.end = piece.time + piece.value
    return whole


def _operations(file: RankFile, events: list[RawEvent], phases: list[RawEvent]) -> list[StepInterval]:
    """An operation lasts from its issue to the end of the wait for it. Where no wait was seen, it has no length."""
    calls = file.records(records.CALL)
    tensors = file.records(records.TENSOR)
    groups = {group["name"]: group["label"] for group in file.records(records.GROUP).values()}
    channels = {channel["name"]: channel["group"] for channel in file.records(records.CHANNEL).values()}

    def describe(call: records.CallRecord, start: float, seq: int) -> StepInterval:
        group = channels.get(call["channel"], call["channel"])
        attributes: Attributes = {"distobs.op": call["op"], "distobs.group": group, "distobs.seq": seq}
        optional = {"distobs.group.label": groups.get(group), "distobs.peer": call["peer"], "distobs.via": call["via"]}
        attributes |= {name: value for name, value in optional.items() if value not in (None, "", "undefined")}
        if frame := next((frame for frame in call["frames"] if origin(frame[0]) == USER), None):
            attributes |= zip(("code.file.path", "code.line.number", "code.function.name"), frame, strict=True)
        return StepInterval(call["op"], start, start, attributes, holds_others=False)

    by_call: dict[tuple[int, int], StepInterval] = {}
    for event in events:
        if event.kind == layout.OP_EVENT and event.ref in calls:
            operation = describe(calls[event.ref], event.time, event.seq)
            operation.thread = -1 if event.flags & layout.BACKGROUND else 0
            if tensor := tensors.get(event.tensor):
                operation.attributes["distobs.dtype"] = tensor["dtype"]
                if "bytes" in tensor:
                    operation.attributes["distobs.bytes"] = tensor["bytes"]
            by_call[event.ref, event.seq] = operation
    by_time = {operation.start: operation for operation in by_call.values()}
    unmatched = []
    for wait in (piece for piece in phases if piece.ref == layout.WAIT):
        # DDP's wait names no call, but begins with its last bucket.
        awaited = by_call.get((wait.tensor, wait.seq)) or by_time.get(wait.time)
        if awaited is None:
            known = calls.get(wait.tensor)  # issued in an earlier step
            awaited = describe(known, wait.time, wait.seq) if known else StepInterval("wait", wait.time, 0.0)
            awaited.holds_others = False
            unmatched.append(awaited)
        awaited.end = wait.time + wait.value
        if math.isfinite(wait.value):
            awaited.attributes["distobs.wait.seconds"] = wait.value
    return [*by_call.values(), *unmatched]


def _named(file: RankFile, events: list[RawEvent]) -> list[StepInterval]:
    described = file.records(records.SPAN)
    ended = {event.seq for event in events if event.kind == layout.SPAN_EVENT}
    found = []
    for event in events:
        lasts = event.kind == layout.SPAN_BEGIN_EVENT and event.number not in ended
        record = described.get(event.ref)
        if record and (lasts or event.kind == layout.SPAN_EVENT):
            end = math.inf if lasts else event.time + event.value
            error = "it raised" if event.batch else None
            attributes = dict(record.get("attributes", ()))
            found.append(StepInterval(record["name"], event.time, end, attributes, event.tensor, error=error))
    return found
