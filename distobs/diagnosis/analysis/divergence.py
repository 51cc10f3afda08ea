"""Finds the first operation on which the ranks of a group disagree, and which of them are the odd ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.alignment import Shift, find_shift, guard_of
from distobs.diagnosis.analysis.view import Issued, Stream, View, is_habit, sides
from distobs.diagnosis.analysis.wait_graph import LEAST_WAIT_SECONDS, WaitGraph

# Without a hang, a shift must have lasted this many steps to count.
SILENT_STEPS = 3
_RECENT_RECEIVES = 16


@dataclass
class Divergence:
    ops: dict[int, Issued]  # each rank's operation at that point
    odd: Issued
    typical: Issued
    culprits: list[int]
    shift: Shift | None = None
    proven: bool = True
    hangs: bool = True
    outlived: bool = False  # the ranks have gone on for several steps since


def _contract(issued: Issued) -> Hashable:
    """What the ranks must agree on for the operation to be right."""
    return issued.call.op, issued.call.peer, issued.op.elements, issued.op.dtype


def _groups(view: View) -> Iterator[tuple[str, dict[int, Stream]]]:
    """Each group's comparable streams of collectives."""
    members: dict[tuple[str, Hashable, int], list[int]] = {}
    for rank in filter(view.sees, view.snapshot.details):
        state = view.ranks[rank]
        for name, channel in state.channels.items():
            if channel.kind == "collective" and (group := state.groups.get(channel.group)) and group.members:
                members.setdefault((name, tuple(group.members), group.prior), []).append(rank)
    for (name, *_), ranks in members.items():
        if len(ranks) > 1:
            yield name, {rank: _before_trouble(view, rank, view.stream(rank, name)) for rank in ranks}


def _before_trouble(view: View, rank: int, stream: Stream) -> Stream:
    """What a rank issues while it handles a peer's death or a Ctrl-C is an effect, and says nothing."""
    kept = {}
    for seq, issued in stream.items():
        if endings.from_peer(issued.call.handling) or endings.interrupted(issued.call.handling):
            break
        if seq <= view.count(rank, issued.call.channel):
            kept[seq] = issued
    return kept


def first_divergence(view: View, graph: WaitGraph) -> Divergence | None:
    return next(iter(divergences(view, graph)), None)


def divergences(view: View, graph: WaitGraph) -> list[Divergence]:
    """The proven ones first, and of those the one in the earliest step."""
    found = []
    for name, streams in _groups(view):
        if divergence := _conflict(view, graph, name, streams) or _shifted(view, graph, streams):
            found.append(divergence)
    found += _pair_conflicts(view, graph)
    return sorted(found, key=lambda each: (not each.proven, each.odd.op.step, -each.odd.op.age))


def _conflict(view: View, graph: WaitGraph, name: str, streams: dict[int, Stream]) -> Divergence | None:
    for seq in sorted(set().union(*streams.values())):
        ops = {rank: stream[seq] for rank, stream in streams.items() if seq in stream}
        parts = sides(ops, lambda rank: _contract(ops[rank]))  # noqa: B023
        if len(parts) == 1:
            continue
        # Ranks that are still on their way may change which side is the larger.
        coming = [state for rank in streams if (state := view.ranks[rank]).alive and view.count(rank, name) < seq]
        undecided = len(parts[0]) - len(parts[1]) <= len(coming)
        if undecided and coming and max(issued.op.age for issued in ops.values()) < 2 * LEAST_WAIT_SECONDS:
            return None
        shift = find_shift(streams[parts[1][0]], streams[parts[0][0]], until=seq)
        divergence = _take_sides(ops, parts, streams, shift)
        if shift:
            divergence.ops = {rank: stream[shift.seq] for rank, stream in streams.items() if shift.seq in stream}
        divergence.hangs = not all(view.ranks[rank].alive and view.count(rank, name) > seq + 1 for rank in ops)
        divergence.outlived = all(_is_long_past(view, graph, issued) for issued in ops.values())
        return divergence
    return None


def _is_long_past(view: View, graph: WaitGraph, issued: Issued) -> bool:
    """A host's steps do not show that, since it may run ahead of its device."""
    unfinished_since = min((each.op.step for each in graph.front(issued.rank)), default=view.ranks[issued.rank].steps)
    return unfinished_since >= issued.op.step + SILENT_STEPS


