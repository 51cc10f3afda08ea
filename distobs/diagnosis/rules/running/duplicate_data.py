"""duplicate_data: replicas or workers read the same samples, or a shuffling sampler repeats its order."""

from __future__ import annotations

from collections.abc import Hashable

from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.learning.replicas import ReplicaSet, replica_sets
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import at, subject, table, where
from distobs.model.findings import Finding
from distobs.model.learning import Data, Draw, Repeats
from distobs.model.ranks import name_ranks

KIND = Kind("duplicate_data", "the same data is read twice", Category.TREND, order=250, hold_seconds=10.0)
NO_SAMPLER = Cause(
    KIND, "not_sharded", "Give the DataLoader a DistributedSampler, and call its set_epoch(epoch) before each epoch."
)
WRONG_SHARD = Cause(
    KIND,
    "not_sharded",
    "Give the DistributedSampler the number of replicas, and this one's rank among them, not its local rank.",
)
SAME_SAMPLES = Cause(
    KIND,
    "not_sharded",
    "The samplers differ, so see whether the dataset ignores its index and uses one seed on all ranks.",
)
OWN_SAMPLER = Cause(KIND, "not_sharded", "Have the sampler give each replica its own indices, by its rank.")
WHOLE_STREAM = Cause(
    KIND,
    "not_sharded",
    "An IterableDataset must shard itself: in __iter__, keep this replica's part by its rank, "
    "and each worker's by get_worker_info().",
)
TWIN_WORKERS = Cause(
    KIND, "not_sharded", "In the IterableDataset's __iter__, keep each worker's own part, by get_worker_info()."
)
SAME_ORDER = Cause(
    KIND,
    "same_order",
    "Call set_epoch(epoch) on the DistributedSampler before each epoch. "
    "Inside a BatchSampler it is loader.batch_sampler.sampler.",
)

COMPARED_DRAWS = 2
# A dry run or a search for the rate begins a pass too, and a script may take two passes in each epoch.
PASSES_IF_IN_DOUBT = 4


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    data = {rank: state.learning.data for rank, state in view.ranks.items() if state.learning and state.learning.data}
    if not data:
        return []
    found = _same_samples(view, data) or _twin_workers(data) or _same_order(view, data)
    return [found] if found else []


def _same_samples(view: View, data: dict[int, Data]) -> Finding | None:
    drawn = {rank: own for rank, own in data.items() if own.draws}
    # Nearly always, no two ranks have one draw in common.
    draws = [(draw.step, draw.batches) for own in drawn.values() for draw in own.draws if draw.is_varied]
    if len(set(draws)) == len(draws):
        return None
    parts = [part for replicas in replica_sets(view, drawn) for part in _alike(view, drawn, replicas)]
    if not parts:
        return None
    ranks = sorted(rank for part in parts for rank in part)
    shown = next((rank for rank in (*ranks, *data) if data[rank].frames), ranks[0])
    frames = data[shown].frames
    compared = _common_draws(drawn, parts[0])[parts[0][0]]
    equal = "batches and losses" if _have_equal_losses(drawn, parts[0]) else "batches"
    loader = f" from the loader at {at(frames)}" if frames else ""
    steps = " and ".join(f"{draw.step}-{draw.step + 2}" for draw in compared)
    evidence = [f"In steps {steps} they had the same {equal}{loader}."]
    if len(parts) > 1:
        evidence.append(
            f"They fall into {len(parts)} sets, each with the same data: {'; '.join(map(name_ranks, parts[:4]))}."
        )
    cause, seen = _explain(drawn, ranks)
    return cause.finding(
        critical=False,
        ranks=ranks,
        summary=f"{subject(ranks)} are data-parallel replicas, but train on the same samples.",
        evidence=[*evidence, *seen],
        where=where((shown, frames)),
    )


def _common_draws(data: dict[int, Data], ranks: list[int]) -> dict[int, list[Draw]]:
    """The latest that all of these ranks have."""
    common = set.intersection(*({draw.step for draw in data[rank].draws} for rank in ranks))
    steps = sorted(common)[-COMPARED_DRAWS:]
    return {rank: [draw for draw in data[rank].draws if draw.step in steps] for rank in ranks}


def _alike(view: View, data: dict[int, Data], replicas: ReplicaSet) -> list[list[int]]:
    """The sets of these replicas that do each other's work."""
    draws = _common_draws(data, replicas.ranks)
    usable = [rank for rank, own in draws.items() if own and all(d.is_varied and not d.is_altered for d in own)]

    def batches(rank: int) -> Hashable:
        return tuple(draw.batches for draw in draws[rank])

    parts = [part for part in group_by(usable, batches) if len(part) > 1 and _compute_the_same(data, part)]
    if not replicas.is_declared:
        return [part for part in parts if part == replicas.ranks]
    return [part for part in parts if not _split_the_work(view, data[part[0]], part, replicas.ranks)]


