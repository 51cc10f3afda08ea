"""How far apart two tensors are, and whether that is within tolerance."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IDENTICAL, CLOSE, DIFFERS, UNCHECKED = "identical", "close", "differs", "unchecked"
# Relative and absolute. Whatever is not a floating-point number must be equal.
_TOLERANCES = {
    "float64": (1e-10, 1e-15),
    "complex128": (1e-10, 1e-15),
    "float32": (5e-5, 1e-8),
    "complex64": (5e-5, 1e-8),
    "float16": (4e-3, 2e-7),
    "complex32": (4e-3, 2e-7),
    "bfloat16": (2e-2, 2e-7),
    "float8_e4m3fn": (0.125, 2e-7),
    "float8_e4m3fnuz": (0.125, 2e-7),
    "float8_e5m2": (0.25, 2e-7),
    "float8_e5m2fnuz": (0.25, 2e-7),
}
_BLOCK = 1 << 18  # elements: a few of these fit in the cache
_ROW = 256
_MASK = -1e4  # attention masks begin here, and say nothing of a tensor's scale
_FITS_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None

    def of(self, *dtypes: str) -> tuple[float, float]:
        """What the user set, or else the default of the coarsest dtype."""
        rtol, atol = max(_TOLERANCES.get(dtype, (0.0, 0.0)) for dtype in dtypes)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


@dataclass(slots=True)
class Outcome:
    status: str
    note: str | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    worst: dict[str, Any] | None = None
    non_finite: tuple[int, int] | None = None
    shapes: tuple[list[int], list[int]] | None = None
    dtypes: tuple[str, str] | None = None
    rtol: float | None = None
    atol: float | None = None

    def add_note(self, note: str | None) -> None:
        self.note = "; ".join(filter(None, [self.note, note])) or None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def plain(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def compare_tensors(a: Tensor, b: Tensor, tolerance: Tolerance) -> Outcome:
    dtypes = dtype_name(a.dtype), dtype_name(b.dtype)
    rtol, atol = tolerance.of(*dtypes)
    result = Outcome(DIFFERS, shapes=(list(a.shape), list(b.shape)), dtypes=dtypes, rtol=rtol, atol=atol)
    if a.shape != b.shape and _without_leading_ones(a.shape) != _without_leading_ones(b.shape):
        result.note = f"the shapes differ: {list(a.shape)} and {list(b.shape)}"
        return result
    a, b = plain(a), plain(b)
    if a.is_complex() or b.is_complex():
        a, b = (torch.view_as_real(each if each.is_complex() else each.to(torch.complex128)) for each in (a, b))
    x, y = a.reshape(-1).contiguous(), b.reshape(-1).contiguous()
    if x.dtype == y.dtype and _same_bits(x, y):
        count = count_non_finite(x)
        result.status, result.non_finite = IDENTICAL, (count, count)
        result.max_abs, result.max_rel, result.cosine = 0.0, 0.0, 1.0
        return result
    if dtypes[0] != dtypes[1]:
        result.note = f"{dtypes[0]} against {dtypes[1]}"
    if not x.numel():
        result.status = CLOSE
        return result
    worst = _measure(x, y, result, rtol, atol)
    if not (rtol or atol or result.max_abs or x.is_floating_point() or y.is_floating_point()):
        unequal = x.long() != y.long()  # float64 cannot tell all integers apart
        if unequal.any():
            worst = int(unequal.to(torch.uint8).argmax())
            result.status, result.max_abs = DIFFERS, float(abs(x[worst].item() - y[worst].item()))
    result.worst = {"index": _unravel(worst, a.shape), "a": x[worst].item(), "b": y[worst].item()}
    return result


def count_non_finite(flat: Tensor) -> int:
    if not flat.is_floating_point() or (flat.element_size() > 1 and math.isfinite(flat.sum().item())):
        return 0
    return sum(block.numel() - int(block.isfinite().sum()) for block in _blocks(flat, torch.float64))


def _without_leading_ones(shape: torch.Size) -> list[int]:
    return list(shape[next((place for place, size in enumerate(shape) if size != 1), len(shape)) :])


def _unravel(position: int, shape: torch.Size) -> list[int]:
    index = []
    for size in reversed(shape):
        position, within = divmod(position, size)
        index.append(within)
    return index[::-1]


def _same_bits(x: Tensor, y: Tensor) -> bool:
    size = x.element_size()
    if x.numel() <= 1:  # whose strides may be anything
        x, y = (each.clone().as_strided([each.numel()], [1]) for each in (x, y))
    in_words = not (x.numel() * size % 8 or x.storage_offset() or y.storage_offset())
    word = _WORDS[8 if in_words else size]
    x, y = x.view(word), y.view(word)
    # torch.equal goes on for long after the first difference.
    return (x.numel() < 1 << 14 or torch.equal(x[:_ROW], y[:_ROW])) and torch.equal(x, y)


def _blocks(flat: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    for block in flat.split(_BLOCK) if flat.numel() > _BLOCK else [flat]:
        yield block if block.dtype == dtype else block.to(dtype)


def _measure(x: Tensor, y: Tensor, result: Outcome, rtol: float, atol: float) -> int:
    """Fills in the result, and gives the position of the worst element."""
    if x.dtype in _FITS_FLOAT32 and y.dtype in _FITS_FLOAT32:
        worst = _measure_ordinary(x, y, result, rtol, atol)
        if worst is not None:
            return worst
    return _measure_any(x, y, result, rtol, atol)


def _measure_ordinary(x: Tensor, y: Tensor, result: Outcome, rtol: float, atol: float) -> int | None:
    """The quick way, in float32. None if a value is not finite, is a mask, or is too large or small for it."""
    xx = yy = xy = largest = 0.0
    for a in _blocks(x, torch.float32):
        squares = a.dot(a).item()
        if not squares < 1e30 or (squares >= _MASK * _MASK and a.min().item() <= _MASK):
            return None
        xx += squares
    if xx < 1e-24:
        return None
    # Zeros that are too rare to be in a sample can only make the tolerance slightly stricter.
    dense = x.numel() >= 1 << 16 and bool(x[:: x.numel() // 1021 | 1].all())
    typical = math.sqrt(xx / (x.numel() if dense else int(x.count_nonzero())))
    most, worst = -1.0, 0
    for number, (a, b) in enumerate(zip(_blocks(x, torch.float32), _blocks(y, torch.float32), strict=True)):
        yy += b.dot(b).item()
        xy += a.dot(b).item()
        if not yy < 1e36:
            return None
        error, scale = _scratch(a.numel())
        here = torch.sub(a, b, out=error).abs_().max().item()
        largest = max(largest, here)
        if here / typical > most:  # else no element of this block can be the worst
            here, within = _maximum(error.div_(torch.abs(a, out=scale).clamp_min_(typical)))
            if here > most:
                most, worst = here, number * _BLOCK + within
    if yy < 1e-24 or (most > rtol and abs(x[worst].item() - y[worst].item()) <= atol < largest):
        return None
    result.status = DIFFERS if most > rtol and largest > atol else CLOSE
    result.max_abs, result.max_rel, result.cosine = largest, most, _cosine(xx, yy, xy)
    result.non_finite = (0, 0)
    return worst


@functools.lru_cache(maxsize=16)
def _scratch(length: int) -> tuple[Tensor, Tensor]:
    """Fresh memory for each block would cost more in page faults than the arithmetic does."""
    return torch.empty(length, dtype=torch.float32), torch.empty(length, dtype=torch.float32)


def _maximum(flat: Tensor) -> tuple[float, int]:
    """The value and its position. torch's argmax is not vectorised, so it gets only the row that holds it."""
    start = 0
    if flat.numel() >= 1 << 14 and not flat.numel() % _ROW:
        start = int(flat.view(-1, _ROW).amax(1).argmax()) * _ROW
        flat = flat[start : start + _ROW]
    value, position = flat.max(0)
    return value.item(), start + int(position)


