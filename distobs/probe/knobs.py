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
from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.log import warn
from distobs.probe.session import session
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source

Kind = TypeVar("Kind", bool, int, float, str)


@dataclass
class _Knob:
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
        setattr(_guarded, key := f"knob_{next(_keys)}", _slow_read(name, default))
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
    kind, known = _kind_of(name, default), _knobs.get(name)
    if known is not None and known.key in vars(_guarded) and type(known.default) is kind:
        return default if known.value is None else known.value
    text = known.environment if known else os.environ.get(model.variable(model.check_name(name)), "")
    fresh = _Knob(kind(default), text, f"knob_{next(_keys)}")
    if known is None and len(_knobs) < MAX_KNOBS:
        hide_from_compiler()
        _settle(name, fresh := _knobs.setdefault(name, fresh))
        _slot.refresh()
    else:
        if known is None:
            warn("knobs", f"over {MAX_KNOBS} knobs are read; further ones are slower and not listed.", Source.node)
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
            warn("knob file", f"{error}. The file is ignored, and training goes on.", Source.node)
    return _known_file


def _resolve(name: str, entry: _Knob) -> None:
    """A value of the wrong type is refused aloud, and the next source holds."""
    file, kind, problem = _file(), type(entry.default), ""
    offers = (
        (model.RUN_TIME, _run_time.get(name), model.from_text),
        (model.ENVIRONMENT, entry.environment or None, model.from_text),
        (model.FILE, file.values.get(name), model.from_file),
    )
    for source, given, convert in offers:
        if given is None:
            continue
        try:
            entry.value, entry.source, entry.problem = convert(given, kind), source, problem
            return
        except ValueError as error:
            places = {model.RUN_TIME: "the value set at run time", model.ENVIRONMENT: model.variable(name)}
            place = places.get(source) or file.place(name)
            problem = f"{place}: knob {name} {error}, not {model.shown(name, given):.60}"
            warn(problem, f"{problem}. That value is ignored.", Source.node)
    entry.value, entry.source, entry.problem = None, model.DEFAULT, problem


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


def check(change: dict[str, Any]) -> None:
    """With `run`, the control action: `text` is the new value of the knob `name`, or None to unset it."""
    name, text = change["name"], change["text"]
    if "knobs" in session.settings.disable:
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


def run(change: dict[str, Any]) -> None:
    name, text = change["name"], change["text"]
    if text is None:
        _run_time.pop(name, None)
    else:
        _run_time[name] = text
    if name in _knobs:
        _settle(name, _knobs[name])
    _slot.refresh()


def _row(name: str, entry: _Knob) -> list[Any]:
    value = entry.default if entry.value is None else entry.value
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        value = str(value)[: model.MAX_TEXT]
    elif abs(value) >= 1 << 63 and isinstance(value, int):
        value = f"{value:#x}"[: model.MAX_TEXT]
    return [name, type(entry.default).__name__, value, entry.source, entry.problem]


def _publish() -> None:
    rows = [_row(name, entry) for name, entry in list(_knobs.items())]
    rows += [[name, None, text, model.RUN_TIME, ""] for name, text in list(_run_time.items()) if name not in _knobs]
    kept = len(rows)
    while not recorder.publish("knobs", {"rows": rows[:kept], "left_out": len(rows) - kept}):
        kept = kept * 3 // 4


_slot = LiveSlot(_publish)
hide_from_compiler()
