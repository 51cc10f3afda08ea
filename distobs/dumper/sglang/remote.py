"""The script's own dumper, as `POST /dumper/...` controls it. The other half is `aggregator/control/dumper.py`."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from distobs.dumper.live.status import board
from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.log import warn
from distobs.probe.session import session
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout

_COMPUTING = (layout.FORWARD, layout.BACKWARD, layout.OPTIMIZER)
_PAST_HEAD = 16  # the ring's head is not moved for every event
_registered: list[Any] = []
_starting: list[None] = []
_deferred: deque[dict[str, Any]] = deque()
_stepped_at = [0.0]  # when the script last told the dumper of a step


def register(dumper: Any) -> None:
    """Called once, with the singleton."""
    _registered[:] = [dumper]
    board.own = _status
    step, start = dumper.step, dumper.on_forward_pass_start

    @functools.wraps(step)
    @opaque
    def after() -> None:
        step()
        if not is_dynamo_compiling() and not _starting:
            _between_steps()

    @functools.wraps(start)
    @opaque
    def before() -> None:
        if is_dynamo_compiling():
            start()
            return
        _between_steps()
        _starting.append(None)  # it calls `step` in its turn
        try:
            start()
        finally:
            _starting.pop()

    dumper.step, dumper.on_forward_pass_start = after, before


def _status() -> dict[str, Any] | None:
    """A capture loads the singleton too, but a script that never uses it has no dumper to show."""
    status: dict[str, Any] = _registered[0].status()
    used = "dumper" in vars(sys.modules["distobs.dumper"]) or _stepped_at[0] or status["enabled"] or status["dumps"]
    return status if used else None


def serve(port: str) -> None:
    """Have the routes served on that port of rank 0's node. It waits for nothing."""
    try:
        number = 0 if port == "reuse" else int(port)
        if port != "reuse" and number <= 0:
            return
        if number > 65535:
            raise ValueError("the highest port is 65535")
        if session.folder is None:
            own_port = {"port": number} if number and "DISTOBS_PORT" not in os.environ else {}
            session.start(own_port, is_rank=get_worker_info() is None)
        board.port = number
        board.refresh()
    except Exception as error:
        interrupts.pass_on(error)
        warn("dumper port", f"the dumper's server_port {port!r:.40} cannot be used: {error}. Training goes on.")


def _between_steps() -> None:
    steps = Source.all.get("steps")
    if steps is None or not steps.on:
        return
    try:
        from distobs.probe.sources.steps.forward import forwards

        _stepped_at[0] = monotonic()
        # With no model and no optimizer, these calls are the only steps that the ranks can agree on.
        if clock.mode == layout.BY_FORWARD and not forwards.knows_a_model and get_ident() == clock.thread:
            clock.switch(clock.phase)
            clock.end_step()
        _apply_deferred()
    except Exception as error:
        interrupts.pass_on(error)
        warn("dumper change", f"a change to the dumper failed: {type(error).__name__}: {error}. Training goes on.")


def _dumper() -> Any:
    if not _registered:
        from distobs.dumper.core import dumper

        return dumper
    return _registered[0]


def check(payload: dict[str, Any]) -> None:
    if payload["method"] == "configure":
        try:
            _dumper().check_configuration(**payload["fields"])
        except Exception as error:
            raise ValueError(str(error)) from None


def run(payload: dict[str, Any]) -> None:
    """A script may dump between its optimizer's step and the dumper's, which is the one that must not be cut."""
    _deferred.append(payload)
    if not _stepped_at[0] or get_ident() != clock.thread:
        _apply_deferred()


def _apply_deferred() -> None:
    while _deferred:
        try:
            payload = _deferred.popleft()
        except IndexError:  # another thread took it
            return
        change: Callable[..., None] = _dumper().configure if payload["method"] == "configure" else _dumper().reset
        change(**payload["fields"])
        board.refresh()


def answer(question: str | dict[str, Any]) -> Any:
    """For a change in place of a question, refuses it as `check` would, before anyone waits for a step."""
    if isinstance(question, dict):
        check(question)
    if question == "state":
        return json.loads(json.dumps(_dumper().get_state(), default=str))
    if question == "settle":
        _apply_deferred()
    stepped_at = max(_stepped_at[0], recorder.cells[layout.STEP_AT])
    return {
        "quiet": monotonic() - stepped_at,
        "mid_step": clock.phase in _COMPUTING or _has_begun_a_step(),
        "deferred": len(_deferred),
    }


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
