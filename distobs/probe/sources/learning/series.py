"""Writes each loss and gradient norm to a ring of cells, from which the agent learns their ranges."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch

from distobs.probe.hooks import interrupts
from distobs.probe.shm.recorder import recorder
from distobs.protocol.layout import ENTRY_CELLS, LEARNING_RATE, RING_ENTRIES
from distobs.protocol.learning import LARGEST_VALUE

_FLOAT = torch.float32
_float_at = ctypes.c_float.from_address


def cut_off(value: float) -> float:
    return max(-LARGEST_VALUE, min(value, LARGEST_VALUE))


def append(ring: int, step: int, value: float) -> None:
    """`ring` is its first cell, which counts the entries. The measured hot path."""
    if not -LARGEST_VALUE < value < LARGEST_VALUE:
        if not math.isfinite(value):
            return
        value = cut_off(value)
    cells = recorder.cells
    count = int(cells[ring])
    entry = ring + 1 + count % RING_ENTRIES * ENTRY_CELLS
    cells[entry] = step
    cells[entry + 1] = value
    cells[entry + 2] = cells[LEARNING_RATE]
    cells[ring] = count + 1


def from_memory(tensor: Any) -> float | None:
    """A plain float32 scalar on the CPU. `item` goes through the dispatcher, at several times the cost."""
    if type(tensor) is not torch.Tensor or tensor.dtype is not _FLOAT or not tensor.is_cpu or tensor.numel() != 1:
        return None
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:  # it has no storage, as under torch.func
        interrupts.pass_on(error)
        return None
    return _float_at(address).value if address else None
