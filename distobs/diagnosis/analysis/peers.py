"""Which ranks do the same work, so that their times can be compared."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from distobs.diagnosis.analysis.view import View, group_by
from distobs.model.snapshot import Channel, RankState

_MORE_STEPS = 1.5  # times as many


def peer_sets(view: View, states: dict[int, RankState]) -> list[list[RankState]]:
    """Ranks that meet in collectives, directly or through others, and have the same role.

    Their optimizers may hold shards of different shapes. Stages of a pipeline may rightly differ, and are kept apart.
    """
    stage = _stages(view, states)
    circle = _circles(states)
    models = _models(states)

    def role(rank: int) -> Hashable:
        state = states[rank]
        # A rank that meets no other in collectives may have replicas in other pipelines. Their shapes tell.
        company = (circle[rank], state.loss is None) if rank in circle else _signature(state)
        return stage[rank], state.step_mode, company, _training_line(state), models.get(_replicas(state))

    alike = [part for ranks in group_by(states, role) for part in _by_pace([states[rank] for rank in ranks])]
    return [part for part in alike if len(part) > 1]


def _training_line(state: RankState) -> Hashable:
    return tuple((frame.function, frame.line) for frame in state.model.frames[:1]) if state.model else None


def _replicas(state: RankState) -> Hashable:
    """The members of its DDP wrapper's group."""
    group = state.groups.get(state.model.replica_group or "") if state.model else None
    return tuple(group.members) if group else None


def _models(states: dict[int, RankState]) -> dict[Hashable, Hashable]:
    """What each set of DDP's replicas trains. An actor and a critic differ; the copies of one model do not."""
    signatures: dict[Hashable, set[str]] = {}
    for state in states.values():
        if replicas := _replicas(state):
            signatures.setdefault(replicas, set()).add(_signature(state))
    return {replicas: frozenset(each) for replicas, each in signatures.items()}


def _by_pace(states: list[RankState]) -> list[list[RankState]]:
    """Ranks that wait for each other in every step have taken as many. Those that have not each have their own pace."""
    parts: list[list[RankState]] = []
    for state in sorted(states, key=lambda state: state.steps):
        if not parts or state.steps > _MORE_STEPS * parts[-1][-1].steps + 2:
            parts.append([])
        parts[-1].append(state)
    return [sorted(part, key=lambda state: state.rank) for part in parts]


def _linked_to(start: int, neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    """The rank, its neighbours, theirs, and so on."""
    linked = {start}
    queue = [start]
    for each in queue:
        for neighbour in neighbours(each):
            if neighbour not in linked:
                linked.add(neighbour)
                queue.append(neighbour)
    return linked


def linked_by(groups: dict[int, list[Hashable]]) -> list[list[int]]:
    """The sets of two or more ranks that share groups, directly or through others. `groups` has each rank's own."""
    members: dict[Hashable, list[int]] = {}
    for rank, own in groups.items():
        for group in own:
            members.setdefault(group, []).append(rank)

    def neighbours(rank: int) -> list[int]:
        return [member for group in groups[rank] for member in members.pop(group, ())]  # each group once

    # A rank that is in an earlier set finds its groups used up, and stays alone.
    sets = (_linked_to(start, neighbours) for start in sorted(groups))
    return [sorted(linked) for linked in sets if len(linked) > 1]


def _circles(states: dict[int, RankState]) -> dict[int, int]:
    """For each rank that shares a busy group with another, one number for all that such groups link."""
    circles = linked_by({rank: _busy_groups(state) for rank, state in states.items()})
    return {rank: circle[0] for circle in circles for rank in circle}


def _busy_groups(state: RankState) -> list[Hashable]:
    """Those with a collective in every other step, or one lately. Groups without a common member may share a name."""
    # The first mark is that of the first step, whose count includes the start-up.
    earlier = state.marks[1].counts if len(state.marks) > 1 else {}
    busy: list[Hashable] = []
    for name, channel in state.channels.items():
        group = state.groups.get(channel.group)
        if channel.kind == "collective" and group and group.members:
            count, _ = earlier.get(name, (channel.issued, 0))
            if channel.issued >= state.steps / 2 or channel.issued > count:
                busy.append((channel.group, tuple(group.members)))
    return busy


def _stages(view: View, states: dict[int, RankState]) -> dict[int, int | None]:
    """Each rank's place in its pipeline."""
    transfers = {rank: _regular_transfers(state) for rank, state in states.items()}

    def partners(rank: int) -> list[int]:
        return [channel.peer for channel in transfers.get(rank, ()) if channel.peer is not None]

    stage: dict[int, int | None] = {}
    for start in sorted(states):
        if start in stage:
            continue
        chain = _linked_to(start, partners)
        known = [states[rank] for rank in chain if rank in states]
        # In a ring every rank sends and receives alike; a pipeline has ends.
        alike = len({(_signature(state), _traffic(state, transfers[state.rank])) for state in known}) == 1
        ring = alike and not any(_takes_turns(view, state) for state in known)
        stage |= {rank: None if ring else place for place, rank in enumerate(sorted(chain))}
    return stage


def _regular_transfers(state: RankState) -> list[Channel]:
    """Its channels to or from one other rank that it uses in at least every other step."""
    return [each for each in state.channels.values() if each.peer is not None and each.issued >= state.steps / 2]


def _signature(state: RankState) -> str:
    return state.model.signature if state.model else ""


def _traffic(state: RankState, transfers: list[Channel]) -> tuple[tuple[str, int], ...]:
    """How many sends or receives it has in a step, on each channel."""
    return tuple(sorted((channel.kind, round(channel.issued / max(1, state.steps))) for channel in transfers))


def _takes_turns(view: View, state: RankState) -> bool:
    """The two stages of a short pipeline send and receive alike too, but only the last one has a loss."""
    partners = [view.ranks[each.peer] for each in state.channels.values() if each.peer in view.ranks]
    return any((partner.loss is None) != (state.loss is None) for partner in partners)