def _have_equal_losses(data: dict[int, Data], ranks: list[int]) -> bool:
    return len({tuple(draw.losses for draw in own) for own in _common_draws(data, ranks).values()}) == 1


def _compute_the_same(data: dict[int, Data], ranks: list[int]) -> bool:
    """Ranks that each take their part of a batch inside the model have different losses. So they have with dropout."""
    noises = {data[rank].noise for rank in ranks}
    return _have_equal_losses(data, ranks) or (None not in noises and len(noises) > 1)


def _split_the_work(view: View, data: Data, ranks: list[int], replicas: list[int]) -> bool:
    """Context parallelism lies inside the replicas' groups. `data` is that of the first of these ranks."""
    state = view.ranks[ranks[0]]
    alike = set(ranks)
    busy = [channel for channel in state.channels.values() if channel.issued >= state.steps]
    if any(channel.peer in alike for channel in busy):
        return True
    of_replicas = {*data.groups, state.model.replica_group if state.model else None}
    others = [set(view.members(state.rank, channel.group)) for channel in busy if channel.group not in of_replicas]
    if ranks != replicas and alike in others:
        return True
    # A group that leads away from these ranks, as tensor parallelism's does, accounts for what forward exchanges.
    return data.exchanges and not any(members & alike == {state.rank} for members in others)


def _explain(data: dict[int, Data], ranks: list[int]) -> tuple[Cause, list[str]]:
    own = data[ranks[0]]
    if own.sampler == "iterable":
        twins = [f"The loader's {own.twin_workers} workers repeat one another too."] if own.twin_workers else []
        return WHOLE_STREAM, [*twins, "The dataset is an IterableDataset, which no sampler shards."]
    if own.sampler == "shuffled":
        return NO_SAMPLER, ["The loader has no DistributedSampler, and shuffles with the same seed on each rank."]
    if own.sampler == "sequential":
        return NO_SAMPLER, ["The loader has no DistributedSampler, and reads the whole dataset in order."]
    shards = {rank: shard for rank in ranks if (shard := data[rank].shard)}
    if len(shards) < len(ranks):
        return OWN_SAMPLER, []
    parts = group_by(shards, shards.__getitem__)
    rows = [
        (name_ranks(part), "DistributedSampler(rank={}, num_replicas={})".format(*shards[part[0]])) for part in parts
    ]
    return (WRONG_SHARD if len(parts) < len(ranks) else SAME_SAMPLES), table(rows)


def _twin_workers(data: dict[int, Data]) -> Finding | None:
    ranks = sorted(rank for rank, own in data.items() if own.twin_workers)
    if not ranks:
        return None
    own = data[ranks[0]]
    return TWIN_WORKERS.finding(
        critical=False,
        ranks=ranks,
        summary=f"{subject(ranks, 'trains', 'train')} on every batch several times in a row.",
        evidence=[
            f"The loader at {at(own.frames)} has {own.twin_workers} workers, each with a copy of its IterableDataset.",
            "The first two workers gave the same batches, three times in a row.",
        ],
        where=where((ranks[0], own.frames)),
    )


def _is_repeated(repeats: Repeats) -> bool:
    return repeats.passes >= PASSES_IF_IN_DOUBT or (repeats.ran_out and not repeats.has_advanced)


def _same_order(view: View, data: dict[int, Data]) -> Finding | None:
    repeating = {rank: own.repeats for rank, own in data.items() if own.repeats and _is_repeated(own.repeats)}
    if not repeating:
        return None
    ranks = sorted(repeating)
    repeats = repeating[ranks[0]]
    # The digest of one that has not begun that pass may only be older.
    begun = max(each.step for each in repeating.values())
    if any(state.rank not in repeating and 0 < state.steps < begun and state.idle < 1 for state in view.living):
        return None
    return SAME_ORDER.finding(
        critical=False,
        ranks=ranks,
        step=repeats.step,
        summary=f"{subject(ranks, 'reads its', 'read their')} samples in the same order in every epoch.",
        evidence=[
            f"The loader at {at(repeats.frames)} has a DistributedSampler that shuffles by its seed and epoch.",
            f"The sampler's epoch has been {repeats.epoch} for {repeats.passes} passes over the data.",
        ],
        where=where((ranks[0], repeats.frames)),
    )


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS))