def _shifted(view: View, graph: WaitGraph, streams: dict[int, Stream]) -> Divergence | None:
    """Operations that fit each other by chance. The hang comes later, or never."""
    if any(issued.call.via == "join" for stream in streams.values() for issued in stream.values()):
        return None
    newest = min((max(stream) for stream in streams.values() if stream), default=0)
    oldest = max((min(stream) for stream in streams.values() if stream), default=0)
    # Ranks with the same record need only one comparison between them.
    alike = sides(
        streams,
        lambda rank: tuple((op.site, op.position) for seq, op in streams[rank].items() if oldest <= seq <= newest),
    )
    for others in alike[1:9]:
        if not (shift := find_shift(streams[others[0]], streams[alike[0][0]])):
            continue
        ops = {rank: stream[shift.seq] for rank, stream in streams.items() if shift.seq in stream}
        short = others[0] if shift.surplus.rank != others[0] else alike[0][0]
        wait = graph.waits.get(shift.surplus.rank)
        hangs = wait is not None and short in wait.blockers and wait.issued.call.channel == shift.surplus.call.channel
        # An evaluator's steps are forward passes, and match a trainer's only by chance.
        count_alike = view.ranks[short].step_mode == view.ranks[shift.surplus.rank].step_mode
        lasting = count_alike and shift.steps_after >= SILENT_STEPS
        ended = not view.ranks[short].alive or view.ranks[short].membership == "left"
        waited = hangs and view.ranks[shift.surplus.rank].idle >= view.stall_seconds(view.pace)
        if lasting or waited or (hangs and ended):
            parts = sides(ops, lambda rank: _follows(streams[rank], streams[others[0]], streams[alike[0][0]]))  # noqa: B023
            divergence = _take_sides(ops, parts, streams, shift)
            divergence.proven, divergence.hangs = lasting or ended or _is_final(graph, shift.surplus.rank, short), hangs
            divergence.outlived = lasting
            return divergence
    return None


def _is_final(graph: WaitGraph, waiter: int, awaited: int) -> bool:
    """The wait can no longer end well."""
    return graph.is_victim(waiter) or any(waiter in knot or awaited in knot for knot in graph.knots())


def _follows(stream: Stream, first: Stream, second: Stream) -> bool:
    """Whether a rank is in step with the first of the two that were compared, rather than with the second."""
    if stream is first or stream is second:
        return stream is first
    return find_shift(stream, second) is not None


def _take_sides(
    ops: dict[int, Issued], parts: list[list[int]], streams: dict[int, Stream], shift: Shift | None
) -> Divergence:
    def leader(part: list[int]) -> Issued:
        return streams[part[0]].get(shift.seq, ops[part[0]]) if shift else ops[part[0]]

    if len(parts[0]) == len(parts[1]):
        faults = [_departure(leader(part), leader(parts[part is parts[0]]), streams, shift) for part in parts]
        innocent = [part for part, fault in zip(parts, faults, strict=True) if fault == min(faults)]
        if len(innocent) > 1:
            return Divergence(ops, leader(parts[1]), leader(parts[0]), sorted(ops), shift)
        parts = [innocent[0], *(part for part in parts if part is not innocent[0])]
    culprits = sorted(rank for part in parts[1:] for rank in part)
    return Divergence(ops, leader(parts[1]), leader(parts[0]), culprits, shift)


def _departure(own: Issued, other: Issued, streams: dict[int, Stream], shift: Shift | None) -> int:
    """Where there is no majority: how clearly a rank has left its own habits, from 0 to 3."""
    stream = streams[own.rank]
    if own.site == other.site and own.position == other.position:
        earlier = [issued for seq, issued in stream.items() if seq < own.op.seq and issued.site == own.site]
        return bool(earlier) and _contract(own) not in map(_contract, earlier)
    if own.op.epochs > other.op.epochs:
        return 3
    if own.call.handling or (guard_of(own, other) and not is_habit(own, stream)):
        return 2
    if not is_habit(own, stream):
        return 1 + (own.call.via == "DDP" or (shift is not None and shift.surplus.rank == own.rank))
    # Both are habits. It has strayed if the last step had something else at this place, or itself ended short.
    earlier_step, last_step, so_far = (
        [each.site for seq, each in stream.items() if seq < own.op.seq and each.op.step == own.op.step - back]
        for back in (2, 1, 0)
    )
    out_of_place = bool(last_step) and last_step[len(so_far) : len(so_far) + 1] != [own.site]
    return int(out_of_place or (not so_far and len(last_step) < len(earlier_step)))


def _pair_conflicts(view: View, graph: WaitGraph) -> Iterator[Divergence]:
    """A send that does not fit its receive. Gloo allows a larger buffer, so it counts only once it has done harm."""
    for rank in filter(view.sees, view.snapshot.details):
        state = view.ranks[rank]
        if not (rank in graph.waits or (state.ending and state.ending.signal == "SIGABRT")):
            continue
        recent = [*graph.front(rank), *view.history(rank)[-_RECENT_RECEIVES:]]
        yield from filter(None, (_misfit(view, received) for received in recent))


def _misfit(view: View, received: Issued) -> Divergence | None:
    channel = view.channel(received)
    if channel is None or channel.kind != "recv" or channel.peer is None:
        return None
    if view.count(received.rank, f"{channel.group} recv"):  # receives from any rank upset the numbering
        return None
    sent = view.stream(channel.peer, f"{channel.group} send {received.rank} {channel.tag}").get(received.op.seq)
    if sent is None:
        return None
    roomy = sent.op.elements < received.op.elements and not sent.op.on_device
    if sent.op.dtype == received.op.dtype and (sent.op.elements == received.op.elements or roomy):
        return None
    changed = [each for each in (sent, received) if _contract(view.before(each) or each) != _contract(each)]
    odd, typical = (received, sent) if changed == [received] else (sent, received)
    culprits = [odd.rank] if len(changed) == 1 else sorted([sent.rank, received.rank])
    return Divergence({sent.rank: sent, received.rank: received}, odd, typical, culprits)
