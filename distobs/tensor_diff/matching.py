"""Finds the records that are the same tensor, and puts them in execution order."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from distobs.tensor_diff.runs import Record, Run


@dataclass(frozen=True)
class Selection:
    only: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    steps: tuple[int, int] | None = None
    ignored_tags: frozenset[str] = frozenset()
    step_offset: int | None = None
    """B's step less A's."""

    def takes(self, record: Record, step: int) -> bool:
        if self.steps and not self.steps[0] <= step <= self.steps[1]:
            return False
        if self.only and not self.only.search(record.label):
            return False
        return not (self.exclude and self.exclude.search(record.label))


@dataclass(slots=True, eq=False)
class Group:
    """One tensor: each run's records of it, in rank order."""

    step: int
    sides: tuple[list[Record], list[Record]]

    @property
    def record(self) -> Record:
        return (self.sides[0] or self.sides[1])[0]


def groups_of(runs: Sequence[Run], selection: Selection) -> list[Group]:
    shared_tags = _gradient_tags(runs)
    groups: dict[object, Group] = {}
    sequences: dict[tuple[int, int, int], list[Group]] = defaultdict(list)
    for side in range(len(runs)):
        seen: Counter[object] = Counter()
        for record, step in _in_steps_of_a(runs, side, selection.step_offset):
            if not selection.takes(record, step):
                continue
            keys = (shared_tags.get(record.name, record.tags.keys()) & record.tags.keys()) - selection.ignored_tags
            tensor = (step, record.name, tuple((key, record.tags[key]) for key in sorted(keys)))
            seen[tensor, record.rank] += 1
            key = (tensor, seen[tensor, record.rank])
            if (group := groups.get(key)) is None:
                group = groups[key] = Group(step, ([], []))
            group.sides[side].append(record)
            sequences[step, side, record.rank].append(group)
    for group in groups.values():
        for records in group.sides:
            records.sort(key=lambda record: record.rank)
    by_step: dict[int, list[list[Group]]] = defaultdict(list)
    for (step, _, _), sequence in sequences.items():
        by_step[step].append(sequence)
    return [group for step in sorted(by_step) for group in _merge(by_step[step])]


def _in_steps_of_a(runs: Sequence[Run], side: int, offset: int | None) -> Iterator[tuple[Record, int]]:
    run = runs[side]
    if offset is not None or runs[0].old_layout == runs[-1].old_layout:
        shift, least = -(offset or 0) * side, None
    else:
        # The older layout calls the first pass 1, and what comes before it 0; the newer calls both 0.
        older = runs[0] if runs[0].old_layout else runs[-1]
        passes = int(any(record.step for record in older.records))
        shift, least = side * (-passes if run.old_layout else passes), passes if runs[0].old_layout else 0
    for record in run.records:
        yield record, record.step + shift if least is None else max(record.step + shift, least)


def _gradient_tags(runs: Sequence[Run]) -> dict[str, set[str]]:
    """SGLang's gradients lose their context tags, so a gradient is known by the tags that both runs give it."""
    shared: dict[str, set[str]] = {}
    for run in runs:
        own: dict[str, set[str]] = defaultdict(set)
        for record in run.records:
            if record.name.startswith("grad__"):
                own[record.name].update(record.tags)
        shared |= {name: keys & shared.get(name, keys) for name, keys in own.items()}
    return shared


def _merge(sequences: list[list[Group]]) -> Iterator[Group]:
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


def _stage(group: Group) -> tuple[int, int]:
    """Orders what no rank has both of, as in a pipeline: values go up the ranks, and gradients come down."""
    record = group.record
    return {"value": (0, record.rank), "grad": (1, -record.rank)}.get(record.kind, (2, record.rank))
