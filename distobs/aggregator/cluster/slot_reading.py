"""The documents that ranks write and agents pass on unread: their shapes, and the one way to fetch them.

Only what the aggregator reads is listed, so a rank may add keys.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

import msgspec

from distobs.aggregator.cluster.fanout import FanOut
from distobs.protocol.wire import Answer

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Seconds = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]


class _Line(TypedDict):
    file: str
    line: int
    text: str


class _Placed(TypedDict):
    where: _Line | None


class _Guard(_Placed):
    condition: str


class _GraphBreak(_Placed):
    reason: str


class _Failure(_Placed):
    type: str
    message: str


class _Compilation(TypedDict):
    kind: str
    seconds: Seconds


class _Costs(TypedDict):
    compilations: Count
    recompiles: Count
    failed: Count
    seconds: Seconds
    lost_seconds: Seconds


class _Function(_Costs):
    name: str
    file: str
    line: int
    gave_up: bool
    caches: dict[str, int]
    history: list[_Compilation]
    guards: list[_Guard]
    graph_breaks: list[_GraphBreak]
    failures: list[_Failure]
    bypasses: list[str]


class _Compiling(TypedDict):
    function: str | None
    phase: str
    since: Seconds


class _CompileReport(_Costs):
    stages: dict[str, Seconds]
    functions: list[_Function]
    whole: bool
    unreported: Count
    in_progress: list[_Compiling]


class _Knobs(TypedDict):
    rows: list[tuple[str, str | None, bool | int | float | str, str, str]]  # name, type, value, source and problem
    left_out: Count


class _Written(TypedDict):
    dumps: Count
    bytes: Count
    errors: Count


class _OwnDumper(_Written):
    enabled: bool
    folder: str | None
    stopped: str | None
    step: Count
    queued: int


class _Capture(_Written):
    name: str
    folder: str
    state: Literal["waiting", "capturing", "writing", "cancelled", "failed", "done"]
    first_step: Count | None
    steps: Count
    trouble: str
    not_called: Count
    not_called_names: list[str]


class _Dumper(TypedDict):
    own: _OwnDumper | None
    captures: list[_Capture]


class Position(TypedDict):
    """A rank's reply to any control message."""

    steps: Count
    pace: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] | None
    mode: str | None
    last_due: Count
    answer: Any


_SLOTS: dict[str, Any] = {
    "compile_report": _CompileReport | None,
    "knobs": _Knobs | None,
    "dumper": _Dumper | None,
    "control": list[tuple[str, str, Count, str]] | None,  # each change's id, outcome, step and trouble
}


def unreadable(error: Exception) -> Answer:
    return Answer.failure("error", f"its answer cannot be read: {error}")


async def read_slots(
    fan_out: FanOut, name: str, ranks: list[int], timeout: float
) -> tuple[dict[int, Any], dict[int, Answer]]:
    """Each rank's document, which is None until it has written one; and why the other ranks gave none."""
    fetched = await fan_out.fetch("slot", ranks, timeout, name=name)
    given = {rank: slot for result in fetched.results for rank, slot in result.items()}
    slots, failures, replaced = {}, {}, Answer.failure("missing", "it has just been replaced")
    for rank in sorted(ranks):
        if rank not in given:
            failures[rank] = fetched.failures.get(rank, replaced)
            continue
        try:
            msgspec.convert(given[rank], _SLOTS[name])
            slots[rank] = given[rank]
        except msgspec.ValidationError as error:
            failures[rank] = unreadable(error)
    return slots, failures
