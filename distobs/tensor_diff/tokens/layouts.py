"""Finds the tokens in a tensor, and makes them its first dimension."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from distobs.tensor_diff.dims import Dims

_TOKENS = ("t",)


class TokenRows(NamedTuple):
    tensor: Tensor  # a row for each token
    dims: Dims | None


def by_batch(tensor: Tensor, dims: Dims | None, shape: tuple[int, ...]) -> TokenRows | None:
    """In the order of the flattened `input_ids`, which have that shape. None if it has no row for each of them."""
    count = math.prod(shape)
    if dims and len(dims.names) == tensor.ndim:
        for wanted in ([_TOKENS], [("b", "s")], [("b",), ("s",)], [("s",)]):
            if all(name in dims.names for name in wanted):
                rows = _in_front(tensor, [dims.names.index(name) for name in wanted], dims)
                return rows if len(rows.tensor) == count else None
        return None
    rows_and_columns = shape if len(shape) == 2 else (1, count)
    for places in ([0, 1], [1, 0]):
        if tensor.ndim >= 2 and tuple(tensor.shape[place] for place in places) == rows_and_columns:
            return _in_front(tensor, places, None)
    return TokenRows(tensor, None) if tensor.shape[:1] == (count,) else None


def by_step(tensor: Tensor, dims: Dims | None) -> TokenRows | None:
    """Along the dimension `t` or `s`, or else the first."""
    if not tensor.ndim:
        return None
    if not dims or len(dims.names) != tensor.ndim:
        return TokenRows(tensor, None)
    return _in_front(
        tensor, [next((dims.names.index(name) for name in (_TOKENS, ("s",)) if name in dims.names), 0)], dims
    )


def _in_front(tensor: Tensor, places: list[int], dims: Dims | None) -> TokenRows:
    rows = tensor.movedim(places, list(range(len(places)))).flatten(0, len(places) - 1)
    if dims is None:
        return TokenRows(rows, None)
    others = [name for place, name in enumerate(dims.names) if place not in places]
    return TokenRows(rows, dims._replace(names=(_TOKENS, *others), splits=()))
