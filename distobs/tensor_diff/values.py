"""Compares what is not simply two tensors: containers, plain values, and statistics."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distobs.dumper import stats as statistics
from distobs.tensor_diff.measure import (
    CLOSE,
    DIFFERS,
    IDENTICAL,
    UNCHECKED,
    Outcome,
    Tolerance,
    compare_tensors,
    dtype_name,
    plain,
)

MAX_DEPTH = 32
MAX_LEAVES = 100_000
_GRAVITY = {IDENTICAL: 0, CLOSE: 1, UNCHECKED: 2, DIFFERS: 3}


class TooLarge(ValueError):
    pass


@dataclass(frozen=True)
class Summary:
    """Stands for a value of which only the statistics were kept, or (with None) not even those."""

    stats: dict[str, Any] | None


def compare_values(a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    try:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return compare_tensors(a, b, tolerance)
        if isinstance(a, Summary) or isinstance(b, Summary):
            return _compare_stats(stats_of(a), stats_of(b), tolerance)
        return _compare_leaves(dict(leaves(a)), dict(leaves(b)), tolerance)
    except TooLarge as error:
        return Outcome(UNCHECKED, str(error))
    except (RuntimeError, TypeError, ValueError, OverflowError, KeyError) as error:  # meta tensors, packed dtypes, ...
        return Outcome(UNCHECKED, f"torch cannot compare them: {str(error).partition(chr(10))[0]:.120}")


def stats_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Summary):
        return value.stats
    if type(value) in (bool, int, float):  # as the dumper does
        value = torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
    return statistics.stats_of(plain(value)) if isinstance(value, Tensor) else None


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """What is inside lists, tuples and dictionaries, each with its path."""
    pending, count = [("", value, 0)], 0
    while pending:
        path, item, depth = pending.pop()
        if not (isinstance(item, dict | list | tuple) and item):
            yield path, item
            continue
        count += len(item)
        if depth >= MAX_DEPTH or count > MAX_LEAVES:
            raise TooLarge(f"it has more than {MAX_LEAVES} parts or {MAX_DEPTH} levels")
        parts = item.items() if isinstance(item, dict) else enumerate(item)
        pending += [(f"{path}[{key!r}]", part, depth + 1) for key, part in parts][::-1]


def _compare_leaves(a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> Outcome:
    if a.keys() != b.keys():
        return Outcome(DIFFERS, f"only one of them has {max(a.keys() ^ b.keys()):.80}")
    gravest, where = Outcome(IDENTICAL), ""
    for path, leaf in a.items():
        outcome = _compare_leaf(leaf, b[path], tolerance)
        if _weight(outcome) > _weight(gravest):
            gravest, where = outcome, path
    gravest.add_note(f"in {where:.80}" if where and gravest.status != IDENTICAL else None)
    return gravest


def _weight(outcome: Outcome) -> tuple[int, float, int]:
    return _GRAVITY[outcome.status], outcome.max_rel or 0.0, sum(outcome.non_finite or ())


def _compare_leaf(a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return compare_tensors(a, b, tolerance)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return Outcome(DIFFERS, f"a {type(a).__name__} against a {type(b).__name__}")
    if a == b and not (isinstance(a, float) and math.isinf(a)):
        return Outcome(IDENTICAL)
    if isinstance(a, float) and isinstance(b, float):
        # Such a number is mostly the item() of a float32.
        x, y = torch.tensor(a, dtype=torch.float64), torch.tensor(b, dtype=torch.float64)
        return compare_tensors(x, y, Tolerance(*tolerance.of("float32")))
    return Outcome(DIFFERS, f"{reprlib.repr(a)} against {reprlib.repr(b)}")


def _compare_stats(a: dict[str, Any] | None, b: dict[str, Any] | None, tolerance: Tolerance) -> Outcome:
    """Statistics can prove that two tensors are identical or that they differ, but not that they are close."""
    if a is None or b is None:
        return Outcome(UNCHECKED, "one of them has neither a tensor nor statistics")
    dtypes = dtype_name(a.get("dtype")), dtype_name(b.get("dtype"))
    from_python = not a["shape"] and "float64" in dtypes  # which is how a float is recorded
    rtol, atol = tolerance.of(*dtypes, *["float32"] * from_python)
    counts = a.get("non_finite") or 0, b.get("non_finite") or 0
    result = Outcome(DIFFERS, non_finite=counts, shapes=(a["shape"], b["shape"]), dtypes=dtypes, rtol=rtol, atol=atol)
    other_bits = dtypes[0] == dtypes[1] and a.get("hash") and b.get("hash")
    if _core(a["shape"]) != _core(b["shape"]):
        result.note = f"the shapes differ: {a['shape']} and {b['shape']}"
    elif other_bits and a["hash"] == b["hash"]:
        result.status, result.max_abs, result.max_rel, result.cosine = IDENTICAL, 0.0, 0.0, 1.0
    elif counts[0] != counts[1] and None not in (a.get("non_finite"), b.get("non_finite")):
        result.note = "the counts of non-finite values differ"
    elif apart := _figure_apart(a, b, rtol, atol):
        result.note = f"by statistics: the {apart} is {a[apart]:.7g} against {b[apart]:.7g}"
    elif math.prod(a["shape"]) == 1 and None not in (a.get("max"), b.get("max")):  # which is then the value itself
        result.status = CLOSE
    elif other_bits and not (rtol or atol):
        result.note = "by statistics: the hashes differ"
    else:
        result.status = UNCHECKED
        result.note = "the statistics agree, but " + ("the hashes differ" if other_bits else "no hash confirms it")
    return result


def _core(shape: list[int]) -> list[int]:
    return shape[next((place for place, size in enumerate(shape) if size != 1), len(shape)) :]


def _figure_apart(a: dict[str, Any], b: dict[str, Any], rtol: float, atol: float) -> str | None:
    """A figure that is further apart than it could be if every element were within tolerance."""
    if any(side.get(key) is None for side in (a, b) for key in ("norm", "min", "max")):
        return None
    peak, elements = max(abs(side[key]) for side in (a, b) for key in ("min", "max")), math.prod(a["shape"])
    # The norm's own rounding depends on the device and on the order of the sum.
    allowed = {"norm": (1.5 * rtol + 1e-5) * max(a["norm"], b["norm"]) + atol * math.sqrt(elements)}
    allowed["max"] = allowed["min"] = rtol * peak + atol
    return next((key for key, limit in allowed.items() if abs(a[key] - b[key]) > limit), None)
