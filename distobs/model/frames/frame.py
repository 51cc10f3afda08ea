"""One line of a stack."""

from __future__ import annotations

from msgspec import Struct


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    file: str
    line: int
    function: str
    text: str = ""
    loops: tuple[int, ...] | None = None  # first lines of the function's loops around this line, if known
    guard: str = ""  # the condition on the rank under which this line runs, if there is one


Frames = tuple[Frame, ...]  # innermost first
