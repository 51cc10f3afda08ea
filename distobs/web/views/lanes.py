"""Lines the ranks' operations up. A lane is a group's collectives, or what one rank sends to another."""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import dataclass, field

from distobs.diagnosis.analysis.view import Issued, View, group_by
from distobs.diagnosis.analysis.wait_graph import LEAST_WAIT_SECONDS, WaitGraph
from distobs.diagnosis.wording import name_op, own_frames, step_of
from distobs.model.channel_names import any_source_channel, channel_name
from distobs.model.frames.stacks import SameFrames
from distobs.model.snapshot import Frames
from distobs.web.views.rank_view import say_tensor

MAX_ROWS = 10
MAX_COLUMNS = 5
MAX_SITE_FRAMES = 4
_ROWS_BEFORE_A_MARK = 4


@dataclass
class Lane:
    kind: str  # collective, create or pair
    group: str
    label: str = ""
    tag: int = 0
    channels: dict[int, str] = field(default_factory=dict)  # each member's; the sender's comes first
    mark: int | None = None  # the number of the operation to highlight
    diverges: bool = False  # otherwise the mark is only where ranks wait


@dataclass(frozen=True)
class LaneCell:
    state: str  # completed, passed, issued, incomplete, waiting, ended, not_issued, forgotten or unknown
    op: str = ""
    tensor: str = ""
    step: int | None = None
    frames: Frames = ()


@dataclass
class LaneColumn:
    ranks: list[int]
    culprit: bool
    condition: str  # ended, stopped, or nothing
    issued: tuple[int, int] | None  # the least and the most that one of its ranks has issued
    cells: list[LaneCell]


@dataclass
class LaneTable:
    kind: str
    group: str
    label: str
    tag: int
    members: list[int]
    mark: int | None
    diverges: bool
    rows: list[int]
    columns: list[LaneColumn]
    left_out: list[int]  # ranks whose columns are not drawn


def find_lanes(view: View) -> dict[tuple[int, str], Lane]:
    """The lane of each rank's each channel."""
    lanes: dict[Hashable, Lane] = {}
    found = {}
    for rank in filter(view.sees, view.ranks):
        for name, channel in view.ranks[rank].channels.items():
            group = view.ranks[rank].groups.get(channel.group)
            label = group.label if group else ""
            if channel.kind in ("send", "recv"):
                sender = rank if channel.kind == "send" else channel.peer
                receiver = channel.peer if channel.kind == "send" else rank
                key: Hashable = (channel.group, sender, receiver, channel.tag)
                if key not in lanes:
                    channels = _pair(channel.group, sender, receiver, channel.tag) or {rank: name}
                    lanes[key] = Lane("pair", channel.group, label, channel.tag, channels)
            else:
                key = (name, tuple(group.members), group.prior) if group else (name, rank)
                if key not in lanes:
                    channels = dict.fromkeys(_comparable(view, rank, channel.group), name)
                    lanes[key] = Lane(channel.kind, channel.group, label, channels=channels)
            found[rank, name] = lanes[key]
    return found


def _pair(group: str, sender: int | None, receiver: int | None, tag: int) -> dict[int, str]:
    if sender is None or receiver is None:
        return {}
    return {sender: channel_name(group, "send", receiver, tag), receiver: channel_name(group, "recv", sender, tag)}


def _comparable(view: View, rank: int, name: str) -> list[int]:
    """The members that mean the same group by this name, and that number its operations alike."""
    own = view.ranks[rank].groups.get(name)

    def agrees(member: int) -> bool:
        theirs = view.ranks[member].groups.get(name) if member in view.ranks else None
        return own is None or theirs is None or (theirs.members, theirs.prior) == (own.members, own.prior)

    return sorted({rank, *filter(agrees, view.members(rank, name))})


