"""Waits for peers, wherever the host can be seen to wait."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic
from typing import Any

import torch

from distobs.probe.hooks.patching import opaque
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.collectives.channels import ChannelCounter
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import (
    HEAD,
    OP_WAIT_SECONDS,
    PHASE,
    PHASE_EVENT,
    PHASE_SECONDS,
    PROGRESS_AT,
    RING_AT,
    RING_EVENTS,
    WAIT,
    WAIT_CALL,
    WAIT_SEQ,
)

# The call's number, the operation's number on its channel, its kind, the channel, and that one's checksum before it.
# A plain tuple, as it is made on the hot path.
Issued = tuple[int, int, int, ChannelCounter | None, float]
UNKNOWN: Issued = (0, 0, -1, None, 0.0)
# Where a call is not timed, these stand for the phase that it has left.
_SHOWN = -1
_UNSHOWN = -2


class _Latest(threading.local):
    """What this thread has issued last, and the call that it is in."""

    issued: Issued = UNKNOWN
    reduction = -1  # torch's number for it, inside a method that reduces
    call: tuple[int, Callable[[], None] | None] | None = None  # the phase that it left, and what to do at its end


latest = _Latest()


class Waits:
    """Owns the cells that say what the rank waits for. Only the training thread's waits are timed.

    Those of autograd's threads are shown too, as the training thread then waits for them.
    `begin` and `end` are the measured hot path, so they store a value twice in a line.
    """

    def __init__(self) -> None:
        self._issued = UNKNOWN
        self._began = 0.0

    @opaque
    def begin(self, issued: Issued) -> None:
        """Neither this nor `end` can raise, so they need no guard. A signal handler can, so each changes state once."""
        cells = recorder.cells
        began = monotonic()
        left = clock.phase
        since = clock.since
        self._issued = issued
        self._began = began
        clock.phase = cells[PHASE] = WAIT
        cells[WAIT_SEQ] = issued[1]
        cells[WAIT_CALL] = issued[0]
        cells[PROGRESS_AT] = began
        if since:
            cells[PHASE_SECONDS + left] += began - since
            clock.since = began
            if left:
                recorder.event(since, began - since, PHASE_EVENT, left, 0, clock.steps, 0, 0, 0)
        if clock.on_switch is not None:
            clock.on_switch(WAIT)

    @opaque
    def end(self, left: int) -> None:
        """Does nothing if the wait has ended, or never began."""
        if clock.phase != WAIT:
            return
        cells = recorder.cells
        now = monotonic()
        began = self._began
        call, seq, kind, _, _ = self._issued
        cells[WAIT_CALL] = 0.0
        cells[PROGRESS_AT] = now
        clock.phase = cells[PHASE] = left
        if clock.since:  # time before the first step is start-up, and no phase
            cells[PHASE_SECONDS + WAIT] += now - began
            clock.since = now
        if kind < 0:
            kind = latest.issued[2]
        if kind >= 0:
            cells[OP_WAIT_SECONDS + kind] += now - began
        index = cells[HEAD] = next(event_indexes)  # Recorder.event, written out as in Clock.switch
        pack_event(
            recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE,
            began, now - began, PHASE_EVENT, WAIT, call, clock.steps, 0, 0, seq, index,
        )  # fmt: skip
        if clock.on_switch is not None:
            clock.on_switch(left)

    def enter_call(self, issued: Issued, timed: bool, at_end: Callable[[], None] | None = None) -> None:
        """This thread is about to make a call that may block. `leave_call` must follow, whatever is raised."""
        if latest.call is not None:  # one that raised in C++, where no hook hears of it
            self.leave_call()
        way = self._way_to_wait(issued, timed)
        latest.call = (way, at_end)
        self._enter(issued, way)

    @opaque
    def leave_call(self) -> None:
        """It may be called again, if a signal handler has interrupted it."""
        if latest.call is None:
            return
        way, at_end = latest.call
        if at_end is not None:
            latest.call = (way, None)
            at_end()
        self._leave(way)
        latest.call = None

    @opaque
    def during(
        self,
        issued: Issued,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timed: bool = True,
    ) -> Any:
        """Call `function`, which waits."""
        way = self._way_to_wait(issued, timed)
        try:
            at_end = self.tell_of_other_wait() if timed else None
            self._enter(issued, way)
            result = function(*args, **kwargs)
            self._leave(way)
            if at_end is not None:
                at_end()
        except BaseException:
            self._leave(way)
            raise
        return result

    @staticmethod
    def tell_of_other_wait() -> Callable[[], None] | None:
        """While the GPU times a step, it hears of every thread's waits. Returns what to call at this one's end."""
        tell = clock.on_other_wait
        if tell is None or get_ident() == clock.thread:
            return None
        tell(True)
        return partial(tell, False)

    @staticmethod
    def _way_to_wait(issued: Issued, timed: bool) -> int:
        """The phase to come back to after a timed wait, or else whether the wait is shown."""
        if get_ident() != clock.thread:
            if not clock.in_backward or torch._C._current_graph_task_id() == -1:
                return _UNSHOWN
        elif timed and clock.phase != WAIT:
            return clock.phase
        return _SHOWN if issued[0] else _UNSHOWN

    def _enter(self, issued: Issued, way: int) -> None:
        if way == _SHOWN:
            cells = recorder.cells
            cells[WAIT_SEQ] = issued[1]
            cells[WAIT_CALL] = issued[0]
        elif way != _UNSHOWN:
            self.begin(issued)

    def _leave(self, way: int) -> None:
        if way == _SHOWN:
            recorder.cells[WAIT_CALL] = 0
            recorder.cells[PROGRESS_AT] = monotonic()
        elif way != _UNSHOWN:
            self.end(way)


waits = Waits()
