"""Compares what is not simply two tensors: containers, plain values, and statistics."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distobs.dumper import stats as statistics
from distobs.model.dump_format import TensorStats
from distobs.tensor_diff.measure import Outcome, Tolerance, compare_tensors, plain, without_leading_ones

MAX_DEPTH = 32
MAX_LEAVES = 100_000
_GRAVITY = {"identical": 0, "close": 1, "unchecked": 2, "differs": 3}


class TooLarge(ValueError):
    """A value has too many parts to be compared."""


@dataclass(frozen=True)
class OnlyStats:
    """Stands for a value of which only the statistics were kept, or (with None) not even those."""

    stats: TensorStats | None


def compare_values(a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    try:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return compare_tensors(a, b, tolerance)
        if isinstance(a, OnlyStats) or isinstance(b, OnlyStats):
            return _compare_stats(stats_of(a), stats_of(b), tolerance)
        return _compare_leaves(dict(leaves(a)), dict(leaves(b)), tolerance)
    except TooLarge as error:
        return Outcome("unchecked", str(error))
    except (RuntimeError, TypeError, ValueError, OverflowError, KeyError) as error:  # meta tensors, packed dtypes, ...
        return Outcome("unchecked", f"torch cannot compare them: {str(error).partition(chr(10))[0]:.120}")


def stats_of(value: object) -> TensorStats | None:
    if isinstance(value, OnlyStats):
        return value.stats
    return statistics.stats_of(plain(value) if isinstance(value, Tensor) else value)


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """What is inside lists, tuples and dictionaries, each with its path."""
    pending = [("", value, 0)]
    count = 0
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
        return Outcome("differs", f"only one of them has {max(a.keys() ^ b.keys()):.80}")
    outcomes = [("", Outcome("identical"))] + [(path, _compare_leaf(a[path], b[path], tolerance)) for path in a]
    where, gravest = max(outcomes, key=lambda each: _weight(each[1]))
    if where and gravest.status != "identical":
        gravest.add_note(f"in {where:.80}")
    return gravest


def _weight(outcome: Outcome) -> tuple[float, ...]:
    """A sort key: the gravest outcome is the greatest."""
    return _GRAVITY[outcome.status], outcome.max_rel or 0.0, sum(outcome.non_finite or ())


def _compare_leaf(a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return compare_tensors(a, b, tolerance)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return Outcome("differs", f"a {type(a).__name__} against a {type(b).__name__}")
    if a == b and not (isinstance(a, float) and math.isinf(a)):
        return Outcome("identical")
    if isinstance(a, float) and isinstance(b, float):
        # Such a number is mostly the item() of a float32.
        x, y = torch.tensor([a, b], dtype=torch.float64)
        return compare_tensors(x, y, Tolerance(*tolerance.of("float32")))
    return Outcome("differs", f"{reprlib.repr(a)} against {reprlib.repr(b)}")


def _compare_stats(a: TensorStats | None, b: TensorStats | None, tolerance: Tolerance) -> Outcome:
    """Statistics can prove that two tensors are identical or that they differ, but not that they are close."""
    if a is None or b is None or a["shape"] is None or b["shape"] is None:
        return Outcome("unchecked", "one of them has neither a tensor nor statistics")
    dtypes = (statistics.dtype_name(a.get("dtype")), statistics.dtype_name(b.get("dtype")))
    from_python = not a["shape"] and "float64" in dtypes  # which is how a float is recorded
    rtol, atol = tolerance.of(*dtypes, "float32") if from_python else tolerance.of(*dtypes)
    counts = (a.get("non_finite") or 0, b.get("non_finite") or 0)
    result = Outcome("differs", shapes=(a["shape"], b["shape"]), dtypes=dtypes, rtol=rtol, atol=atol)
    if None not in (a.get("non_finite"), b.get("non_finite")):
        result.non_finite = counts
    other_bits = dtypes[0] == dtypes[1] and a.get("hash") and b.get("hash")
    if without_leading_ones(a["shape"]) != without_leading_ones(b["shape"]):
        result.note = f"the shapes differ: {a['shape']} and {b['shape']}"
    elif other_bits and a["hash"] == b["hash"]:
        result.settle_identical(math.prod(a["shape"]) - counts[0])
    elif result.non_finite and counts[0] != counts[1]:
        result.note = "the counts of non-finite values differ"
    elif apart := _figure_apart(a, b, rtol, atol):
        result.note = f"by statistics: {apart}"
    elif math.prod(a["shape"]) == 1 and None not in (a.get("max"), b.get("max")):  # which is then the value itself
        result.status = "close"
    elif other_bits and not (rtol or atol):
        result.note = "by statistics: the hashes differ"
    else:
        result.status = "unchecked"
        result.note = "the statistics agree, but " + ("the hashes differ" if other_bits else "no hash confirms it")
    return result


def _figure_apart(a: Mapping[str, Any], b: Mapping[str, Any], rtol: float, atol: float) -> str | None:
    """Names a figure that is further apart than it could be if every element were within tolerance."""
    if any(side.get(key) is None for side in (a, b) for key in ("norm", "min", "max")):
        return None
    of_extremes = rtol * max(abs(side[key]) for side in (a, b) for key in ("min", "max")) + atol
    # The norm's own rounding depends on the device and on the order of the sum.
    of_norm = (1.5 * rtol + 1e-5) * max(a["norm"], b["norm"]) + atol * math.sqrt(math.prod(a["shape"]))
    for key, allowed in (("norm", of_norm), ("max", of_extremes), ("min", of_extremes)):
        if abs(a[key] - b[key]) > allowed:
            return f"the {key} is {a[key]:.7g} against {b[key]:.7g}"
    return None
