"""The parts that slots, records and control messages are made of.

A rank imports these declarations, so they use only the standard library. A reader enforces them with
`conversion.convert`. Python 3.10 has no `NotRequired`: keys that may be absent go in a class with `total=False`.
"""

from typing import Annotated, NamedTuple, TypedDict


class Bounds(NamedTuple):
    """In `Annotated`, the range outside which a reader takes a number for damaged."""

    least: float
    most: float


Int64 = Annotated[int, Bounds(-(1 << 63), (1 << 63) - 1)]
Count = Annotated[int, Bounds(0, (1 << 62) - 1)]
Seconds = Annotated[float, Bounds(-1e12, 1e12)]
RawFrame = tuple[str, Int64, str]  # file, line and function; the agent adds the source text


class _ErrorDetails(TypedDict, total=False):
    unused: list[str]
    cause_frames: list[list[RawFrame]]


class RawError(_ErrorDetails):
    type: str
    message: str
    frames: list[RawFrame]
    causes: list[str]
    step: Int64
