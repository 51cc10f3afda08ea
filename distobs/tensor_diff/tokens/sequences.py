"""Follows each sequence of a run through its steps, by the token ids that the run has dumped."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from distobs.tensor_diff.placements import CannotJoin
from distobs.tensor_diff.runs import DumpRun, SavedRecord
from distobs.tensor_diff.values import OnlyStats
from distobs.tensor_diff.whole_tensors import Overrides, RunShards

MAX_TOKENS = 2_000_000
IDS = "input_ids"
# What describes a batch, under the names that SGLang and Megatron give it.
FIELDS = (IDS, "positions", "position_ids", "seq_lens", "cu_seqlens_q", "rids", "req_pool_indices")


@dataclass(eq=False)
class TokenBatch:
    """What one forward pass was given. Data-parallel ranks each have their own."""

    step: int
    shape: tuple[int, ...]  # of its `input_ids`
    fields: dict[str, list[Any]]  # each flattened
    ranks: list[int]


class TokenSlice(NamedTuple):
    batch: TokenBatch
    start: int
    length: int


@dataclass(eq=False)
class TokenSequence:
    first_position: int = 0  # above 0 if its beginning was cached, or came before the dump
    ids: list[int] = field(default_factory=list)
    slices: list[TokenSlice] = field(default_factory=list)


class RunTokens:
    """The batches and sequences of one model of a run. Raises CannotJoin or UnreadableRecord."""

    def __init__(self, run: DumpRun, role: str | None, overrides: Overrides) -> None:
        self.batches: dict[int, list[TokenBatch]] = {}
        self.sequences: list[TokenSequence] = []
        self._latest: dict[object, TokenSequence] = {}  # by request, or else by place in the batch
        by_step: dict[int, list[SavedRecord]] = defaultdict(list)
        for record in run.records:
            if record.name in FIELDS and record.tags.get("spec_role") == role:
                by_step[record.step].append(record)
        tokens = 0
        for step, records in by_step.items():
            self.batches[step] = _batches(run, records, overrides)
            for batch in self.batches[step]:
                tokens += math.prod(batch.shape)
                if tokens > MAX_TOKENS:
                    raise CannotJoin(f"{run.folder} has more than {MAX_TOKENS:,} tokens")
                self._follow(batch)
        if not self.sequences:
            raise CannotJoin(f"{run.folder} has no {IDS}" + (f" with spec_role={role}" if role else ""))

    def batch_of(self, step: int, rank: int) -> TokenBatch | None:
        """A later stage of a pipeline sees no ids, but has the step's only batch."""
        batches = self.batches.get(step, [])
        return batches[0] if len(batches) == 1 else next((each for each in batches if rank in each.ranks), None)

    def _follow(self, batch: TokenBatch) -> None:
        positions = _positions(batch)
        requests = batch.fields.get("rids") or batch.fields.get("req_pool_indices")
        bounds = list(_bounds(batch))
        for number, (start, end) in enumerate(bounds):
            key = (batch.ranks[0], str(requests[number]) if requests and len(requests) == len(bounds) else number)
            position = positions[start] if positions else 0
            sequence = self._latest.get(key)
            if sequence is None or not position or sequence.first_position + len(sequence.ids) != position:
                sequence = TokenSequence(position)
                self._latest[key] = sequence
                self.sequences.append(sequence)
            sequence.ids += batch.fields[IDS][start:end]
            sequence.slices.append(TokenSlice(batch, start, end - start))


def _batches(run: DumpRun, records: list[SavedRecord], overrides: Overrides) -> list[TokenBatch]:
    """Of one step. Hooks dump a field again at each module that is given it, so a rank's first one counts."""
    step = records[0].step
    firsts: dict[str, dict[int, SavedRecord]] = defaultdict(dict)
    for record in records:
        first = firsts[record.name].setdefault(record.rank, record)
        if record.name == IDS and record is not first and _flat(run.load(record).value) != _flat(run.load(first).value):
            raise CannotJoin(f"step {step} of {run.folder} has several batches: call dumper.step() after each one")
    values: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, by_rank in firsts.items():
        shards = RunShards(run, [by_rank[rank] for rank in sorted(by_rank)], overrides)
        for recipe in shards.recipes():
            value = shards.build(recipe)
            if isinstance(value, OnlyStats):
                raise CannotJoin(f"{run.folder} has only statistics of its {name}")
            for rank in recipe.ranks:
                values[rank][name] = value
    batches: list[TokenBatch] = []
    for rank, given in sorted(values.items()):
        if IDS not in given:
            continue
        ids = given[IDS]
        if not isinstance(ids, Tensor) or ids.ndim not in (1, 2):
            raise CannotJoin(f"the {IDS} in step {step} of {run.folder} are not a tensor of 1 or 2 dimensions")
        fields = {name: _flat(value) for name, value in given.items()}
        if not all(type(each) is int for name in fields.keys() - {"rids"} for each in fields[name]):
            raise CannotJoin(f"the ids, positions or lengths in step {step} of {run.folder} are not whole numbers")
        if same := next((each for each in batches if each.fields == fields and each.shape == ids.shape), None):
            same.ranks.append(rank)
        else:
            batches.append(TokenBatch(step, tuple(ids.shape), fields, [rank]))
    return batches


def _flat(value: object) -> list[Any]:
    if isinstance(value, Tensor):
        return value.flatten().tolist()
    return list(value) if isinstance(value, list | tuple) else []


def _positions(batch: TokenBatch) -> list[int] | None:
    positions = batch.fields.get("positions") or batch.fields.get("position_ids") or []
    if len(batch.shape) == 2 and len(positions) == batch.shape[1]:  # one row stands for all
        return positions * batch.shape[0]
    return positions if len(positions) == len(batch.fields[IDS]) else None


def _bounds(batch: TokenBatch) -> Iterator[tuple[int, int]]:
    """Where each sequence's part of the flattened batch starts and ends. What follows the last is padding."""
    count = len(batch.fields[IDS])
    positions = _positions(batch)
    lengths = batch.fields.get("seq_lens")
    if not count:
        return iter(())
    if "cu_seqlens_q" in batch.fields:
        edges = batch.fields["cu_seqlens_q"]
    elif lengths and len(batch.shape) == 1:
        edges = [0]
        for length in lengths:  # which counts the tokens of earlier steps too
            earlier = positions[edges[-1]] if positions and 0 <= edges[-1] < count else 0
            edges.append(edges[-1] + length - earlier)
    else:
        jumps = [at for at in range(1, count) if positions[at] != positions[at - 1] + 1] if positions else []
        edges = sorted({*range(0, count + 1, batch.shape[-1]), *jumps})
    if len(edges) < 2 or edges != sorted(edges) or edges[0] < 0 or edges[-1] > count:
        raise CannotJoin(f"the sequences' lengths in step {batch.step} do not fit its {count} {IDS}")
    return ((start, end) for start, end in itertools.pairwise(edges) if end > start)
