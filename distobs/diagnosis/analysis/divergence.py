"""Finds the first operation on which the ranks of a group disagree, and which of them are to blame."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.alignment import Shift, find_shift
from distobs.diagnosis.analysis.source_lines import guard_of
from distobs.diagnosis.analysis.split_sizes import BadSplit, bad_splits, to_blame
from distobs.diagnosis.analysis.view import Issued, Stream, View, group_by, is_routine
from distobs.diagnosis.analysis.wait_graph import LEAST_WAIT_SECONDS, WaitGraph
from distobs.model.channel_names import channel_name

# Without a hang, a shift must have lasted this many steps to count.
SILENT_STEPS = 3
_RECENT_RECEIVES = 16
_MAX_COMPARISONS = 8


@dataclass
class Divergence:
    """A place at which ranks have issued operations that do not belong together."""

    ops: dict[int, Issued]  # each rank's operation there
    suspect: Issued  # that of one of the culprits
    reference: Issued  # that of a rank that it disagrees with
    culprits: list[int]
    shift: Shift | None = None
    proven: bool = True
    hangs: bool = True
    outlived: bool = False  # the ranks have gone on for several steps since
    splits: Sequence[BadSplit] = ()


class _Strayed(IntEnum):
    """How clearly a rank has left its own routine. Where there is no majority, this decides who is to blame."""

    NO = 0
    PERHAPS = 1
    LIKELY = 2
    SURELY = 3


def divergences(view: View, graph: WaitGraph) -> list[Divergence]:
    """The proven ones first, and of those the one in the earliest step."""
    found = []
    for name, streams in _comparable_streams(view):
        if divergence := _conflict(view, graph, name, streams) or _shifted(view, graph, streams):
            found.append(divergence)
    found += _pair_conflicts(view, graph)
    return sorted(found, key=lambda each: (not each.proven, each.suspect.op.step, -each.suspect.op.age))


def first_divergence(view: View, graph: WaitGraph) -> Divergence | None:
    return next(iter(divergences(view, graph)), None)


def aborted_inside(view: View, rank: int) -> Issued | None:
    """The operation on the CPU that the rank waited in when a native thread aborted it, as gloo's does on bad sizes."""
    state = view.ranks[rank]
    if not state.was_aborted or state.device is not None or not state.ending or state.ending.exit_frames:
        return None
    last = view.history(rank)[-1:]
    if state.waiting:
        last = [each for each in view.history(rank) if (each.call.channel, each.op.seq) == state.waiting]
    elif state.phase != "wait" and not any(state.phase == "backward" and each.op.step == state.steps for each in last):
        return None
    channel = view.channel(last[0]) if last else None
    is_on_host = channel is not None and channel.kind != "create" and not last[0].op.on_device
    return last[0] if is_on_host and not state.ending.watchdog_said else None


def _contract(issued: Issued) -> Hashable:
    """What the ranks must agree on for the operation to be right."""
    return (issued.call.op, issued.call.peer, issued.op.elements, issued.op.dtype)


def _comparable_streams(view: View) -> Iterator[tuple[str, dict[int, Stream]]]:
    """The name of each channel of collectives, with the streams of the members that number its operations alike."""
    members: dict[tuple[str, Hashable, int], list[int]] = {}
    for rank in filter(view.sees, view.snapshot.details):
        state = view.ranks[rank]
        for name, channel in state.channels.items():
            group = state.groups.get(channel.group)
            if channel.kind == "collective" and group and group.members:
                members.setdefault((name, tuple(group.members), group.prior), []).append(rank)
    for (name, *_), ranks in members.items():
        if len(ranks) > 1:
            yield name, {rank: _before_trouble(view, rank, view.stream(rank, name)) for rank in ranks}


def _before_trouble(view: View, rank: int, stream: Stream) -> Stream:
    """The stream up to where the rank began to handle a peer's death or a Ctrl-C. What follows is only an effect."""
    kept = {}
    for seq, issued in stream.items():
        if endings.from_peer(issued.call.handling) or endings.interrupted(issued.call.handling):
            break
        if seq <= view.count(rank, issued.call.channel):
            kept[seq] = issued
    return kept


def _ops_at(streams: dict[int, Stream], seq: int) -> dict[int, Issued]:
    return {rank: stream[seq] for rank, stream in streams.items() if seq in stream}


