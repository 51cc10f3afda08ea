"""A rank's recent operations and events, decoded from its ring."""

from __future__ import annotations

import json
import re
import time
from collections import Counter, deque
from typing import Any

from distobs.agent.rank.file import RankFile, RawEvent
from distobs.agent.rank.rank import Rank
from distobs.model.ranks import from_runs
from distobs.model.snapshot import Call, Event, Group, Op, RankDetail
from distobs.protocol import layout

RECENT_EVENTS = 200
RECENT_CREATIONS = 64
OLDEST_UNFINISHED = 32
_PEER_TO_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


def most_ops(world_size: int) -> int:
    """Per rank, so that the whole job's history stays of a size that the rules get through quickly."""
    return max(32, min(4096, 32768 // max(1, world_size)))


def detail(rank: Rank, most_ops: int) -> RankDetail:
    now, file, result = time.monotonic(), rank.file, RankDetail()
    calls, tensors = file.records("call"), file.records("tensor")
    progress = rank.cells[layout.PROGRESS_AT]
    # What the device had done says nothing once the host has moved on.
    reached = rank.cells[layout.DEVICE_REACHED] if rank.cells[layout.DEVICE_CHECKED_AT] > progress else None
    if rank.incomplete and rank.incomplete[0] == progress:
        result.incomplete = dict(rank.incomplete[1])
    # The host may have run further ahead than `most_ops`, and the operation that blocks is the oldest of those.
    unfinished, older = Counter(result.incomplete), deque[Op](maxlen=OLDEST_UNFINISHED)
    for event in file.events():
        if len(result.events) < RECENT_EVENTS:
            result.events.append(_event(event, file, calls, now))
        if event.kind != layout.OP_EVENT or event.ref not in calls:
            continue
        op = _op(event, tensors.get(event.tensor), reached, now)
        (result.ops if len(result.ops) < most_ops else older).append(op)
        channel = calls[event.ref]["channel"]
        if op.on_device:
            unfinished[channel] -= 1
        elif result.incomplete and unfinished[channel] > 0:
            result.incomplete[channel] += 1  # in a group with two back ends, gloo's operations take numbers too
        if older and op.reached is not False and len(result.events) >= RECENT_EVENTS and not +unfinished:
            break
    result.ops += older if any(op.on_device for op in older) else ()
    result.ops.reverse()
    result.events.reverse()
    result.calls = {number: _call(rank, calls[number]) for number in {op.call for op in result.ops}}
    for group in list(file.records("group").values())[-RECENT_CREATIONS:]:
        members = [tuple(run) for run in group["members"]]
        result.creations[group["name"]] = Group(members, group["label"], frames=rank.frames(group["frames"]))
    result.failure = rank.error(file.slot("failure"))
    return result


def _op(event: RawEvent, tensor: dict[str, Any] | None, reached: float | None, now: float) -> Op:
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


def _call(rank: Rank, raw: dict[str, Any]) -> Call:
    frames, handling = rank.frames(raw["frames"]), rank.error(raw.get("handling"))
    return Call(raw["op"], raw["channel"], raw["peer"], frames, raw["via"], raw["api"], handling)


def _event(event: RawEvent, file: RankFile, calls: dict[int, Any], now: float) -> Event:
    name, seconds = "", event.value
    if event.kind == layout.OP_EVENT:
        name, seconds = calls.get(event.ref, {}).get("op", ""), 0.0
    elif event.kind == layout.PHASE_EVENT:
        name = layout.PHASES[event.ref]
    elif event.kind == layout.GC_EVENT:
        name = f"generation {event.ref}"
    elif event.kind in (layout.SPAN_EVENT, layout.SPAN_BEGIN_EVENT):
        name = file.records("span").get(event.ref, {}).get("name", "")
    return Event(round(now - event.time, 6), layout.EVENT_KINDS[event.kind], name, round(seconds, 6), event.step)


async def refresh_incomplete(rank: Rank, timeout: float) -> None:
    """Ask NCCL's flight recorder what has been issued but has not completed."""
    if rank.gone or "nccl" not in rank.identity.get("setup", {}):
        return
    if rank.identity.get("capturing"):  # the dump queries events, which would invalidate the graph's capture
        return
    progress = rank.cells[layout.PROGRESS_AT]
    answer = await rank.call("dump_nccl_trace_json", "", timeout)
    if not answer.reason:
        groups = {group["name"]: from_runs(group["members"]) for group in rank.file.records("group").values()}
        rank.incomplete = (progress, count_incomplete(json.loads(answer.body).get("entries", []), groups))


def count_incomplete(entries: list[dict[str, Any]], groups: dict[str, list[int]]) -> dict[str, int]:
    """Flight-recorder entries that have not completed, by our channels. Each recorded group has a count, if only 0."""
    # The recorder knows a group by its bare name; ours is that of its latest generation.
    keys = {key.partition("#")[0]: key for key in groups}

    def batch(entry: dict[str, Any]) -> tuple[int, int, int]:
        return entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]

    # The members of a coalesced batch stay `scheduled` for good. Only its closing entry completes.
    closings = {batch(entry): entry for entry in entries if entry["profiling_name"].endswith(":coalesced")}
    counts: dict[str, int] = {}
    for entry in entries:
        if (key := keys.get(entry["process_group"][0])) is None:
            continue
        counts.setdefault(key, 0)
        channel, name = key, entry["profiling_name"]
        # An uneven all_gather or reduce_scatter is one operation: `_oop` parts, and a closing entry of its own name.
        if name.endswith((":coalesced", "_oop")):
            continue
        if pair := _PEER_TO_PEER.search(name):
            if int(pair[2]) >= len(groups[key]):
                continue
            channel = f"{key} {pair[1]} {groups[key][int(pair[2])]} 0"
        # A channel runs in order. What lies before a completed entry is over, or was captured in a graph.
        closing = closings.get(batch(entry), entry)
        is_over = closing.get("state") == "completed" or closing.get("retired")
        counts[channel] = 0 if is_over else counts.get(channel, 0) + 1
    return counts
