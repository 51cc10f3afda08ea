"""Finds the tensor among a model's inputs that says how large its batch is. Use it under `model_reading.unseen()`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from distobs.probe.hooks import model_reading, passive

TOKENS_NAME = "input_ids"
_MOST_ITEMS = 8
_INDEX_TYPES = (torch.int64, torch.int32)
_is_nested = vars(torch._C.TensorBase)["is_nested"].__get__

Shape = tuple[int, ...]


class MainInput(NamedTuple):
    tensor: Any
    is_named: bool  # it is called `input_ids`

    @property
    def has_indexes(self) -> bool:
        return model_reading.dtype(self.tensor) in _INDEX_TYPES


def _is_batch(value: Any, least_dimensions: int) -> bool:
    is_tensor = passive.is_a(value, torch.Tensor) and not _is_nested(value)
    return is_tensor and model_reading.dimensions(value) >= least_dimensions


def main_input(inputs: Any, depth: int = 4) -> MainInput | None:
    """`input_ids`, or else the first tensor with two dimensions or more."""
    if _is_batch(inputs, 2):
        return MainInput(inputs, is_named=False)
    if not depth:
        return None
    named = passive.entries(inputs).get(TOKENS_NAME)
    if _is_batch(named, 1):
        return MainInput(named, is_named=True)
    for count, item in enumerate(passive.contents(inputs)):
        if count == _MOST_ITEMS:
            break
        if found := main_input(item, depth - 1):
            return found
    return None


def of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> MainInput | None:
    return main_input((kwargs, args) if TOKENS_NAME in kwargs else (args, kwargs))
