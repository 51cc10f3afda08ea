"""One run's records of one tensor, seen as whole tensors: one for each copy that its ranks hold."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distobs.model.dump_format import TensorStats
from distobs.model.ranks import name_ranks
from distobs.tensor_diff import dims as sglang_dims
from distobs.tensor_diff import files, placements
from distobs.tensor_diff.files import Contents, UnreadableRecord
from distobs.tensor_diff.measure import plain
from distobs.tensor_diff.placements import CannotJoin, Recipe
from distobs.tensor_diff.runs import DumpRun, SavedRecord
from distobs.tensor_diff.values import OnlyStats

Overrides = Sequence[tuple[re.Pattern[str], str]]


def alone(rank: int) -> Recipe:
    return Recipe([rank], lambda pieces: pieces[0], lambda shapes: shapes[0])


class RunShards:
    """One run's records of a tensor. It loads each when it is first needed, and keeps it until it is released."""

    def __init__(self, run: DumpRun, records: list[SavedRecord], overrides: Overrides) -> None:
        self.run = run
        self.records = {record.rank: record for record in records}
        self._loaded: dict[int, Contents] = {}
        override = next((text for pattern, text in overrides if pattern.fullmatch(records[0].name)), None)
        self.meta = next(filter(None, map(self._meta_if_readable, self.records)), {})
        text = override or self.meta.get("dims")
        self.dims_text = text if isinstance(text, str) else None
        self.shard = files.ours(self.meta).get("shard")
        size = self.meta.get("world_size")
        self.world_size = size if isinstance(size, int) else run.world_size

    @property
    def dims(self) -> sglang_dims.Dims | None:
        return sglang_dims.parse(self.dims_text) if self.dims_text else None

    @property
    def layout(self) -> object:
        """Where two sides have the same, each rank holds the same part of the tensor in both."""
        if isinstance(self.shard, dict):
            return [self.shard.get(key) for key in ("global_shape", "mesh", "placements")]
        if self.dims_text and "[" in self.dims_text:
            sizes = {axis: size for axis, (_, size) in sglang_dims.coordinates(self.meta).items() if size > 1}
            return (self.dims_text, sizes, self.world_size)
        return None

    @property
    def is_partial(self) -> bool:
        return "partial" in str(self.shard.get("placements") if isinstance(self.shard, dict) else self.dims_text)

    def contents(self, rank: int) -> Contents:
        if rank not in self._loaded:
            record = self.records[rank]
            if record.file in self.run.unreadable:
                raise UnreadableRecord(self.run.unreadable[record.file])
            value, meta = self.run.load(record)
            self._loaded[rank] = Contents(OnlyStats(record.stats) if record.file is None else value, meta)
        return self._loaded[rank]

    def _meta_if_readable(self, rank: int) -> dict[str, Any] | None:
        try:
            return self.contents(rank).meta or {"world_size": None}
        except UnreadableRecord:
            return None

    def release(self, recipe: Recipe) -> None:
        for rank in recipe.ranks:
            self._loaded.pop(rank, None)

    def recipes(self) -> list[Recipe]:
        if self.shard is not None:
            return self._on_meshes()
        dims = self.dims
        if dims is None or (len(self.records) == 1 and self.world_size == 1):
            return [alone(rank) for rank in self.records]
        places = {rank: sglang_dims.coordinates(self.contents(rank).meta) for rank in self.records}
        values = {rank: self.contents(rank).value for rank in self.records}
        empty = {rank for rank, value in values.items() if isinstance(value, Tensor) and not value.numel()}
        return sglang_dims.recipes(dims, places, empty, self.world_size or max(self.records) + 1)

    def _on_meshes(self) -> list[Recipe]:
        found: list[Recipe] = []
        covered: set[int] = set()
        for rank in self.records:
            if rank not in covered:
                shard = files.ours(self.contents(rank).meta).get("shard")
                on_mesh = placements.recipes(shard) if shard is not None else [alone(rank)]
                found += [recipe for recipe in on_mesh if not covered.intersection(recipe.ranks)]
                covered.update(each for recipe in on_mesh for each in recipe.ranks)
        return [recipe for recipe in found if any(rank in self.records for rank in recipe.ranks)]

    def shape(self, rank: int) -> list[int] | None:
        value = self.contents(rank).value
        if isinstance(value, OnlyStats):
            return value.stats["shape"] if value.stats else None
        return list(value.shape) if isinstance(value, Tensor) else None

    def build(self, recipe: Recipe) -> Any:
        if missing := [rank for rank in recipe.ranks if rank not in self.records]:
            raise CannotJoin(f"{name_ranks(missing)} did not dump its shard")
        pieces = [self.contents(rank).value for rank in recipe.ranks]
        if len(pieces) == 1:
            return pieces[0]
        try:
            if all(isinstance(piece, Tensor) for piece in pieces):
                return recipe.join([plain(piece) for piece in pieces])
            if all(isinstance(piece, OnlyStats) and piece.stats for piece in pieces):
                return _joined_stats([piece.stats for piece in pieces], recipe)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            raise CannotJoin(f"its shards do not fit together: {str(error).partition(chr(10))[0]:.120}") from None
        raise CannotJoin("not all of its shards are tensors")

    def owners(self, recipe: Recipe) -> Tensor | None:
        """A tensor of the whole's shape that holds the rank of each element."""
        if recipe.reduces or len(recipe.ranks) == 1:
            return None
        ranks = [torch.tensor(rank, dtype=torch.int32).expand(self.shape(rank) or []) for rank in recipe.ranks]
        return recipe.join(ranks)