def _conflict(view: View, graph: WaitGraph, name: str, streams: dict[int, Stream]) -> Divergence | None:
    """The first operation that the ranks have issued with different arguments, or the shift that led to it."""
    for seq in sorted(set().union(*streams.values())):
        ops = _ops_at(streams, seq)
        parts = _parts(ops)
        if len(parts) > 1:
            # Ranks that are still on their way may change which side is the larger.
            coming = [rank for rank in streams if view.ranks[rank].alive and view.count(rank, name) < seq]
            undecided = len(parts[0]) - len(parts[1]) <= len(coming)
            if undecided and coming and max(issued.op.age for issued in ops.values()) < 2 * LEAST_WAIT_SECONDS:
                return None
            shift = find_shift(streams[parts[1][0]], streams[parts[0][0]], until=seq)
            divergence = _take_sides(ops, parts, streams, shift)
            if shift:
                divergence.ops = _ops_at(streams, shift.seq)
        elif ops[parts[0][0]].call.op == "all_to_all" and (bad := bad_splits(view, ops)):
            divergence = _over_splits(view, bad, ops, streams)
        else:
            continue
        divergence.hangs = not all(view.ranks[rank].alive and view.count(rank, name) > seq + 1 for rank in ops)
        divergence.outlived = all(_is_long_past(view, graph, issued) for issued in ops.values())
        return divergence
    return None


def _parts(ops: dict[int, Issued]) -> list[list[int]]:
    """The ranks by what they have issued. Reductions are compared only if all of them are known."""
    parts = group_by(ops, lambda rank: _contract(ops[rank]))
    if len(parts) == 1 and all(issued.call.reduction for issued in ops.values()):
        return group_by(ops, lambda rank: ops[rank].call.reduction)
    return parts


def _over_splits(view: View, bad: list[BadSplit], ops: dict[int, Issued], streams: dict[int, Stream]) -> Divergence:
    """Sizes that do not fit may only show that two different exchanges have been paired."""
    sender, receiver, _, _ = bad[0]
    if shift := find_shift(streams[sender], streams[receiver], until=ops[sender].op.seq):
        shifted = _ops_at(streams, shift.seq)
        parts = group_by(shifted, lambda rank: _follows(streams[rank], streams[sender], streams[receiver]))
        return _take_sides(shifted, parts, streams, shift)
    culprits = to_blame(view, bad, ops, streams)
    suspect, reference = (sender, receiver) if sender in culprits else (receiver, sender)
    return Divergence(ops, ops[suspect], ops[reference], culprits, splits=bad)


def _is_long_past(view: View, graph: WaitGraph, issued: Issued) -> bool:
    """Its rank has completed several steps since. The host's count does not show that, as it may run ahead."""
    unfinished = graph.oldest_unfinished(issued.rank)
    completed_steps = min((each.op.step for each in unfinished), default=view.ranks[issued.rank].steps)
    return completed_steps >= issued.op.step + SILENT_STEPS


def _shifted(view: View, graph: WaitGraph, streams: dict[int, Stream]) -> Divergence | None:
    """Operations that are out of step, and fit each other by chance. The hang comes later, or never."""
    if any(issued.call.via == "join" for stream in streams.values() for issued in stream.values()):
        return None
    newest = min((max(stream) for stream in streams.values() if stream), default=0)
    oldest = max((min(stream) for stream in streams.values() if stream), default=0)
    # Ranks with the same record need only one comparison between them.
    alike = group_by(
        streams,
        lambda rank: tuple((op.site, op.position) for seq, op in streams[rank].items() if oldest <= seq <= newest),
    )
    for part in alike[1 : 1 + _MAX_COMPARISONS]:
        if divergence := _shift_between(view, graph, streams, part[0], alike[0][0]):
            return divergence
    return None


def _shift_between(
    view: View, graph: WaitGraph, streams: dict[int, Stream], first: int, second: int
) -> Divergence | None:
    """A shift between two ranks counts once it has lasted, or the one that is ahead has waited in vain."""
    shift = find_shift(streams[first], streams[second])
    if shift is None:
        return None
    ahead = view.ranks[shift.surplus.rank]  # it has issued more operations
    behind = view.ranks[second if ahead.rank == first else first]
    wait = graph.waits.get(ahead.rank)
    hangs = wait is not None and behind.rank in wait.blockers and wait.issued.call.channel == shift.surplus.call.channel
    # An evaluator's steps are forward passes, and match a trainer's only by chance.
    lasting = behind.step_mode == ahead.step_mode and shift.steps_after >= SILENT_STEPS
    ended = not behind.alive or behind.membership == "left"
    in_vain = hangs and (ended or ahead.idle >= view.stall_seconds(view.pace))
    if not lasting and not in_vain:
        return None
    ops = _ops_at(streams, shift.seq)
    parts = group_by(ops, lambda rank: _follows(streams[rank], streams[first], streams[second]))
    divergence = _take_sides(ops, parts, streams, shift)
    divergence.proven = lasting or ended or _is_final(graph, ahead.rank, behind.rank)
    divergence.hangs = hangs
    divergence.outlived = lasting
    return divergence


