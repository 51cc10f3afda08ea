"""What a function's bytecode shows of how it gets its work."""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType

RECEIVING_NAME = re.compile(r"recv\w*|get|poll|accept|dequeue")
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def _spans(code: CodeType, line: int | None) -> list[range]:
    return [range(start, end) for start, end, number in code.co_lines() if number == line]


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and type(instruction.argval) is str


@lru_cache(maxsize=256)
def last_attribute(code: CodeType, line: int | None) -> str:
    """Of those that the line reads. A method that is written in C leaves no frame, and shows only by this name."""
    spans = _spans(code, line)
    reads = (each for each in dis.get_instructions(code) if each.opname in _READS_ATTRIBUTE)
    return ["", *(each.argval for each in reads if any(each.offset in span for span in spans))][-1]


@lru_cache(maxsize=256)
def may_take_commands(code: CodeType) -> bool:
    """It receives something, and has a `getattr` or a `function(*arguments)`. So has many a plain training loop."""
    if not any(map(RECEIVING_NAME.fullmatch, code.co_names)):
        return False
    return "getattr" in code.co_names or dis.opmap["CALL_FUNCTION_EX"] in code.co_code[::2]


@lru_cache(maxsize=256)
def looks_up_commands(code: CodeType, line: int | None = None) -> bool:
    """Whether a `getattr(worker, name)` follows the last receiving call, up to that line or in the whole function."""
    end = max((span.stop for span in _spans(code, line)), default=0) if line else len(code.co_code)
    instructions = [each for each in dis.get_instructions(code) if each.offset < end]
    has_received = False
    looks_up = False
    for place, (each, following) in enumerate(pairwise(instructions)):
        is_receiving = each.opname in _READS_ATTRIBUTE and RECEIVING_NAME.fullmatch(each.argval)
        if is_receiving and not _is_text(following):  # `options.get("lr")` reads a dict
            has_received = True
            looks_up = False
        elif has_received and each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval == "getattr":
            looks_up = looks_up or not _has_fixed_name(instructions[place:])
    return looks_up


def _has_fixed_name(call: list[dis.Instruction]) -> bool:
    """`getattr(batch, "mask", None)` has, and `getattr(worker, message["name"])` has not."""
    arguments = list(takewhile(lambda each: not each.opname.startswith("CALL"), call))
    is_subscripted = any(each.opname.startswith("BINARY_") for each in arguments)
    return any(map(_is_text, arguments)) and not is_subscripted
