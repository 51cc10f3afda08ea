"""Puts a DTensor together again from its local shards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distobs.model.dump_format import ShardPlace

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
MAX_ELEMENTS = 1 << 36


class CannotJoin(Exception):
    """The shards do not make a tensor. The message says why."""


class Recipe(NamedTuple):
    """How one whole tensor is made from the records of some ranks."""

    ranks: list[int]
    join: Callable[[Sequence[Tensor]], Tensor]  # takes their tensors, in the order of `ranks`
    shape: Callable[[Sequence[list[int]]], list[int]]
    reduces: bool = False


def reduce(pieces: Sequence[Tensor], operation: str) -> Tensor:
    dtype = pieces[0].dtype
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    total = functools.reduce(_REDUCTIONS[operation], (piece.to(wide) for piece in pieces))
    return (total / len(pieces) if operation == "avg" else total).to(dtype)


def recipes(shard: ShardPlace) -> list[Recipe]:
    """One for each replica of the tensor on its mesh."""
    try:
        mesh = torch.tensor(shard["mesh"], dtype=torch.int64)
        shape = [int(size) for size in shard["global_shape"]]
        placements = [str(each).split(":") for each in shard["placements"]]
        if len(placements) != mesh.ndim or not mesh.numel() or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise ValueError
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise CannotJoin("the description of its shards is damaged") from None
    for kind, *arguments in placements:
        numbers = len(arguments) if all(each.lstrip("-").isdecimal() and len(each) < 7 for each in arguments) else None
        known = {"replicate": 0, "shard": 1, "strided_shard": 2}.get(kind, -1) == numbers
        if not (known or (kind == "partial" and len(arguments) == 1 and arguments[0] in _REDUCTIONS)):
            raise CannotJoin(f"the placement {':'.join([kind, *arguments]):.60} is not known")
    copies = [axis for axis, (kind, *_) in enumerate(placements) if kind == "replicate"]
    split = [axis for axis in range(mesh.ndim) if axis not in copies]
    steps = [(placements[axis], mesh.shape[axis]) for axis in split]
    rows = mesh.permute(*copies, *split).reshape(-1, math.prod(count for _, count in steps)).tolist()
    reduces = any(placement[0] == "partial" and count > 1 for placement, count in steps)
    return [Recipe(ranks, lambda pieces: _join(pieces, steps, shape), lambda _: shape, reduces) for ranks in rows]


def _join(pieces: Sequence[Tensor], steps: list[tuple[list[str], int]], shape: list[int]) -> Tensor:
    """Undoes the placements, which torch applies from left to right."""
    if not steps:
        if list(pieces[0].shape) == shape:
            return pieces[0]
        if not pieces[0].numel() and not math.prod(shape):  # an empty shard may have any shape
            return pieces[0].reshape(shape)
        raise CannotJoin(f"a shard has the shape {list(pieces[0].shape)}, where its placements give {shape}")
    ((kind, *arguments), count), *rest = steps
    each = len(pieces) // count
    parts = [pieces[number * each : (number + 1) * each] for number in range(count)]
    if kind == "partial":
        return reduce([_join(part, rest, shape) for part in parts], arguments[0])
    dim = int(arguments[0]) % len(shape)
    strides = _chunks(shape[dim], int(arguments[1]) if kind == "strided_shard" else 1)
    sizes = [_chunks(stride, count) for stride in strides]
    cut = []
    for number, part in enumerate(parts):
        own = [row[number] for row in sizes]
        cut.append(_join(part, rest, [*shape[:dim], sum(own), *shape[dim + 1 :]]).split(own, dim))
    return torch.cat([chunk for stride in zip(*cut, strict=True) for chunk in stride], dim)


def _chunks(length: int, count: int) -> list[int]:
    """The sizes that torch.chunk gives, with zeros for the chunks that it leaves out."""
    size = -(-length // count)
    return [max(0, min(size, length - number * size)) for number in range(count)]
