"""Dynamo's long messages, cut down to what a page or a label needs."""

from __future__ import annotations

import linecache
import re
from typing import Any

from distobs.model.frames.origin import MACHINERY, origin
from distobs.model.masking.secrets import mask_text
from distobs.protocol.compile_report import FailedGuard, GraphBreak, SourceLine

MAX_TEXT = 300
MAX_LINE = 160
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_|<resume in )(.+?)(?:_at_\d+|>)$")


def short(text: object, most: int = MAX_TEXT) -> str:
    # Masked before it is cut, as half a secret may no longer look like one.
    return mask_text(str(text)[: 4 * most].strip().partition("\n")[0])[:most]


def resumed_function(name: str) -> str | None:
    """`f` for the code that Dynamo writes to carry on with `f` after a graph break."""
    match = _RESUMED.match(name)
    return match[1] if match else None


def place(file: object, line: object) -> SourceLine | None:
    if not isinstance(file, str) or not isinstance(line, int):
        return None
    return {"file": file[-400:], "line": line, "text": short(linecache.getline(file, line), MAX_LINE)}


def innermost(stack: Any) -> SourceLine | None:
    """The last line of a traced stack that is not torch's own, or else its last line."""
    frames = list(stack or ())
    outside = [frame for frame in frames if origin(frame.filename) != MACHINERY] or frames
    return place(outside[-1].filename, outside[-1].lineno) if outside else None


def guard(reason: str) -> FailedGuard | None:
    """The condition that no longer held, and the line that depends on it if Dynamo names one."""
    condition = re.sub(r"^!?\d+(/\d+)+: ", "", reason[: 4 * MAX_TEXT].partition("\n")[0]).partition("  # ")[0]
    frames = re.findall(r'^  File "(.+)", line (\d+), in ', reason[-8000:], re.MULTILINE)
    outside = [frame for frame in frames if origin(frame[0]) != MACHINERY]
    where = place(outside[-1][0], int(outside[-1][1])) if outside else None
    condition = short(condition)
    return FailedGuard(condition=condition, where=where) if condition else None


def graph_break(message: str, where: SourceLine | None = None) -> GraphBreak:
    """Its reason is one of a fixed list of Dynamo's."""
    if message.startswith("generic_jump"):
        explanation = "The branch depends on a tensor's value."
        return GraphBreak(reason="Data-dependent branching", explanation=explanation, where=where)
    match = re.search(r"^\s*Explanation: (.+)", message[:8000], re.MULTILINE)
    return GraphBreak(reason=short(message, 120), explanation=short(match[1]) if match else "", where=where)
