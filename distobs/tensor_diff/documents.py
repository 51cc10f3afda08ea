"""What `distobs diff --json` and `distobs dump show --json` print. Their text and the HTML page are made from these."""

from __future__ import annotations

import math
from typing import Literal, TypedDict, TypeVar

Status = Literal["identical", "close", "differs", "unchecked", "only_in_a", "only_in_b"]
Figure = float | str | None  # see `jsonable`
Number = TypeVar("Number")


def jsonable(number: Number) -> Number | str:
    """JSON has no NaN and no infinity, so those become text."""
    return str(number) if isinstance(number, float) and not math.isfinite(number) else number


class TensorIdentity(TypedDict):
    name: str
    tags: dict[str, str]
    kind: str
    module: str | None


class WorstElement(TypedDict, total=False):
    index: list[int]
    a: Figure
    b: Figure
    rank: int  # only where the tensor was joined from shards


class TensorComparison(TensorIdentity):
    status: Status
    step: int
    step_b: int | None
    layer: str | None
    ranks_a: list[int]
    ranks_b: list[int]
    max_abs: Figure
    max_rel: Figure
    cosine: float | None
    worst: WorstElement | None
    non_finite: tuple[int, int] | None
    shapes: tuple[list[int], list[int]] | None
    dtypes: tuple[str, str] | None
    rtol: float | None
    atol: float | None
    note: str | None


class FirstDivergence(TensorComparison):
    ranks: list[int]
    agreed_before: int
    not_compared_before: int
    first_inexact: TensorComparison | None


class ListedRecord(TensorIdentity):
    step: int
    rank: int
    dump_index: int
    shape: list[int] | None
    dtype: str | None
    norm: Figure
    min: Figure
    max: Figure
    non_finite: int | None
    hash: str | None
    file: str | None
    bytes: int


class FirstNonFinite(ListedRecord):
    ranks: list[int]


class RunOutline(TypedDict):
    folder: str
    records: int
    ranks: list[int]
    steps: list[int]
    statistics_only: bool


class ListedRun(RunOutline):
    bytes: int


class BadFile(TypedDict):
    file: str
    reason: str


class FileProblems(TypedDict):
    unreadable: list[BadFile]
    foreign: list[str]


class DiffReport(FileProblems):
    status: Literal["same", "different", "unknown"]
    first_divergence: FirstDivergence | None
    compared: int
    counts: dict[Status, int]
    across_ranks: bool
    aligned: Literal["tokens", "steps"] | None
    runs: list[RunOutline]
    notes: list[str]
    tensors: list[TensorComparison]


class RunListing(FileProblems):
    status: Literal["finite", "non_finite", "unknown"]
    first_non_finite: FirstNonFinite | None
    checked: int
    run: ListedRun
    notes: list[str]
    records: list[ListedRecord]