def _joined_stats(parts: list[dict[str, Any]], recipe: Recipe) -> OnlyStats:
    if recipe.reduces:
        raise CannotJoin("partial sums cannot be added up from their statistics")

    def figures(key: str) -> list[Any]:
        return [part[key] for part in parts if part.get(key) is not None]

    joined: TensorStats = {
        "shape": recipe.shape([part["shape"] for part in parts]),
        "dtype": str(parts[0].get("dtype")),
        "norm": math.hypot(*figures("norm")) if figures("norm") else None,
        "min": min(figures("min"), default=None),
        "max": max(figures("max"), default=None),
        "non_finite": sum(figures("non_finite")) if figures("non_finite") else None,
    }
    return OnlyStats(joined)


class ImpliedSplit(NamedTuple):
    dim: int
    recipes: list[list[Recipe]]  # of each side


def implied_split(sides: Sequence[RunShards]) -> ImpliedSplit | None:
    """For shards that nothing describes: the one dimension along which they add up to the other run's shape."""
    if any(side.layout for side in sides) or all(len(side.records) == 1 for side in sides):
        return None
    try:
        a, b = (side.shape(next(iter(side.records))) or [] for side in sides)
        unequal = [dim for dim, sizes in enumerate(zip(a, b, strict=False)) if sizes[0] != sizes[1]]
        if len(a) != len(b) or len(unequal) != 1:
            return None
        shapes = [[side.shape(rank) or [] for rank in side.records] for side in sides]
    except UnreadableRecord:
        return None
    if any(len(shape) != len(a) for side in shapes for shape in side):
        return None
    dim = unequal[0]
    lengths = [[shape[dim] for shape in side] for side in shapes]
    length = min(map(sum, lengths))
    whole = [*a[:dim], length, *a[dim + 1 :]]
    recipes = []
    for side, own in zip(sides, lengths, strict=True):
        if sum(own) == length:
            recipes.append([Recipe(list(side.records), lambda pieces: torch.cat(list(pieces), dim), lambda _: whole)])
        elif set(own) == {length}:
            recipes.append([alone(rank) for rank in side.records])
        else:
            return None
    return ImpliedSplit(dim, recipes)