def _measure_any(x: Tensor, y: Tensor, result: Outcome, rtol: float, atol: float) -> int:
    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        return zip(_blocks(x, torch.float64), _blocks(y, torch.float64), strict=True)

    def numbers() -> Iterator[tuple[Tensor, Tensor]]:
        """With zeros for what is not finite on both sides, and for masks that they share."""
        for a, b in pairs():
            left_out = ~(a.isfinite() & b.isfinite()) | ((a <= _MASK) & (a == b))
            yield a.masked_fill(left_out, 0), b.masked_fill(left_out, 0)

    counts, clash, clashes = [0, 0], 0, 0
    for number, (a, b) in enumerate(pairs()):
        odd = ~a.isfinite(), ~b.isfinite()
        counts = [count + int(each.sum()) for count, each in zip(counts, odd, strict=True)]
        unlike = (odd[0] | odd[1]) & (a != b) & ~(a.isnan() & b.isnan())
        if not clashes and unlike.any():
            clash = number * _BLOCK + int(unlike.to(torch.uint8).argmax())
        clashes += int(unlike.sum())
    peaks = [(a.abs().max().item(), b.abs().max().item()) for a, b in numbers()]
    peak_a, peak_b = (max(side) for side in zip(*peaks, strict=True))
    xx = yy = xy = 0.0
    nonzero = 0
    for a, b in numbers():
        nonzero += int((a if peak_a else b).count_nonzero())
        a, b = a / (peak_a or 1), b / (peak_b or 1)  # so that no square overflows
        xx, yy, xy = xx + a.dot(a).item(), yy + b.dot(b).item(), xy + a.dot(b).item()
    typical = (peak_a or peak_b) * math.sqrt((xx or yy) / nonzero) if nonzero else 1.0
    largest = most = 0.0
    worst = (False, -1.0, 0)
    for number, (a, b) in enumerate(numbers()):
        error = (a - b).abs_()
        relative = error / a.abs().clamp_min_(typical or 5e-324)
        largest, most = max(largest, error.max().item()), max(most, relative.max().item())
        beyond = (relative > rtol) & (error > atol)
        fails = bool(beyond.any())
        within = int((relative.masked_fill(~beyond, 0) if fails else relative).argmax())
        if (fails, relative[within].item()) > worst[:2]:
            worst = (fails, relative[within].item(), number * _BLOCK + within)
    result.status = DIFFERS if clashes or worst[0] else CLOSE
    result.non_finite = (counts[0], counts[1])
    if clashes < x.numel():
        result.max_abs, result.max_rel, result.cosine = largest, most, _cosine(xx, yy, xy)
    if clashes:
        result.add_note(f"NaN or infinity against another value in {clashes} of {x.numel()} elements")
    return clash if clashes else worst[2]


def _cosine(xx: float, yy: float, xy: float) -> float | None:
    return max(-1.0, min(1.0, xy / math.sqrt(xx * yy))) if xx and yy else None
