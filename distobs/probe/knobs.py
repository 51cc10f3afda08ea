"""`distobs.knob`: a value set at run time, else the environment's, else the file's, else the default."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from distobs import config
from distobs.model import knobs as model
from distobs.model.knobs import KINDS, MAX_KNOBS, KnobFile, Value
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.shm.recorder import recorder
from distobs.protocol import slots
from distobs.protocol.control import KnobChange
from distobs.protocol.slots import KnobRow

Kind = TypeVar("Kind", bool, int, float, str)

KNOB_CHANGES = RankMetric(
    "knob_changes_total", "Changes of knobs at run time: applied at their step, or missed.", "outcome"
)


@dataclass
class _Knob:
    """A knob that has been read. The thread that reads it first and the one that changes it both settle it."""

    default: Value
    environment: str  # as it was at the first read
    key: str  # its attribute of `_guarded`
    value: Value | None = None
    source: str = model.DEFAULT
    problem: str = ""


class _Guarded:
    """Dynamo guards on each attribute that compiled code reads, and so compiles again when that one changes."""


_values: dict[type, dict[str, Any]] = {kind: {} for kind in KINDS}  # None where the default holds
_knobs: dict[str, _Knob] = {}
_guarded = _Guarded()
_keys = itertools.count()
_run_time: dict[str, str] = {}
_known_file: KnobFile | None = None
baked: set[str] = set()  # read into a compiled graph without a guard


def knob(name: str, default: Kind) -> Kind:
    """A flag that can be changed while the job runs, on every rank at the same step. Any thread may read it.

    It has the type of `default`: bool, int, float or str.
    """
    try:
        value: Kind | None = _values[type(default)][name]
    except KeyError:
        return _slow_read(name, default)  # type: ignore[return-value]
    return default if value is None else value


def _traced_knob(name: str, default: Value) -> Any:
    value = getattr(_guarded, _key_for_compiler(name, default))
    return default if value is None else value


def _key_for_compiler(name: str, default: Value) -> str:
    _slow_read(name, default)
    if name not in _knobs or _kind_of(name, default) is not type(_knobs[name].default):
        baked.add(name)
        key = f"knob_{next(_keys)}"
        setattr(_guarded, key, _slow_read(name, default))
        return key
    return _knobs[name].key


# Dynamo traces the one in place of `knob`, and runs the other for real. So a plain read need not ask about it.
vars(knob)["_torchdynamo_inline"] = _traced_knob
vars(_key_for_compiler)["_dynamo_marked_constant"] = True


def hide_from_compiler() -> None:
    with contextlib.suppress(KeyError, AttributeError):  # torch is not loaded
        opaque(knob)


def _kind_of(name: str, default: object) -> type:
    for kind in KINDS:
        if isinstance(default, kind):
            return kind
    raise TypeError(f"the default of knob {name} must be a bool, int, float or str, not {type(default).__name__}")


def _slow_read(name: str, default: Value) -> Value:
    kind = _kind_of(name, default)
    known = _knobs.get(name)
    if known is not None and known.key in vars(_guarded) and type(known.default) is kind:
        return default if known.value is None else known.value
    text = known.environment if known else os.environ.get(model.variable(model.check_name(name)), "")
    fresh = _Knob(kind(default), text, f"knob_{next(_keys)}")
    if known is None and len(_knobs) < MAX_KNOBS:
        hide_from_compiler()
        fresh = _knobs.setdefault(name, fresh)
        _settle(name, fresh)
        _slot.refresh()
    else:
        if known is None:
            attachment.warn("knobs", f"over {MAX_KNOBS} knobs are read; further ones are slower and not listed.")
        _resolve(name, fresh)
    return default if fresh.value is None else fresh.value


def _file() -> KnobFile:
    """Read once. Where `distobs.start` has not vouched for it, a bad one must not end the job."""
    global _known_file
    if _known_file is None:
        path = os.path.expanduser(os.environ.get(config.variable("knobs"), "").strip())
        try:
            _known_file = model.read_file(path) if path else KnobFile()
        except Exception as error:
            interrupts.pass_on(error)
            _known_file = KnobFile()
            attachment.warn("knob file", f"{error}. The file is ignored, and training goes on.")
    return _known_file


def _resolve(name: str, entry: _Knob) -> None:
    """Takes the value of the first source that has one. One of the wrong type is refused aloud."""
    file = _file()
    kind = type(entry.default)
    problem = ""
    offers = (
        (model.RUN_TIME, _run_time.get(name), model.from_text),
        (model.ENVIRONMENT, entry.environment or None, model.from_text),
        (model.FILE, file.values.get(name), model.from_file),
    )
    for source, given, convert in offers:
        if given is None:
            continue
        try:
            entry.value = convert(given, kind)
            entry.source = source
            entry.problem = problem
            return
        except ValueError as error:
            places = {model.RUN_TIME: "the value set at run time", model.ENVIRONMENT: model.variable(name)}
            place = places.get(source) or file.place(name)
            problem = f"{place}: knob {name} {error}, not {model.shown(name, given):.60}"
            attachment.warn(problem, f"{problem}. That value is ignored.")
    entry.value = None
    entry.source = model.DEFAULT
    entry.problem = problem


def _settle(name: str, entry: _Knob) -> None:
    while True:  # a first read on another thread must not bring back a value that has just been replaced
        text = _run_time.get(name)
        _resolve(name, entry)
        setattr(_guarded, entry.key, entry.value)
        _values[type(entry.default)][name] = entry.value
        if text == _run_time.get(name):
            return


def fix_sources() -> None:
    """Read the file now, so that an edit while the job runs cannot reach some ranks and not others."""
    _file()
    hide_from_compiler()


def use_file(file: KnobFile) -> None:
    global _known_file
    _known_file = file
    for name, entry in list(_knobs.items()):
        _settle(name, entry)
    _slot.refresh()


def check(change: KnobChange) -> None:
    """With `run` and `count`, the control action that sets a knob."""
    name = change["name"]
    text = change["text"]
    if "knobs" in attachment.settings.disable:
        raise ValueError("DISTOBS_DISABLE turns the knobs off")
    if name in baked:
        raise ValueError(f"knob {name} was read into a compiled graph, which would not notice a change")
    if text is not None and name not in _run_time and len(_run_time) >= MAX_KNOBS:
        raise ValueError(f"{MAX_KNOBS} knobs are set already; unset one")
    if text is not None and name in _knobs:
        try:
            model.from_text(text, type(_knobs[name].default))
        except ValueError as error:
            raise ValueError(f"knob {name} {error}, not {model.shown(name, text):.60}") from None


def run(change: KnobChange) -> None:
    name = change["name"]
    text = change["text"]
    if text is None:
        _run_time.pop(name, None)
    else:
        _run_time[name] = text
    if name in _knobs:
        _settle(name, _knobs[name])
    _slot.refresh()


def count(outcome: str) -> None:
    KNOB_CHANGES.add(outcome=outcome)


def _row(name: str, entry: _Knob) -> KnobRow:
    value = entry.default if entry.value is None else entry.value
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        value = str(value)[: model.MAX_TEXT]
    elif abs(value) >= 1 << 63 and isinstance(value, int):
        value = f"{value:#x}"[: model.MAX_TEXT]
    return KnobRow(name, type(entry.default).__name__, value, entry.source, entry.problem)


def _publish() -> None:
    rows = [_row(name, entry) for name, entry in list(_knobs.items())]
    unread = [(name, text) for name, text in list(_run_time.items()) if name not in _knobs]
    rows += [KnobRow(name, None, text, model.RUN_TIME, "") for name, text in unread]
    kept = len(rows)
    while not recorder.publish(slots.KNOBS, slots.KnobTable(rows=rows[:kept], left_out=len(rows) - kept)):
        kept = kept * 3 // 4


_slot = LiveSlot(_publish)
hide_from_compiler()
