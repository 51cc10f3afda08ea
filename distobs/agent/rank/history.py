"""A rank's recent operations and events, decoded from its ring."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator

from distobs.agent.rank import recorder_history
from distobs.agent.rank.file import RankFile, RawEvent
from distobs.agent.rank.rank import Rank
from distobs.model.snapshot import Call, Event, Group, Op, RankDetail, Splits
from distobs.protocol import layout, records, slots
from distobs.protocol.records import CallRecord, TensorRecord

RECENT_EVENTS = 200
RECENT_CREATIONS = 64
OLDEST_UNFINISHED = 32
_NUMBERS_PER_OP = 8


def detail(rank: Rank, most_ops: int) -> RankDetail:
    """The latest operations and events. Of older operations, those that the device may still be blocked in."""
    now = time.monotonic()
    file = rank.file
    calls = file.records(records.CALL)
    tensors = file.records(records.TENSOR)
    result = RankDetail()
    progress = rank.cells[layout.PROGRESS_AT]
    # What the device had done says nothing once the host has moved on.
    reached = rank.cells[layout.DEVICE_REACHED] if rank.cells[layout.DEVICE_CHECKED_AT] > progress else None
    counted = rank.recorded.counted
    result.incomplete = dict(counted.incomplete) if counted and counted.progress == progress else None
    # The host may have run further ahead than `most_ops`, and the operation that blocks is the oldest of those.
    unfinished = Counter(result.incomplete)  # by channel, those that the walk back has yet to pass
    older: deque[Op] = deque(maxlen=OLDEST_UNFINISHED)
    for event in file.events():
        if len(result.events) < RECENT_EVENTS:
            result.events.append(_event(event, file, calls, now))
        if event.kind != layout.OP_EVENT or event.ref not in calls:
            continue
        op = _op(event, tensors.get(event.tensor), reached, now)
        if len(result.ops) < most_ops:
            result.ops.append(op)
        else:
            older.append(op)
        if op.on_device:
            unfinished[calls[event.ref]["channel"]] -= 1
        has_enough = older and len(result.events) >= RECENT_EVENTS
        if has_enough and op.reached is not False and all(count <= 0 for count in unfinished.values()):
            break
    if any(op.on_device for op in older):
        result.ops += older
    result.ops.reverse()
    result.events.reverse()
    result.calls = {number: _call(rank, calls[number]) for number in {op.call for op in result.ops}}
    for group in list(file.records(records.GROUP).values())[-RECENT_CREATIONS:]:
        result.creations[group["name"]] = Group(group["members"], group["label"], frames=rank.frames(group["frames"]))
    result.splits = list(_splits(file, most_ops))
    result.failure = rank.error(file.slot(slots.FAILURE))
    recorder_history.complete_detail(rank, result, most_ops, OLDEST_UNFINISHED)
    return result


def _splits(file: RankFile, most_ops: int) -> Iterator[Splits]:
    """The latest of each channel, with about as many numbers as that many operations have."""
    for ring in file.records(records.SPLITS).values():
        count = ring["members"]
        width = 2 * count + 1
        whole = []
        for start in range(
            ring["cell"], min(ring["cell"] + ring["entries"] * width, layout.CELL_COUNT - width + 1), width
        ):
            entry = list(file.cells[start : start + width])
            if entry[0] > 0 and entry[0] == file.cells[start] and all(0 <= value < 1 << 53 for value in entry):
                whole.append([int(value) for value in entry])
        for seq, *sizes in sorted(whole)[-max(2, _NUMBERS_PER_OP * most_ops // width) :]:
            yield Splits(ring["channel"], seq, sizes[:count], sizes[count:])


def _op(event: RawEvent, tensor: TensorRecord | None, reached: float | None, now: float) -> Op:
    on_device = bool(event.flags & layout.ON_DEVICE)
    return Op(
        call=event.ref,
        seq=event.seq,
        step=event.step,
        batch=event.batch,
        elements=int(event.value),
        dtype=tensor["dtype"] if tensor else "",
        shape=str(tensor["shape"]) if tensor and tensor["shape"] is not None else "",
        epochs=event.flags >> layout.EPOCH_SHIFT,
        background=bool(event.flags & layout.BACKGROUND),
        on_device=on_device,
        reached=event.number <= reached if on_device and reached is not None else None,
        age=round(now - event.time, 4),
    )


def _call(rank: Rank, raw: CallRecord) -> Call:
    frames = rank.frames(raw["frames"])
    handling = rank.error(raw.get("handling"))
    return Call(
        raw["op"], raw["channel"], raw["peer"], frames, raw["via"], raw["api"], handling, raw.get("reduction", "")
    )


def _event(event: RawEvent, file: RankFile, calls: dict[int, CallRecord], now: float) -> Event:
    name = ""
    seconds = event.value
    if event.kind == layout.OP_EVENT:
        name = calls[event.ref]["op"] if event.ref in calls else ""
        seconds = 0.0
    elif event.kind == layout.PHASE_EVENT:
        name = layout.PHASES[event.ref]
    elif event.kind == layout.GC_EVENT:
        name = f"generation {event.ref}"
    elif event.kind in (layout.SPAN_EVENT, layout.SPAN_BEGIN_EVENT):
        span = file.records(records.SPAN).get(event.ref)
        name = span["name"] if span else ""
    return Event(round(now - event.time, 6), layout.EVENT_KINDS[event.kind], name, round(seconds, 6), event.step)
