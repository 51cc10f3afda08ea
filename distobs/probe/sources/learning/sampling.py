"""Picks a few values from a few tensors. Use it under `model_reading.unseen()`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distobs.probe.hooks.readback import readable

SAMPLED_PARAMETERS = 12
SAMPLED_VALUES = 32


class SampledValues(NamedTuple):
    values: torch.Tensor
    counts: list[int]  # how many are from each tensor


def spread(items: Sequence[Any], most: int) -> list[Any]:
    return list(items) if len(items) <= most else [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def with_values(value: Any) -> torch.Tensor | None:
    """As `readable`, if there is something to read. FSDP frees the storage of a parameter that it has resharded."""
    tensor = readable(value)
    if tensor is None or not tensor.untyped_storage().nbytes() or tensor.element_size() < 2:
        return None
    return tensor


def evenly_spaced(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A view. The spacing is odd, so that it does not keep to one column."""
    length = tensor.numel() if tensor.is_contiguous() else tensor.size(-1)
    stride = 1 if tensor.is_contiguous() else tensor.stride(-1)
    spacing = max(1, length // most) | 1
    return tensor.detach().as_strided((min(most, math.ceil(length / spacing)),), (spacing * stride,))


def sample(tensors: list[Any]) -> SampledValues | None:
    """A few evenly spaced values of each tensor."""
    pieces = [None if each is None else evenly_spaced(each, SAMPLED_VALUES) for each in map(with_values, tensors)]
    present = [piece for piece in pieces if piece is not None]
    if not present or any(piece.device != present[0].device for piece in present):
        return None
    with torch._C._DisableAutocast():
        return SampledValues(torch.cat(present), [0 if piece is None else piece.numel() for piece in pieces])


def values_of(tensors: list[Any], most: int = SAMPLED_PARAMETERS) -> torch.Tensor | None:
    """A sample of at most this many of the tensors."""
    sampled = sample(spread(tensors, most))
    return None if sampled is None else sampled.values