def line_up(view: View, graph: WaitGraph, lane: Lane, ranks: list[int], culprits: Set[int]) -> LaneTable:
    counts = {rank: view.count(rank, lane.channels[rank]) for rank in ranks if view.sees(rank)}
    if lane.mark is not None:
        newest = max(counts.values(), default=0)
        last = max(lane.mark, min(newest, lane.mark + MAX_ROWS - _ROWS_BEFORE_A_MARK - 1))
        first = lane.mark - _ROWS_BEFORE_A_MARK
    else:
        last = _last_row(view, graph, lane, counts)
        first = last - MAX_ROWS + 1
    rows = list(range(max(1, first), last + 1))
    same = SameFrames()
    cells = {rank: tuple(_cell(view, graph, rank, lane.channels[rank], seq, same) for seq in rows) for rank in ranks}
    parts = group_by(ranks, lambda rank: (cells[rank], rank in culprits, _condition(view, rank)))
    if lane.kind == "pair":
        parts.sort(key=lambda part: ranks.index(part[0]))
    else:
        # The largest part always stays: it shows what is usual.
        odd = sorted(parts[1:], key=lambda part: (part[0] not in culprits, len(part)))
        parts = sorted([*odd[: MAX_COLUMNS - 1], parts[0]], key=lambda part: (part[0] not in culprits, len(part), part))
    columns = []
    for part in parts:
        known = [counts[rank] for rank in part if rank in counts]
        issued = (min(known), max(known)) if known else None
        columns.append(LaneColumn(part, part[0] in culprits, _condition(view, part[0]), issued, list(cells[part[0]])))
    left_out = sorted(set(ranks).difference(*parts))
    members = list(lane.channels)
    return LaneTable(
        lane.kind, lane.group, lane.label, lane.tag, members, lane.mark, lane.diverges, rows, columns, left_out
    )


def _last_row(view: View, graph: WaitGraph, lane: Lane, counts: dict[int, int]) -> int:
    """Ranks are read at different moments. While they move, their newest rows would give each a column of its own."""
    front = min(max(counts.values(), default=0), min(counts.values(), default=0) + 1)
    if all(view.ranks[rank].alive and view.ranks[rank].idle < LEAST_WAIT_SECONDS for rank in counts):
        for seq in range(front, max(0, front - MAX_ROWS), -1):
            if len({_state(view, graph, rank, lane.channels[rank], seq) for rank in counts}) == 1:
                return seq
    return front


def _condition(view: View, rank: int) -> str:
    state = view.ranks.get(rank)
    if state is not None and not state.alive:
        return "ended"
    return "stopped" if state is not None and state.stopped_for else ""


def _cell(view: View, graph: WaitGraph, rank: int, channel: str, seq: int, same: SameFrames) -> LaneCell:
    state = _state(view, graph, rank, channel, seq)
    if state in ("unknown", "not_issued", "forgotten"):
        return LaneCell(state)
    issued = view.stream(rank, channel)[seq]
    call = issued.call
    root = f", root {call.peer}" if call.peer is not None and not call.is_transfer else ""
    frames = same(own_frames(call.frames)[:MAX_SITE_FRAMES])
    return LaneCell(state, name_op(issued), say_tensor(issued.op) + root, step_of(issued), frames)


def _state(view: View, graph: WaitGraph, rank: int, channel: str, seq: int) -> str:
    if not view.sees(rank):
        return "unknown"
    if seq > view.count(rank, channel):
        any_source = any_source_channel(channel)
        return "unknown" if any_source and view.count(rank, any_source) else "not_issued"
    issued = view.stream(rank, channel).get(seq)
    if issued is None:
        return "forgotten" if rank in view.snapshot.details else "unknown"
    return _progress(view, graph, issued)


def _progress(view: View, graph: WaitGraph, issued: Issued) -> str:
    """Only a flight recorder proves completion. On the CPU the most that is known is that the rank went on."""
    rank = issued.rank
    op = issued.op
    call = issued.call
    state = view.ranks[rank]
    wait = graph.waits.get(rank)
    if (wait and wait.issued is issued) or (not op.on_device and state.waiting == (call.channel, op.seq)):
        return "waiting" if state.alive else "ended"
    if op.on_device:
        channel = view.channel(issued)
        unfinished = view.snapshot.details[rank].incomplete or {}
        if channel and channel.group in unfinished:
            return "incomplete" if op.seq > channel.issued - unfinished.get(call.channel, 0) else "completed"
        return "incomplete" if op.reached is False else "issued"
    if op.background or graph.absent(issued):
        return "issued"
    if issued.position != (state.steps, state.batch) or (state.ending and state.ending.code == 0):
        return "passed"
    # DDP and FSDP issue several operations before they wait for any.
    in_torch = state.phase in ("backward", "wait")
    if issued is not view.history(rank)[-1]:
        return "issued" if call.via and in_torch else "passed"
    return "issued" if in_torch or not state.alive or state.stopped_for else "passed"
