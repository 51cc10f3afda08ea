"""Reads a batch's tensors and a loader's sampler, running none of the script's code and none of torch's operators."""

from __future__ import annotations

import ctypes
import math
import zlib
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from distobs.probe.hooks import interrupts, model_reading, passive
from distobs.protocol.learning import SamplerKind

MOST_TENSORS = 8
PIECES = 16
PIECE_BYTES = 1024
_MOST_ITEMS = 16
_MOST_WRAPPERS = 4

Shape = tuple[int, ...]


class Sampling(NamedTuple):
    kind: SamplerKind
    distributed: Any = None  # the DistributedSampler
    is_torchs: bool = False  # only torch's own code lies between its seed and the batches


def tensors_in(batch: Any, depth: int = 4) -> list[torch.Tensor]:
    """The first few plain ones. Call it, and the next two, under `model_reading.unseen()`."""
    if type(batch) is torch.Tensor:
        return [batch] if batch.layout == torch.strided and not batch.is_nested else []
    found: list[torch.Tensor] = []
    for count, item in enumerate(passive.contents(batch) if depth else ()):
        if count == _MOST_ITEMS or len(found) >= MOST_TENSORS:
            break
        found += tensors_in(item, depth - 1)
    return found[:MOST_TENSORS]


def shapes_in(batch: Any) -> list[Shape]:
    return [tuple(model_reading.shape(tensor)) for tensor in tensors_in(batch) if tensor.dim()]


def checksum(batch: Any) -> int | None:
    """None if it has no tensor that can be read. Of a large one, pieces from end to end count: much may be padding."""
    total = None
    for tensor in tensors_in(batch):
        if not tensor.is_cpu or not tensor.numel():
            continue
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size()
        try:
            address = tensor.data_ptr()
            stored = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
        except RuntimeError as error:  # it has no storage
            interrupts.pass_on(error)
            continue
        if not address or size > stored:
            continue
        if size <= PIECES * PIECE_BYTES:
            total = zlib.crc32(ctypes.string_at(address, size), total or 0)
            continue
        for piece in range(PIECES):
            offset = piece * (size - PIECE_BYTES) // (PIECES - 1)
            total = zlib.crc32(ctypes.string_at(address + offset, PIECE_BYTES), total or 0)
    return total


def is_altered(inputs: list[Shape], loaded: list[Shape]) -> bool:
    """Whether a model's inputs are at most half of the batch's samples or sequence, or far more than the batch holds.

    A batch of indices into each rank's own data is of the second kind.
    """
    if not inputs or not loaded:
        return False
    given = max(inputs, key=_elements)
    if _elements(given) in map(_elements, loaded):
        return False
    largest = max(loaded, key=_elements)
    if _is_half(given[0], largest[0]) or _is_half(_elements(largest), _elements(given)):
        return True
    return any(len(whole) == len(given) and any(map(_is_half, given, whole)) for whole in loaded)


def _elements(shape: Shape) -> int:
    return math.prod(shape)


def _is_half(part: int, whole: int) -> bool:
    return part < whole and part <= (whole + 1) // 2


def sampling_of(iterator: dict[str, Any]) -> Sampling:
    """From the fields of a loader's iterator."""
    if passive.is_a(iterator.get("_dataset"), IterableDataset):
        return Sampling("iterable")
    outermost = iterator.get("_index_sampler")
    sampler = outermost
    for depth in range(_MOST_WRAPPERS):
        if passive.is_a(sampler, DistributedSampler):
            is_direct = depth == 0 or (depth == 1 and type(outermost) is BatchSampler)
            is_torchs = is_direct and passive.stored(sampler, "__iter__") is DistributedSampler.__iter__
            return Sampling("distributed", sampler, is_torchs)
        own = passive.fields(sampler)
        if depth <= 1 and type(sampler) in (RandomSampler, SequentialSampler) and type(outermost) is BatchSampler:
            return Sampling("shuffled" if type(sampler) is RandomSampler else "sequential")
        sampler = own["batch_sampler"] if "batch_sampler" in own else own.get("sampler")
    return Sampling("other")
