"""Which ranks are data-parallel replicas of each other, and so are meant to read different samples."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from distobs.diagnosis.analysis.peers import linked_by
from distobs.diagnosis.analysis.view import View, group_by
from distobs.model.learning import Data
from distobs.model.snapshot import RankState


class ReplicaSet(NamedTuple):
    ranks: list[int]
    is_declared: bool  # DDP or FSDP says so; else it is inferred from what the ranks all-reduce


def replica_sets(view: View, data: dict[int, Data]) -> list[ReplicaSet]:
    """Ranks that DDP's or FSDP's groups link, and else those that hold one model and average its gradients."""
    groups = {rank: _groups_of(view.ranks[rank], own) for rank, own in data.items()}
    sets = [ReplicaSet(ranks, is_declared=True) for ranks in linked_by(groups)]
    by_hand = [rank for rank in data if not groups[rank] and _averages_by_hand(view.ranks[rank], data[rank])]
    sets += [ReplicaSet(ranks, False) for ranks in group_by(by_hand, lambda rank: _first_weights(view.ranks[rank]))]
    return [each for each in sets if len(each.ranks) > 1]


def _groups_of(state: RankState, data: Data) -> list[Hashable]:
    """Groups without a common member may share a name."""
    names = [*data.groups, state.model.replica_group if state.model else None]
    return [(name, tuple(state.groups[name].members)) for name in names if name is not None and name in state.groups]


def _averages_by_hand(state: RankState, data: Data) -> bool:
    """Tensor parallelism all-reduces as much, but inside the passes."""
    has_weights = bool(state.marks) and state.marks[0].weights is not None
    return has_weights and state.model is not None and state.model.reduces_gradients and data.averages_gradients


def _first_weights(state: RankState) -> Hashable:
    return state.model.signature if state.model else "", state.marks[0].weights