def _is_final(graph: WaitGraph, waiter: int, awaited: int) -> bool:
    """The wait can no longer end well."""
    return graph.is_victim(waiter) or any(waiter in cycle or awaited in cycle for cycle in graph.cycles())


def _follows(stream: Stream, first: Stream, second: Stream) -> bool:
    """Whether a rank is in step with the first of the two that were compared, rather than with the second."""
    if stream is first or stream is second:
        return stream is first
    return find_shift(stream, second) is not None


def _take_sides(
    ops: dict[int, Issued], parts: list[list[int]], streams: dict[int, Stream], shift: Shift | None
) -> Divergence:
    """Blames all but the largest part. In a tie, all but the one that has strayed least; failing that, everyone."""
    examples = [ops[part[0]] for part in parts]
    if shift:
        examples = [streams[each.rank].get(shift.seq, each) for each in examples]
    innocent = 0
    if len(parts[0]) == len(parts[1]):
        strayed = [_how_strayed(examples[0], examples[1], streams, shift)]
        strayed += [_how_strayed(each, examples[0], streams, shift) for each in examples[1:]]
        if strayed.count(min(strayed)) > 1:
            return Divergence(ops, examples[1], examples[0], sorted(ops), shift)
        innocent = strayed.index(min(strayed))
    reference = examples.pop(innocent)
    return Divergence(ops, examples[0], reference, sorted(ops.keys() - parts[innocent]), shift)


def _how_strayed(own: Issued, other: Issued, streams: dict[int, Stream], shift: Shift | None) -> _Strayed:
    stream = streams[own.rank]
    earlier = [issued for seq, issued in stream.items() if seq < own.op.seq]
    if own.site == other.site and own.position == other.position:
        if _contract(own) == _contract(other):  # the reductions differ, and one line may well issue several
            place = sum(issued.op.step == own.op.step for issued in earlier)
            last_time = [issued for issued in earlier if issued.op.step == own.op.step - 1][place : place + 1]
            has_changed = any(each.site == own.site and each.call.reduction != own.call.reduction for each in last_time)
            return _Strayed.PERHAPS if has_changed else _Strayed.NO
        usual = {_contract(issued) for issued in earlier if issued.site == own.site}
        return _Strayed.PERHAPS if usual and _contract(own) not in usual else _Strayed.NO
    if own.op.epochs > other.op.epochs:
        return _Strayed.SURELY
    if own.call.handling:
        return _Strayed.LIKELY
    if not is_routine(own, stream):
        is_surplus = shift is not None and shift.surplus.rank == own.rank
        return _Strayed.LIKELY if guard_of(own, other) or own.call.via == "DDP" or is_surplus else _Strayed.PERHAPS

    def sites_in(step: int) -> list[Hashable]:
        return [issued.site for issued in earlier if issued.op.step == step]

    # It is routine. The rank has strayed if the last step had something else at this place, or itself ended short.
    place = len(sites_in(own.op.step))
    last_step = sites_in(own.op.step - 1)
    out_of_place = bool(last_step) and last_step[place : place + 1] != [own.site]
    ended_short = place == 0 and len(last_step) < len(sites_in(own.op.step - 2))
    return _Strayed.PERHAPS if out_of_place or ended_short else _Strayed.NO


def _pair_conflicts(view: View, graph: WaitGraph) -> Iterator[Divergence]:
    """A send that does not fit its receive. Gloo allows a larger buffer, so it counts only once it has done harm."""
    for rank in filter(view.sees, view.snapshot.details):
        if rank in graph.waits or view.ranks[rank].was_aborted:
            recent = [*graph.oldest_unfinished(rank), *view.history(rank)[-_RECENT_RECEIVES:]]
            yield from filter(None, (_misfit(view, received) for received in recent))


def _misfit(view: View, received: Issued) -> Divergence | None:
    channel = view.channel(received)
    if channel is None or channel.kind != "recv" or channel.peer is None:
        return None
    if view.count(received.rank, channel_name(channel.group, "recv")):  # receives from any rank upset the numbering
        return None
    sends = view.stream(channel.peer, channel_name(channel.group, "send", received.rank, channel.tag))
    sent = sends.get(received.op.seq)
    if sent is None:
        return None
    fits_in_buffer = sent.op.elements < received.op.elements and not sent.op.on_device
    if sent.op.dtype == received.op.dtype and (sent.op.elements == received.op.elements or fits_in_buffer):
        return None
    changed = [each for each in (sent, received) if _contract(view.before(each) or each) != _contract(each)]
    ops = {sent.rank: sent, received.rank: received}
    if changed == [received]:
        return Divergence(ops, received, sent, [received.rank])
    return Divergence(ops, sent, received, [sent.rank] if changed == [sent] else sorted([sent.rank, received.rank]))
