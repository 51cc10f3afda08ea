"""Call stacks and exceptions as plain data. The agent adds the source text."""

from __future__ import annotations

import traceback
from types import FrameType, FunctionType, WrapperDescriptorType
from typing import Any

from distobs.model.frames.origin import LIBRARY, MACHINERY, origin
from distobs.probe.hooks import interrupts, passive
from distobs.protocol.shapes import RawError, RawFrame

MAX_FRAMES = 12
MAX_MESSAGE = 2000
_MOST_ITEMS = 200
traceback_of = vars(BaseException)["__traceback__"].__get__
_stated_cause_of = vars(BaseException)["__cause__"].__get__
_context_of = vars(BaseException)["__context__"].__get__
_arguments_of = vars(BaseException)["args"].__get__


def stack(frame: FrameType | None) -> list[RawFrame]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename[-400:], frame.f_lineno or 0, frame.f_code.co_name[:100]))
        frame = frame.f_back
    return frames


def relevant_frames(frames: list[RawFrame]) -> list[RawFrame]:
    """The user's frames, which may be those of an installed package, and the innermost few of their libraries."""
    outside = [frame for frame in frames if origin(frame[0]) != MACHINERY]
    own = max([LIBRARY, *(origin(frame[0]) for frame in outside)])
    return [frame for depth, frame in enumerate(outside) if depth < 3 or origin(frame[0]) == own][:MAX_FRAMES]


def describe_error(
    error: BaseException, step: int = 0, caught_in: FrameType | None = None, fatal: bool = False
) -> RawError:
    """A `fatal` error ends the process, and Python is about to make it text. Only then may we call its `__str__`."""
    text_of = _own_message if fatal else message
    chain: list[BaseException] = []
    cause = cause_of(error)
    while cause is not None and len(chain) < 3:
        chain.append(cause)
        cause = cause_of(cause)
    described: RawError = {
        "type": type(error).__name__,
        "message": text_of(error),
        "frames": relevant_frames(_traceback(error) + stack(caught_in)),
        "causes": [f"{type(each).__name__}: {text_of(each)[:400]}" for each in chain],
        "step": step,
    }
    if chain:
        described["cause_frames"] = [_raising_line(each) for each in chain]
    return described


def _traceback(error: BaseException) -> list[RawFrame]:
    """Innermost first."""
    walked = list(traceback.walk_tb(traceback_of(error)))
    return [(frame.f_code.co_filename[-400:], line or 0, frame.f_code.co_name[:100]) for frame, line in walked][::-1]


def _raising_line(error: BaseException) -> list[RawFrame]:
    """The user's innermost frame, or else a library's. An exception that was never raised has none."""
    return sorted(_traceback(error), key=lambda frame: -origin(frame[0]))[:1]


def cause_of(error: BaseException) -> BaseException | None:
    cause: BaseException | None = _stated_cause_of(error)
    return _context_of(error) if cause is None else cause


def message(error: BaseException) -> str:
    """`str(error)` if that runs none of the script's code. Else the error's arguments, as far as they are plain."""
    arguments = _arguments_of(error)
    to_text = passive.stored(error, "__str__")
    in_python = type(to_text) is FunctionType
    if type(to_text) is WrapperDescriptorType or (in_python and origin(to_text.__code__.co_filename) == MACHINERY):
        shown = list(passive.fields(error).values()) if in_python else []
        if passive.is_a(error, OSError):
            shown += [passive.stored(error, name) for name in ("filename", "filename2")]
        if _is_plain(arguments) and _is_plain(shown):
            return _own_message(error)
    texts = [str(each) if _is_plain(each) else f"<{type(each).__name__}>" for each in arguments[:_MOST_ITEMS]]
    return ", ".join(texts)[:MAX_MESSAGE]


def _own_message(error: BaseException) -> str:
    with interrupts.suppress(Exception):
        return _shortened(str.__str__(str(error)))
    return ""


def _shortened(text: str) -> str:
    """The end is kept too: a message that quotes a traceback has the real error there."""
    if len(text) <= MAX_MESSAGE:
        return text
    return f"{text[: MAX_MESSAGE // 4]}\n...\n{text[-(MAX_MESSAGE * 3 // 4 - 5) :]}"


def _is_plain(value: Any, depth: int = 3) -> bool:
    kind = type(value)
    if kind is int:
        return bool(value.bit_length() <= 256)  # `str` refuses a huge one
    if kind is dict:
        return _is_plain(list(value.items()), depth)
    if kind in (tuple, list, set):
        return depth > 0 and len(value) <= _MOST_ITEMS and all(_is_plain(item, depth - 1) for item in value)
    if passive.is_a(value, BaseException):
        return kind.__module__ == "builtins" and _is_plain(_arguments_of(value), depth)
    return kind in (str, bytes, float, bool, type(None)) or kind.__module__.startswith("pathlib")
