"""`distobs diff --align`: compares each tensor once, over the tokens of all steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distobs.model.text import first_few, plural
from distobs.tensor_diff import dims
from distobs.tensor_diff.compare import Comparer, ResultRow, unchecked
from distobs.tensor_diff.files import CannotCompare, UnreadableRecord
from distobs.tensor_diff.matching import Selection, TensorGroup, Track, groups_of
from distobs.tensor_diff.measure import Outcome, plain
from distobs.tensor_diff.placements import CannotJoin
from distobs.tensor_diff.runs import SavedRecord
from distobs.tensor_diff.tokens import layouts
from distobs.tensor_diff.tokens.pairing import SlicePair, paired, side_by_side
from distobs.tensor_diff.tokens.sequences import FIELDS, IDS, RunTokens, TokenBatch, TokenSequence, TokenSlice
from distobs.tensor_diff.values import OnlyStats, compare_values
from distobs.tensor_diff.whole_tensors import RunShards

_DESCRIBE_BATCHES = (*FIELDS, "cu_seqlens_kv", "qkv_format")


class _StepCopy(NamedTuple):
    """One copy of a tensor in one step, with its shards joined."""

    rows: layouts.TokenRows
    records: list[SavedRecord]


class _Alignment(NamedTuple):
    sides: list[RunTokens]
    pairs: list[SlicePair]


_Copies = dict[TokenBatch, list[_StepCopy]]


class Aligner:
    """Gives the rows of two runs. `by_ids` pairs tokens by their sequences; otherwise the steps are put end to end."""

    def __init__(self, comparer: Comparer, by_ids: bool) -> None:
        self.notes: list[str] = []
        self._comparer = comparer
        self._by_ids = by_ids
        self._alignments: dict[str | None, _Alignment | Exception] = {}  # by `spec_role`: each model has its own
        self._unpaired: list[ResultRow] = []
        self._without_tokens: dict[str, None] = {}

    def rows(self, selection: Selection, track: Track) -> list[ResultRow]:
        for run in self._comparer.runs:
            if self._by_ids and not any(record.name == IDS for record in run.records):
                advice = f'Add dumper.dump("{IDS}", ...) to each step, or try --align steps.'
                raise CannotCompare(f"{run.folder} has no {IDS} to align the tokens by. {advice}")
        tensors: dict[object, list[TensorGroup]] = {}
        for group in groups_of(self._comparer.runs, selection):
            if not (self._by_ids and group.record.name in _DESCRIBE_BATCHES):
                tensors.setdefault(group.key_in_step, []).append(group)
        by_first = {groups[0]: groups for groups in tensors.values()}
        rows = [row for first in track(list(by_first)) for row in self._rows_of(by_first[first])]
        if names := list(self._without_tokens):
            self.notes.append(f"Left out, as they have no row for each token: {first_few(names, 8):.600}.")
        return rows + self._unpaired

    def _rows_of(self, groups: list[TensorGroup]) -> list[ResultRow]:
        a, b = (next((group.sides[side] for group in groups if group.sides[side]), []) for side in (0, 1))
        first = TensorGroup((a or b)[0].step, (a, b))
        if first.record.kind in ("param", "param_grad"):
            self._without_tokens[first.record.name] = None
            return []
        if not (a and b):
            return self._comparer.rows(first)
        try:
            return list(self._compare(groups))
        except (CannotJoin, UnreadableRecord) as error:
            return [ResultRow(first, _ranks(first), unchecked(error))]

    def _compare(self, groups: list[TensorGroup]) -> Iterator[ResultRow]:
        record = groups[0].record
        alignment = self._alignment(record.tags.get("spec_role")) if self._by_ids else None
        sides = [self._copies(groups, side, alignment.sides[side] if alignment else None) for side in (0, 1)]
        if not any(sides):
            self._without_tokens[record.name] = None
            return
        if not all(sides):
            raise CannotJoin(f"in {'B' if sides[0] else 'A'} it has no row for each token (see --dims)")
        if alignment:
            total = _tokens(alignment.pairs)
            pairs = [each for each in alignment.pairs if each.slices[0].batch in sides[0]]
            pairs = [each for each in pairs if each.slices[1].batch in sides[1]]
        else:
            a, b = ([TokenSlice(batch, 0, batch.shape[0]) for batch in side] for side in sides)
            total = max(sum(each.length for each in side) for side in (a, b))
            pairs = list(side_by_side(a, b))
        if not pairs:
            raise CannotJoin("no token has it in both runs")
        count = max(len(copies) for side in sides for copies in side.values())
        shared: TensorGroup | None = None
        for number in range(count):
            chosen = [{batch: each[number * len(each) // count] for batch, each in side.items()} for side in sides]
            row = self._row(chosen, pairs, is_guess=count > 1 or not self._by_ids)
            if _tokens(pairs) < total:
                row.outcome.add_note(f"{_tokens(pairs)} of {total} tokens were compared")
            if row.outcome.status == "differs":  # the report names the ranks of all that differ in one group
                shared = shared or row.group
                row.group = shared
            yield row

    def _alignment(self, role: str | None) -> _Alignment:
        if role not in self._alignments:
            try:
                self._alignments[role] = self._align(role)
            except (CannotJoin, UnreadableRecord) as error:
                self._alignments[role] = error
        found = self._alignments[role]
        if isinstance(found, Exception):
            raise found.with_traceback(None)
        return found

    def _align(self, role: str | None) -> _Alignment:
        sides = [RunTokens(run, role, self._comparer.overrides) for run in self._comparer.runs]
        partners = paired(sides[0].sequences, sides[1].sequences)
        pairs = [pair for a, b in partners for pair in side_by_side(a.slices, b.slices)]
        a, b = (sum(len(each.ids) for each in side.sequences) for side in sides)
        model = f" of the {role:.50} model" if role else ""
        aligned = f"Aligned {plural(_tokens(pairs), 'token')}{model} in {plural(len(partners), 'sequence')}"
        self.notes.append(f"{aligned}; A has {a} tokens, and B has {b}.")
        taken = {sequence for both in partners for sequence in both}
        for side, tokens in enumerate(sides):
            if alone := [sequence for sequence in tokens.sequences if sequence not in taken]:
                self._note_unpaired(side, role, alone)
        return _Alignment(sides, pairs)

    def _note_unpaired(self, side: int, role: str | None, alone: list[TokenSequence]) -> None:
        batch = alone[0].slices[0].batch
        record = SavedRecord(None, IDS, batch.step, batch.ranks[0], 0, {"spec_role": role} if role else {}, {})
        group = TensorGroup(batch.step, ([], [record]) if side else ([record], []))
        note = f"No partner for {plural(len(alone), 'sequence')} of {'AB'[side]}, first in step {batch.step}."
        if cut := [each for each in alone if each.first_position]:
            note += f" The dump lacks the beginning of {len(cut)}, as after a hit in a prefix cache."
        self.notes.append(note)
        self._unpaired.append(ResultRow(group, _ranks(group), Outcome("only_in_b" if side else "only_in_a", note)))

    def _copies(self, groups: list[TensorGroup], side: int, tokens: RunTokens | None) -> _Copies:
        found: _Copies = {}
        for records in (group.sides[side] for group in groups if group.sides[side]):
            shards = RunShards(self._comparer.runs[side], records, self._comparer.overrides)
            step = records[0].step
            batch = None
            for recipe in shards.recipes():
                value = shards.build(recipe)
                if isinstance(value, OnlyStats):
                    raise CannotJoin("statistics cannot be aligned: dump its values")
                if not isinstance(value, Tensor) or value.is_nested:
                    continue
                if tokens:
                    batch = tokens.batch_of(step, recipe.ranks[0])
                    if batch is None:
                        raise CannotJoin(f"rank {recipe.ranks[0]} of {'AB'[side]} has no {IDS} in step {step}")
                    rows = layouts.by_batch(plain(value), shards.dims, batch.shape)
                elif rows := layouts.by_step(plain(value), shards.dims):
                    batch = batch or TokenBatch(step, (len(rows.tensor),), {}, [])
                    if len(rows.tensor) != batch.shape[0]:
                        raise CannotJoin(f"the ranks of {'AB'[side]} have batches of unequal size in step {step}")
                if rows and batch:
                    found.setdefault(batch, []).append(_StepCopy(rows, [shards.records[r] for r in recipe.ranks]))
        return found

    def _row(self, sides: list[dict[TokenBatch, _StepCopy]], pairs: list[SlicePair], is_guess: bool) -> ResultRow:
        """With `is_guess`, other shapes prove nothing: they may be shards, or have their tokens elsewhere."""
        joined = [_joined(side, [pair.slices[number] for pair in pairs]) for number, side in enumerate(sides)]
        a, b = dims.align(joined, [next(iter(side.values())).rows.dims for side in sides])
        if a.shape != b.shape and a.squeeze().shape == b.squeeze().shape:
            b = b.reshape(a.shape)
        if a.shape != b.shape and is_guess:
            raise CannotJoin(f"a token has the shapes {list(a.shape[1:])} and {list(b.shape[1:])} (see --dims)")
        outcome = compare_values(a, b, self._comparer.tolerance)
        pair, within = _locate(pairs, outcome.worst["index"][0] if outcome.worst else 0)
        if outcome.worst:
            outcome.worst["index"][0] = pair.position + within
            outcome.add_note(_describe(pair, within))
        left, right = (side[each.batch].records for side, each in zip(sides, pair.slices, strict=True))
        group = TensorGroup(left[0].step, (left, right))
        return ResultRow(group, _ranks(group), outcome)


def _joined(copies: dict[TokenBatch, _StepCopy], slices: Sequence[TokenSlice]) -> Tensor:
    pieces = [copies[batch].rows.tensor[start : start + length] for batch, start, length in slices]
    shapes = {tuple(size for size in piece.shape[1:] if size != 1) for piece in pieces}
    if len(shapes) > 1 or len({piece.dtype for piece in pieces}) > 1:
        raise CannotJoin("a token's shape or dtype changes from step to step")
    return torch.cat([piece.reshape(len(piece), *pieces[0].shape[1:]) for piece in pieces])


def _locate(pairs: list[SlicePair], row: int) -> tuple[SlicePair, int]:
    for pair in pairs:
        if row < pair.slices[0].length:
            break
        row -= pair.slices[0].length
    return pair, row


def _describe(pair: SlicePair, within: int) -> str:
    a, b = (f"token {each.start + within} of step {each.batch.step}" for each in pair.slices)
    ids = pair.slices[0].batch.fields.get(IDS)
    return f"that is {a} in A, and {b} in B" + (f" (id {ids[pair.slices[0].start + within]})" if ids else "")


def _tokens(pairs: list[SlicePair]) -> int:
    return sum(pair.slices[0].length for pair in pairs)


def _ranks(group: TensorGroup) -> tuple[list[int], list[int]]:
    return sorted(record.rank for record in group.sides[0]), sorted(record.rank for record in group.sides[1])
