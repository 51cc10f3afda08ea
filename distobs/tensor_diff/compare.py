"""Goes through two runs, or the ranks of one, a tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from distobs.tensor_diff import dims
from distobs.tensor_diff.files import UnreadableRecord
from distobs.tensor_diff.matching import TensorGroup
from distobs.tensor_diff.measure import Outcome, Tolerance
from distobs.tensor_diff.placements import CannotJoin, Recipe
from distobs.tensor_diff.runs import DumpRun
from distobs.tensor_diff.values import compare_values
from distobs.tensor_diff.whole_tensors import Overrides, RunShards, alone, implied_split


@dataclass(slots=True)
class ResultRow:
    group: TensorGroup
    ranks: tuple[list[int], list[int]]
    outcome: Outcome


@dataclass
class Comparer:
    """Gives a row for each comparison, and counts the tensors that it leaves out."""

    runs: Sequence[DumpRun]
    tolerance: Tolerance
    overrides: Overrides
    without_data: int = 0  # no run kept either the value or statistics
    without_replica: int = 0

    def rows(self, group: TensorGroup) -> list[ResultRow]:
        if all(record.file is None and record.stats is None for side in group.sides for record in side):
            self.without_data += 1
            return []
        ranks = [record.rank for record in group.sides[0]], [record.rank for record in group.sides[1]]
        try:
            if len(self.runs) == 1:
                return self._across_ranks(group)
            if not all(ranks):
                return [ResultRow(group, ranks, Outcome("only_in_a" if ranks[0] else "only_in_b"))]
            return list(self._across_runs(group))
        except (CannotJoin, UnreadableRecord) as error:
            return [ResultRow(group, ranks, unchecked(error))]

    def _across_runs(self, group: TensorGroup) -> Iterator[ResultRow]:
        a, b = (RunShards(run, side, self.overrides) for run, side in zip(self.runs, group.sides, strict=True))
        same_world = a.world_size == b.world_size and (a.world_size is not None or a.records.keys() == b.records.keys())
        alike = same_world and a.layout == b.layout
        # Partial sums may be spread in any way, so only their totals must agree.
        must_sum = a.is_partial and all(records[0].file for records in group.sides)
        if implied := implied_split([a, b]):
            yield from (_as_implied(row, implied.dim) for row in self._copy_by_copy(group, [a, b], *implied.recipes))
        elif alike and not must_sum and (a.records.keys() & b.records.keys()):
            yield from self._rank_by_rank(group, a, b)
        else:
            yield from self._copy_by_copy(group, [a, b], a.recipes(), b.recipes())

    def _copy_by_copy(
        self, group: TensorGroup, sides: list[RunShards], left: list[Recipe], right: list[Recipe]
    ) -> Iterator[ResultRow]:
        if not (left and right):
            raise CannotJoin("the ranks that dumped it are not on its mesh")
        count = max(len(left), len(right))
        for number in range(count):
            pair = left[number * len(left) // count], right[number * len(right) // count]
            yield self._row(group, sides, pair)
            for side, recipes, recipe in zip(sides, (left, right), pair, strict=True):
                if len(recipes) == count:
                    side.release(recipe)

    def _rank_by_rank(self, group: TensorGroup, a: RunShards, b: RunShards) -> Iterator[ResultRow]:
        for rank in sorted(a.records.keys() & b.records.keys()):
            recipe = alone(rank)
            row = self._row(group, (a, b), (recipe, recipe))
            if row.outcome.worst and a.layout and len(a.records) > 1:
                row.outcome.add_note("the index is within the rank's own part")
            yield row
            a.release(recipe)
            b.release(recipe)
        if only_a := sorted(a.records.keys() - b.records.keys()):
            yield ResultRow(group, (only_a, []), Outcome("only_in_a"))
        if only_b := sorted(b.records.keys() - a.records.keys()):
            yield ResultRow(group, ([], only_b), Outcome("only_in_b"))

    def _across_ranks(self, group: TensorGroup) -> list[ResultRow]:
        side = RunShards(self.runs[0], group.sides[0], self.overrides) if len(group.sides[0]) > 1 else None
        recipes = side.recipes() if side else []
        if side is None or len(recipes) < 2:
            self.without_replica += 1
            return []

        def against(reference: Recipe) -> list[ResultRow]:
            rows = []
            for recipe in recipes:
                if recipe is not reference:
                    rows.append(self._row(group, (side, side), (reference, recipe)))
                    side.release(recipe)
            return rows

        def failures(rows: list[ResultRow]) -> list[ResultRow]:
            return [row for row in rows if row.outcome.status in ("differs", "unchecked")]

        rows = against(recipes[0])
        failed = failures(rows)
        if len(recipes) > 2 and 2 * len(failed) > len(recipes):  # the first may be the odd one
            other = next(recipe for recipe in recipes if recipe.ranks == failed[-1].ranks[1])
            return min(rows, against(other), key=lambda rows: len(failures(rows)))
        return rows

    def _row(self, group: TensorGroup, sides: Sequence[RunShards], recipes: Sequence[Recipe]) -> ResultRow:
        ranks = sorted(recipes[0].ranks), sorted(recipes[1].ranks)
        try:
            values = [side.build(recipe) for side, recipe in zip(sides, recipes, strict=True)]
            named = sides[0].dims_text != sides[1].dims_text and all(isinstance(value, Tensor) for value in values)
            aligned = dims.align(values, [side.dims for side in sides]) if named else values
        except (CannotJoin, UnreadableRecord) as error:
            return ResultRow(group, ranks, unchecked(error))
        outcome = compare_values(aligned[0], aligned[1], self.tolerance)
        if outcome.status == "differs" and outcome.worst and isinstance(values[0], Tensor):
            which = 1 if len(ranks[1]) > 1 else 0
            owners = sides[which].owners(recipes[which])
            if owners is not None:
                values[which] = owners
                owners = dims.align(values, [side.dims for side in sides])[which] if named else owners
                index = outcome.worst["index"][: aligned[0].ndim]  # a complex number adds one
                outcome.worst["rank"] = int(owners.reshape(aligned[0].shape)[tuple(index)])
        return ResultRow(group, ranks, outcome)


def _as_implied(row: ResultRow, dim: int) -> ResultRow:
    """If they agree, the shapes were read rightly. If not, the shards may as well be interleaved."""
    row.outcome.add_note(f"joined along dimension {dim}, as the shapes imply")
    if row.outcome.status == "differs" and len(set(row.outcome.non_finite or ())) < 2:
        row.outcome.status = "unchecked"
        row.outcome.add_note("it then differs, but nothing says how it is sharded (see --dims)")
    return row


def unchecked(error: Exception) -> Outcome:
    note = f"a file cannot be read: {error}" if isinstance(error, UnreadableRecord) else str(error)
    return Outcome("unchecked", note)
