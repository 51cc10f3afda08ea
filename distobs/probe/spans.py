"""Named intervals of time: the script's `distobs.span`, and those that sources record afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from sys import modules
from threading import get_ident
from time import monotonic

from distobs.probe.attachment import attachment
from distobs.probe.hooks.patching import opaque
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import records
from distobs.protocol.layout import HEAD, PROGRESS_AT, RING_AT, RING_EVENTS, SPAN_BEGIN_EVENT, SPAN_EVENT

MAX_NAMES = 1000
MAX_NAME_LENGTH = 128
MAX_DESCRIBED = 1500  # distinct sets of attributes; later spans keep their name alone
MAX_ATTRIBUTE_LENGTH = 200
MAX_WITHOUT_PROGRESS = RING_EVENTS // 8
_THREAD_MODULUS = (1 << 32) - 5

Attributes = Mapping[str, str | int | float | bool]
_names: dict[str, int] = {}
_described: dict[tuple[object, ...], int] = {}
_progress_at = 0.0
_since_progress = 0


def _name(name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
    if len(_names) >= MAX_NAMES and name != "other":
        attachment.warn("spans", f"there are over {MAX_NAMES} span names; further ones are called 'other'.")
        return _names.get("other") or _name("other")
    number = recorder.describe(records.SPAN, records.SpanRecord(name=name[:MAX_NAME_LENGTH]), essential=True) or -1
    _names[name] = number
    return number


def _may_record() -> bool:
    """A thread that polls in a span while training hangs must not push the hang's evidence out of the ring."""
    global _progress_at, _since_progress
    progress_at = recorder.cells[PROGRESS_AT]
    if progress_at != _progress_at:
        _progress_at = progress_at
        _since_progress = 0
    _since_progress += 1
    return _since_progress <= MAX_WITHOUT_PROGRESS


class _Span:
    """One `with` block. This is the hot path: `Recorder.event` is written out, and a bool stands for 0 or 1."""

    __slots__ = ("_began", "_index", "_name")
    _name: int

    def __enter__(self) -> None:
        thread = get_ident()
        index = next(event_indexes)
        self._index = index
        recorder.cells[HEAD] = index
        now = monotonic()
        self._began = now
        pack_event(
            recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE, now, 0.0, SPAN_BEGIN_EVENT, self._name,
            0 if thread == clock.thread else thread % _THREAD_MODULUS, clock.steps, 0, 0, 0, index,
        )  # fmt: skip

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        thread = get_ident()
        began = self._began
        index = next(event_indexes)
        recorder.cells[HEAD] = index
        pack_event(
            recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE, began, monotonic() - began, SPAN_EVENT,
            self._name, 0 if thread == clock.thread else thread % _THREAD_MODULUS, clock.steps, kind is not None, 0,
            self._index, index,
        )  # fmt: skip


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """A `with` block that shows under that name in the step's trace. Any thread may use it.

    Inside compiled code it does nothing, and breaks no graph.
    """
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        return contextlib.nullcontext()
    number = _names.get(name) or _name(name)
    if number < 0 or not _may_record():
        return contextlib.nullcontext()
    made = _Span()
    made._name = number
    return made


def record(name: str, began: float, seconds: float, attributes: Attributes | None = None, failed: bool = False) -> None:
    """A span of the calling thread that is over. `began` is a time of `monotonic`."""
    key = (name, *(attributes or {}).items())
    thread = get_ident()
    number = _described.get(key, 0)
    if not number and attributes and len(_described) < MAX_DESCRIBED:
        short = {k: v[:MAX_ATTRIBUTE_LENGTH] if isinstance(v, str) else v for k, v in attributes.items()}
        number = recorder.describe(records.SPAN, records.SpanRecord(name=name[:MAX_NAME_LENGTH], attributes=short))
        _described[key] = number
    number = number or _names.get(name) or _name(name)
    if number > 0 and _may_record():
        thread = 0 if thread == clock.thread else thread % _THREAD_MODULUS
        recorder.event(began, seconds, SPAN_EVENT, number, thread, clock.steps, 1 if failed else 0, 0, 0)


def hide_from_compiler() -> None:
    for function in (span, _Span.__enter__, _Span.__exit__):
        opaque(function)
