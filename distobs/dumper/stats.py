"""A tensor's statistics, computed where the tensor is and without reading anything back."""

from __future__ import annotations

import functools
import hashlib
import math
from typing import NamedTuple

import torch

from distobs.model.dump_format import TensorStats, without_baseless_norm

# The hash is part of the format. Each row of 32-bit words is multiplied by fixed 64-bit keys and summed, which
# every device does exactly and in any order; the host digests the sums.
_ROW_WORDS = 1 << 16
# Temporary tensors stay in the CPU's cache; on a GPU they stay small while the kernels stay few.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 23
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


class Measured(NamedTuple):
    """`numbers` are int64: four for each chunk, as `_summary` gives them, and then the sums for the hash."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: int
    numbers: torch.Tensor

    def stats(self) -> TensorStats:
        """Waits for the device, unless `numbers` have been copied to the host."""
        stats = _outline(list(self.shape), self.dtype)
        whole = self.numbers.tolist()
        real = self.numbers.view(torch.float64).tolist()
        end = 4 * self.chunks
        stats["hash"] = hashlib.blake2b(repr((math.prod(self.shape), whole[end:])).encode(), digest_size=8).hexdigest()
        if self.chunks or 0 in self.shape:
            stats["non_finite"] = sum(whole[3:end:4])
            stats["norm"] = _finite(math.hypot(*real[2:end:4]))
        if self.chunks and not self.dtype.is_complex:
            extremes = whole if self.dtype in _INTEGERS else real
            stats["min"] = _finite(min(extremes[0:end:4]))
            stats["max"] = _finite(max(extremes[1:end:4]))
        return without_baseless_norm(stats)


def stats_of(value: object) -> TensorStats | None:
    """Of a tensor or a number; None for anything else."""
    if type(value) in (bool, int, float):
        value = torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device="cpu")
    if not isinstance(value, torch.Tensor):
        return None
    if not is_dense(value):
        return _outline(None if value.is_nested else list(value.shape), value.dtype)
    return measure(value, may_read=value.is_cpu).stats()


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are simply in its memory."""
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return not special and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def measure(tensor: torch.Tensor, may_read: bool) -> Measured:
    """Computes on the tensor's device. With `may_read`, which is for the CPU, it looks at a result to save work."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    size = _CPU_CHUNK if may_read else _DEVICE_CHUNK
    chunks = flat.split(size) if flat.numel() and _has_numbers(flat.dtype) else ()
    parts = [_summary(chunk, may_read) for chunk in chunks] + _row_sums(flat, size)
    return Measured(tensor.shape, tensor.dtype, len(chunks), torch.cat(parts))


def _has_numbers(dtype: torch.dtype) -> bool:
    packed = str(dtype).endswith("_x2")
    return dtype in (*_INTEGERS, torch.uint64) or dtype.is_complex or (dtype.is_floating_point and not packed)


def _summary(chunk: torch.Tensor, may_read: bool) -> torch.Tensor:
    """Minimum, maximum, norm and the count of non-finite values; floats as their bits."""
    values = chunk.to(torch.complex128).abs() if chunk.is_complex() else chunk.double()
    none = values.new_zeros(())
    if chunk.dtype in _INTEGERS:
        norm = torch.dot(values, values).sqrt()
        return torch.stack([*chunk.long().aminmax(), norm.view(torch.int64), none.long()])
    if may_read:
        squares = torch.dot(values, values)
        if 1e-200 < squares.item() < math.inf:
            return torch.stack([*values.aminmax(), squares.sqrt(), none]).view(torch.int64)
    low = values.nan_to_num(math.inf, math.inf, math.inf).min()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).max()
    scale = torch.maximum(low.abs(), high.abs()).clamp(1e-300, 1e300)  # squares of float64 could overflow
    norm = torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0).div_(scale)) * scale
    non_finite = values.numel() - values.isfinite().sum()
    return torch.cat([torch.stack([low, high, norm]).view(torch.int64), non_finite[None]])


def _row_sums(flat: torch.Tensor, chunk_words: int) -> list[torch.Tensor]:
    if not flat.numel():
        return [flat.new_zeros(1, dtype=torch.int64)]
    octets = flat.view(torch.uint8)
    keys = _cpu_keys(flat.device) if flat.is_cpu else _keys(flat.device)
    if octets.storage_offset() % 4:
        octets = octets.clone()
    end = octets.numel() // 4 * 4
    words = octets[:end].view(torch.int32)
    full = words.numel() // _ROW_WORDS * _ROW_WORDS
    pieces = [chunk.view(-1, _ROW_WORDS) for chunk in words[:full].split(chunk_words)] if full else []
    pieces += [rest[None] for rest in (words[full:], octets[end:]) if rest.numel()]
    return [piece.long().mul_(keys[: piece.shape[1]]).sum(1) for piece in pieces]


def _keys(device: torch.device) -> torch.Tensor:
    """Made on the device, since copying them there would wait for it, and anew, since streams may differ."""
    keys = torch.arange(1, _ROW_WORDS + 1, dtype=torch.int64, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        keys *= multiplier
        keys ^= keys >> 29
    return keys.bitwise_or_(1)


_cpu_keys = functools.cache(_keys)


def _outline(shape: list[int] | None, dtype: torch.dtype) -> TensorStats:
    return TensorStats(shape=shape, dtype=dtype_name(dtype), norm=None, min=None, max=None, non_finite=None, hash=None)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
