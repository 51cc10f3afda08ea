"""How far apart two tensors are, and whether that is within tolerance."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distobs.dumper.stats import dtype_name
from distobs.tensor_diff.documents import Status, WorstElement, jsonable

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


class ErrorBounds(NamedTuple):
    rtol: float
    atol: float


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None

    def of(self, *dtypes: str) -> ErrorBounds:
        """What the user set, or else the default of the coarsest dtype."""
        rtol, atol = max(_TOLERANCES.get(dtype, (0.0, 0.0)) for dtype in dtypes)
        return ErrorBounds(rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol)


@dataclass(slots=True)
class Outcome:
    status: Status
    note: str | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    worst: WorstElement | None = None
    non_finite: tuple[int, int] | None = None
    shapes: tuple[list[int], list[int]] | None = None
    dtypes: tuple[str, str] | None = None
    rtol: float | None = None
    atol: float | None = None

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    def settle(self, status: Status, max_abs: float, max_rel: float, cosine: float | None) -> None:
        self.status = status
        self.max_abs = max_abs
        self.max_rel = max_rel
        self.cosine = cosine

    def settle_identical(self, finite_values: int) -> None:
        self.status = "identical"
        if finite_values:
            self.settle("identical", max_abs=0.0, max_rel=0.0, cosine=1.0)


def plain(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def compare_tensors(a: Tensor, b: Tensor, tolerance: Tolerance) -> Outcome:
    dtypes = (dtype_name(a.dtype), dtype_name(b.dtype))
    rtol, atol = tolerance.of(*dtypes)
    result = Outcome("differs", shapes=(list(a.shape), list(b.shape)), dtypes=dtypes, rtol=rtol, atol=atol)
    if a.shape != b.shape and without_leading_ones(a.shape) != without_leading_ones(b.shape):
        result.note = f"the shapes differ: {list(a.shape)} and {list(b.shape)}"
        return result
    a = plain(a)
    b = plain(b)
    if a.is_complex() or b.is_complex():
        a, b = (torch.view_as_real(each if each.is_complex() else each.to(torch.complex128)) for each in (a, b))
    x = a.reshape(-1).contiguous()
    y = b.reshape(-1).contiguous()
    if x.dtype == y.dtype and _same_bits(x, y):
        count = _count_non_finite(x)
        result.non_finite = (count, count)
        result.settle_identical(x.numel() - count)
        return result
    if dtypes[0] != dtypes[1]:
        result.note = f"{dtypes[0]} against {dtypes[1]}"
    if not x.numel():
        result.status = "close"
        return result
    # Each of the two fills in the result, and gives the position of the worst element.
    worst = _measure_ordinary(x, y, result, rtol, atol)
    if worst is None:
        worst = _measure_any(x, y, result, rtol, atol)
    if not (rtol or atol or result.max_abs or x.is_floating_point() or y.is_floating_point()):
        unequal = x.long() != y.long()  # float64 cannot tell all integers apart
        if unequal.any():
            worst = int(unequal.to(torch.uint8).argmax())
            result.status = "differs"
            result.max_abs = float(abs(x[worst].item() - y[worst].item()))
    result.worst = {"index": _unravel(worst, a.shape), "a": jsonable(x[worst].item()), "b": jsonable(y[worst].item())}
    return result


def _count_non_finite(flat: Tensor) -> int:
    if not flat.is_floating_point() or (flat.element_size() > 1 and math.isfinite(flat.sum().item())):
        return 0
    return sum(block.numel() - int(block.isfinite().sum()) for block in _blocks(flat, torch.float64))


def without_leading_ones(shape: Sequence[int]) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, shape))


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
    x = x.view(word)
    y = y.view(word)
    # torch.equal goes on for long after the first difference.
    return (x.numel() < 1 << 14 or torch.equal(x[:_ROW], y[:_ROW])) and torch.equal(x, y)


def _blocks(flat: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    blocks = flat.split(_BLOCK) if flat.numel() > _BLOCK else [flat]
    return (block if block.dtype == dtype else block.to(dtype) for block in blocks)


def _measure_ordinary(x: Tensor, y: Tensor, result: Outcome, rtol: float, atol: float) -> int | None:
    """The quick way, in float32. None if a value is not finite, is a mask, or is too large or small for it."""
    if x.dtype not in _FITS_FLOAT32 or y.dtype not in _FITS_FLOAT32:
        return None
    sums = _Sums()
    for a in _blocks(x, torch.float32):
        squares = a.dot(a).item()
        if not squares < 1e30 or (squares >= _MASK * _MASK and a.min().item() <= _MASK):
            return None
        sums.xx += squares
    if sums.xx < 1e-24:
        return None
    # Zeros that are too rare to be in a sample can only make the tolerance slightly stricter.
    dense = x.numel() >= 1 << 16 and bool(x[:: x.numel() // 1021 | 1].all())
    typical = math.sqrt(sums.xx / (x.numel() if dense else int(x.count_nonzero())))
    max_abs = 0.0
    max_rel = -1.0
    worst = 0
    for number, (a, b) in enumerate(zip(_blocks(x, torch.float32), _blocks(y, torch.float32), strict=True)):
        sums.yy += b.dot(b).item()
        sums.xy += a.dot(b).item()
        if not sums.yy < 1e36:
            return None
        error, scale = _scratch(a.numel())
        here = torch.sub(a, b, out=error).abs_().max().item()
        max_abs = max(max_abs, here)
        if here / typical > max_rel:  # else no element of this block can be the worst
            within = _argmax(error.div_(torch.abs(a, out=scale).clamp_min_(typical)))
            relative = error[within].item()
            if relative > max_rel:
                max_rel = relative
                worst = number * _BLOCK + within
    if sums.yy < 1e-24 or (max_rel > rtol and abs(x[worst].item() - y[worst].item()) <= atol < max_abs):
        return None
    result.settle("differs" if max_rel > rtol and max_abs > atol else "close", max_abs, max_rel, sums.cosine())
    result.non_finite = (0, 0)
    return worst


@functools.lru_cache(maxsize=16)
def _scratch(length: int) -> list[Tensor]:
    """Two blocks to compute in. Fresh memory would cost more in page faults than the arithmetic does."""
    return [torch.empty(length, dtype=torch.float32) for _ in range(2)]


def _argmax(flat: Tensor) -> int:
    """torch's is not vectorised, so it gets only the row that holds the maximum."""
    if flat.numel() < 1 << 14 or flat.numel() % _ROW:
        return int(flat.argmax())
    start = int(flat.view(-1, _ROW).amax(1).argmax()) * _ROW
    return start + int(flat[start : start + _ROW].argmax())


