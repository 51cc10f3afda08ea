"""The documents in which a rank says at which lines its time goes. `slots.py` gives them their slots."""

from typing import Literal, NamedTuple, TypedDict

from distobs.protocol.shapes import Count, RawFrame

# Parts of `model/runs/parts.py`, and two more: outside any phase, a library is `saving` or `computing`.
Activity = Literal[
    "imports", "setup", "compute", "communication", "input", "compile", "checkpoint", "evaluation", "gc", "script",
    "saving", "computing",
]  # fmt: skip
RawSite = list[RawFrame]  # the user's innermost line, and then the library's function that it is in, if any


class RawSample(NamedTuple):
    number: Count
    activity: Activity
    site: RawSite


class _Sites(TypedDict, total=False):
    evaluation: RawSite
    checkpoint: RawSite


class RawAsideSites(_Sites):
    """Where evaluations and checkpoints are called. Either may be too short to be sampled."""

    savers: list[str]
