"""The phase and the wait that a rank is still in. The ring has an event for each only once it has ended."""

from __future__ import annotations

import math

from distobs.agent.rank.file import RawEvent
from distobs.agent.rank.rank import Rank
from distobs.protocol import layout, records


def open_events(rank: Rank, events: list[RawEvent], is_waiting: bool) -> list[RawEvent]:
    """`events` are those of the step in progress, oldest first."""
    cells = rank.cells
    phase = int(cells[layout.PHASE])
    # All time since the first phase has been given to some phase, but for the one that still lasts.
    seconds = cells[layout.PHASE_SECONDS : layout.PHASE_SECONDS + len(layout.PHASES)]
    since = cells[layout.FIRST_PHASE_AT] + sum(seconds) if cells[layout.FIRST_PHASE_AT] else cells[layout.PROGRESS_AT]
    call = int(cells[layout.WAIT_CALL])
    seq = int(cells[layout.WAIT_SEQ])
    if phase == layout.WAIT:
        return [_lasting(phase, since, call, seq)]
    found = [] if phase == layout.OTHER else [_lasting(phase, since)]
    if call:  # a wait that is no phase, as on one of autograd's threads
        return [*found, _lasting(layout.WAIT, cells[layout.PROGRESS_AT], call, seq)]
    awaited = _on_device(rank) if is_waiting else None
    if awaited is None and phase == layout.BACKWARD:
        awaited = _last_bucket(rank, [event for event in events if event.time >= since], is_waiting)
    return [*found, _lasting(layout.WAIT, awaited.time, awaited.ref, awaited.seq)] if awaited else found


def _lasting(phase: int, since: float, call: int = 0, seq: int = 0) -> RawEvent:
    return RawEvent(since, math.inf, layout.PHASE_EVENT, phase, call, 0, 0, 0, seq, 0)


def _on_device(rank: Rank) -> RawEvent | None:
    """The last operation that a busy GPU has got to. Its host has run ahead, and blocks at some later line."""
    cells = rank.cells
    device = rank.device
    if device is None or not device.busy or cells[layout.DEVICE_CHECKED_AT] <= cells[layout.PROGRESS_AT]:
        return None
    issued = (event for event in rank.file.events() if event.kind == layout.OP_EVENT and event.flags & layout.ON_DEVICE)
    return next((event for event in issued if event.number <= cells[layout.DEVICE_REACHED]), None)


def _last_bucket(rank: Rank, events: list[RawEvent], is_waiting: bool) -> RawEvent | None:
    """DDP waits in C++, unseen, from its last bucket on. Before that one, the rank may be stuck in its own work."""
    calls = rank.file.records(records.CALL)

    def is_bucket(event: RawEvent) -> bool:
        call = calls.get(event.ref) if event.kind == layout.OP_EVENT else None
        return call is not None and call["via"] == "DDP" and call["op"] != "broadcast"

    latest = next(filter(is_bucket, reversed(events)), None)
    if latest is None or is_waiting:
        return latest
    # The elements that this pass has issued, and those of the one before. Buckets are rebuilt, but their sum stays.
    passes = [0.0]
    for event in rank.file.events():
        if event.kind == layout.PHASE_EVENT and event.ref == layout.WAIT and not event.tensor:
            if len(passes) == 2:
                break
            passes.append(0.0)
        elif is_bucket(event):
            passes[-1] += event.value
    return latest if len(passes) == 2 and 0 < passes[1] <= passes[0] else None