def _measure_any(x: Tensor, y: Tensor, result: Outcome, rtol: float, atol: float) -> int:
    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        return zip(_blocks(x, torch.float64), _blocks(y, torch.float64), strict=True)

    def numbers() -> Iterator[tuple[Tensor, Tensor]]:
        """With zeros for what is not finite on both sides, and for masks that they share."""
        for a, b in pairs():
            left_out = ~(a.isfinite() & b.isfinite()) | ((a <= _MASK) & (a == b))
            yield a.masked_fill(left_out, 0), b.masked_fill(left_out, 0)

    first_clash = 0
    clashes = 0
    finite_pairs = 0
    for number, (a, b) in enumerate(pairs()):
        finite = a.isfinite() & b.isfinite()
        finite_pairs += int(finite.sum())
        unlike = ~finite & (a != b) & ~(a.isnan() & b.isnan())
        if not clashes and unlike.any():
            first_clash = number * _BLOCK + int(unlike.to(torch.uint8).argmax())
        clashes += int(unlike.sum())
    peaks = [(a.abs().max().item(), b.abs().max().item()) for a, b in numbers()]
    peak_a, peak_b = (max(side) for side in zip(*peaks, strict=True))
    sums = _Sums()
    nonzero = 0
    for a, b in numbers():
        nonzero += int((a if peak_a else b).count_nonzero())
        a = a / (peak_a or 1)  # so that no square overflows
        b = b / (peak_b or 1)
        sums.xx += a.dot(a).item()
        sums.yy += b.dot(b).item()
        sums.xy += a.dot(b).item()
    typical = (peak_a or peak_b) * math.sqrt((sums.xx or sums.yy) / nonzero) if nonzero else 1.0
    max_abs = 0.0
    max_rel = 0.0
    candidates = [(False, -1.0, 0)]  # each block's worst: whether it fails, its relative error and its position
    for number, (a, b) in enumerate(numbers()):
        error = (a - b).abs_()
        relative = error / a.abs().clamp_min_(typical or 5e-324)
        max_abs = max(max_abs, error.max().item())
        max_rel = max(max_rel, relative.max().item())
        beyond = (relative > rtol) & (error > atol)
        fails = bool(beyond.any())
        within = int((relative.masked_fill(~beyond, 0) if fails else relative).argmax())
        candidates.append((fails, relative[within].item(), number * _BLOCK + within))
    fails, _, worst = max(candidates, key=lambda candidate: candidate[:2])
    result.non_finite = (_count_non_finite(x), _count_non_finite(y))
    result.status = "differs" if clashes or fails else "close"
    if finite_pairs:
        result.settle(result.status, max_abs, max_rel, sums.cosine())
    if clashes:
        result.add_note(f"NaN or infinity against another value in {clashes} of {x.numel()} elements")
    return first_clash if clashes else worst


@dataclass
class _Sums:
    """The dot products of two tensors, added up block by block."""

    xx: float = 0.0
    yy: float = 0.0
    xy: float = 0.0

    def cosine(self) -> float | None:
        return max(-1.0, min(1.0, self.xy / math.sqrt(self.xx * self.yy))) if self.xx and self.yy else None
