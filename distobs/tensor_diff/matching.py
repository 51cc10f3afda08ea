"""Finds the records that are the same tensor, and puts them in execution order."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from distobs.tensor_diff.runs import DumpRun, SavedRecord


@dataclass(frozen=True)
class Selection:
    only: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    steps: tuple[int, int] | None = None
    ignored_tags: frozenset[str] = frozenset()
    step_offset: int | None = None  # B's step less A's

    def takes(self, record: SavedRecord, step: int) -> bool:
        if self.steps and not self.steps[0] <= step <= self.steps[1]:
            return False
        if self.only and not self.only.search(record.label):
            return False
        return not (self.exclude and self.exclude.search(record.label))


@dataclass(slots=True, eq=False)
class TensorGroup:
    """One tensor: each run's records of it, in rank order."""

    step: int
    sides: tuple[list[SavedRecord], list[SavedRecord]]
    key_in_step: object = None  # equal for the same tensor in other steps

    @property
    def record(self) -> SavedRecord:
        return (self.sides[0] or self.sides[1])[0]


Track = Callable[[Sequence[TensorGroup]], Iterable[TensorGroup]]  # such as a progress bar


def groups_of(runs: Sequence[DumpRun], selection: Selection) -> list[TensorGroup]:
    shared_tags = _gradient_tags(runs)
    groups: dict[object, TensorGroup] = {}
    # For each step, the order in which each rank of each run dumped.
    orders: dict[int, dict[tuple[int, int], list[TensorGroup]]] = defaultdict(lambda: defaultdict(list))
    for side, run in enumerate(runs):
        seen: Counter[object] = Counter()
        step_in_a = _as_a_counts(runs, run, selection.step_offset)
        for record in run.records:
            step = step_in_a(record.step)
            if not selection.takes(record, step):
                continue
            keys = (shared_tags.get(record.name, record.tags.keys()) & record.tags.keys()) - selection.ignored_tags
            tensor = (record.name, tuple((key, record.tags[key]) for key in sorted(keys)))
            seen[step, tensor, record.rank] += 1
            key = (tensor, seen[step, tensor, record.rank])
            group = groups.setdefault((step, key), TensorGroup(step, ([], []), key))
            group.sides[side].append(record)
            orders[step][side, record.rank].append(group)
    for group in groups.values():
        for records in group.sides:
            records.sort(key=lambda record: record.rank)
    return [group for step in sorted(orders) for group in _merge(list(orders[step].values()))]


def _as_a_counts(runs: Sequence[DumpRun], run: DumpRun, offset: int | None) -> Callable[[int], int]:
    """A function from a step of this run to the same step of A."""
    a = runs[0]
    if offset is not None or a.old_layout == runs[-1].old_layout:
        return lambda step: step if run is a else step - (offset or 0)
    # The older layout calls the first pass 1, and what comes before it 0; the newer calls both 0.
    older = a if a.old_layout else runs[-1]
    first = 1 if any(record.step for record in older.records) else 0
    if a.old_layout:
        return lambda step: max(step if run is a else step + first, first)
    return lambda step: max(step if run is a else step - first, 0)


def _gradient_tags(runs: Sequence[DumpRun]) -> dict[str, set[str]]:
    """SGLang's gradients lose their context tags, so a gradient is known by the tags that both runs give it."""
    shared: dict[str, set[str]] = {}
    for run in runs:
        own: dict[str, set[str]] = defaultdict(set)
        for record in run.records:
            if record.name.startswith("grad__"):
                own[record.name].update(record.tags)
        shared |= {name: keys & shared.get(name, keys) for name, keys in own.items()}
    return shared


def _merge(sequences: list[list[TensorGroup]]) -> Iterator[TensorGroup]:
    """One order that keeps every rank's own, as far as they agree."""
    if all(sequence == sequences[0] for sequence in sequences):
        yield from sequences[0]
        return
    groups = list(dict.fromkeys(group for sequence in sequences for group in sequence))
    groups.sort(key=lambda group: (not group.sides[0], group.record.dump_index))
    number = {group: place for place, group in enumerate(groups)}
    waits_for = [0] * len(groups)
    followers: list[list[int]] = [[] for _ in groups]
    for sequence in sequences:
        for before, after in pairwise(sequence):
            followers[number[before]].append(number[after])
            waits_for[number[after]] += 1
    ready = sorted((_stage(groups[place]), place) for place, count in enumerate(waits_for) if not count)
    placed = [False] * len(groups)
    unplaced = (place for place in range(len(groups)) if not placed[place])
    for _ in groups:
        # With none ready the ranks disagree, and A's order decides.
        place = heapq.heappop(ready)[1] if ready else next(unplaced)
        placed[place] = True
        yield groups[place]
        for follower in followers[place]:
            waits_for[follower] -= 1
            if not waits_for[follower] and not placed[follower]:
                heapq.heappush(ready, (_stage(groups[follower]), follower))


def _stage(group: TensorGroup) -> tuple[int, ...]:
    """A sort key for what no rank has both of, as in a pipeline: values go up the ranks, and gradients come down."""
    record = group.record
    return {"value": (0, record.rank), "grad": (1, -record.rank)}.get(record.kind, (2, record.rank))
