"""Waits for peers, wherever the host can be seen to wait."""

from __future__ import annotations

import threading
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist

from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.base import Source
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

Issued = tuple[int, int, int]  # call, seq, kind of operation; a plain tuple, as it is made on the hot path
UNKNOWN: Issued = (0, 0, -1)
_MOST_WORKS = 4096
_RETURN_WORK = (
    "allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "broadcast", "reduce", "gather", "scatter",
    "alltoall", "alltoall_base", "all_to_all_single", "barrier", "send", "recv", "recv_anysource",
    "gather_single", "gather_into_tensor",
)  # fmt: skip


class _Latest(threading.local):
    issued: Issued = UNKNOWN


class Waits:
    """Knows which operation each Work stands for. Only the training thread's waits are timed.

    `begin` and `end` are the measured hot path, so they store a value twice in a line.
    """

    def __init__(self) -> None:
        self.latest = _Latest()
        self.before_issue: Callable[[], None] | None = None
        # By id, because holding a Work would keep its tensors alive.
        self._works: dict[int, Issued] = {}
        self._issued = UNKNOWN
        self._began = 0.0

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

    def end(self, left: int) -> None:
        """Does nothing if the wait has ended, or never began."""
        if clock.phase != WAIT:
            return
        cells = recorder.cells
        now = monotonic()
        began = self._began
        call, seq, kind = self._issued
        cells[WAIT_CALL] = 0
        cells[PROGRESS_AT] = now
        clock.phase = cells[PHASE] = left
        if clock.since:  # time before the first step is start-up, and no phase
            cells[PHASE_SECONDS + WAIT] += now - began
            clock.since = now
        if kind < 0:
            kind = self.latest.issued[2]
        if kind >= 0:
            cells[OP_WAIT_SECONDS + kind] += now - began
        index = cells[HEAD] = next(event_indexes)  # Recorder.event, written out as in Clock.switch
        pack_event(
            recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE,
            began, now - began, PHASE_EVENT, WAIT, call, clock.steps, 0, 0, seq, index,
        )  # fmt: skip
        if clock.on_switch is not None:
            clock.on_switch(left)

    @opaque
    def during(
        self, issued: Issued, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `function`, which waits."""
        left = clock.phase
        if get_ident() != clock.thread or left == WAIT:
            return function(*args, **kwargs)
        try:
            self.begin(issued)
            result = function(*args, **kwargs)
            self.end(left)
        except BaseException:
            self.end(left)
            raise
        return result

    def install(self, source: Source) -> None:
        works = self._works
        latest = self.latest
        during = self.during
        tracing = torch.compiler.is_dynamo_compiling

        def issuing(original: Any) -> Any:
            def call(self: Any, *args: Any, **kwargs: Any) -> Any:
                if tracing():
                    return original(self, *args, **kwargs)
                if waits.before_issue is not None:
                    waits.before_issue()
                before = latest.issued
                work = original(self, *args, **kwargs)
                if work is not None and latest.issued is not before:
                    if len(works) > _MOST_WORKS:
                        works.clear()
                    works[id(work)] = latest.issued
                return work

            return call

        def waiting_for_work(original: Any) -> Any:
            def call(self: Any, *args: Any, **kwargs: Any) -> Any:
                # pybind calls a Python subclass again unless this frame is named `wait` and begins with `self`.
                if tracing() or not source.on or type(self) is not dist.Work:
                    return original(self, *args, **kwargs)
                return during(works.pop(id(self), UNKNOWN), original, (self, *args), kwargs)

            return call

        def waiting(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                if tracing() or not source.on:
                    return original(*args, **kwargs)
                return during(UNKNOWN, original, args, kwargs)

            return call

        for name in _RETURN_WORK:
            if hasattr(dist.ProcessGroup, name):
                wrap(dist.ProcessGroup, name, issuing)
        wrap(dist.Work, "wait", waiting_for_work)
        for name in ("_broadcast_coalesced", "_verify_params_across_processes"):  # DDP issues and waits in C++
            if hasattr(dist, name):
                wrap(dist, name, waiting)


waits = Waits()
