"""The script's own dumper, as `POST /dumper/...` controls it. The other half is `aggregator/control/dumper.py`."""

from __future__ import annotations

import json
from functools import partial
from threading import get_ident
from time import monotonic

from distobs.dumper.script_dumper import dumper
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout
from distobs.protocol.control import DumperActivity, DumperChange

_COMPUTING = (layout.FORWARD, layout.BACKWARD, layout.OPTIMIZER)
_PAST_HEAD = 16  # the ring's head is not moved for every event


def check(payload: DumperChange) -> None:
    if payload["method"] == "configure":
        try:
            dumper.check_configuration(**payload["fields"])
        except Exception as error:
            raise ValueError(str(error)) from None


def run(payload: DumperChange) -> None:
    """A script may dump between its optimizer's step and the dumper's, which is the one that must not be cut."""
    change = partial(dumper.configure, **payload["fields"]) if payload["method"] == "configure" else dumper.reset
    dumper.deferred.append(change)
    if not dumper.stepped_at or get_ident() != clock.thread:
        dumper.apply_deferred()


def answer(question: str | DumperChange) -> object:
    """For a change in place of a question, refuses it as `check` would, before anyone waits for a step."""
    if isinstance(question, dict):
        check(question)
    if question == "state":
        return json.loads(json.dumps(dumper.get_state(), default=str))
    if question == "settle":
        dumper.apply_deferred()
    return DumperActivity(
        quiet=monotonic() - max(dumper.stepped_at, recorder.cells[layout.STEP_AT]),
        mid_step=clock.phase in _COMPUTING or _has_begun_a_step(),
        deferred=len(dumper.deferred),
    )


def _has_begun_a_step() -> bool:
    """As between a forward pass and its backward pass. Read from the ring, to keep it off the hot path."""
    if clock.mode == layout.BY_FORWARD or not clock.steps:
        return False
    head = int(recorder.cells[layout.HEAD]) + _PAST_HEAD
    for index in range(head, max(0, head - layout.RING_EVENTS), -1):
        offset = layout.RING_AT + index % layout.RING_EVENTS * layout.EVENT.size
        _, _, kind, phase, *_, written = layout.EVENT.unpack_from(recorder.memory, offset)
        if written != index:
            continue
        if kind == layout.STEP_EVENT:
            return False
        if kind == layout.PHASE_EVENT and phase in (layout.FORWARD, layout.BACKWARD):
            return True
    return False
