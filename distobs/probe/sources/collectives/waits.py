"""Waits for peers, wherever the host can be seen to wait."""

from __future__ import annotations

import threading
from collections.abc import Callable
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

Issued = tuple[int, int, int]  # call, seq, kind of operation
UNKNOWN: Issued = (0, 0, -1)
_MOST_WORKS = 4096
_RETURN_WORK = (
    "allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "broadcast", "reduce", "gather", "scatter",
    "alltoall", "alltoall_base", "all_to_all_single", "barrier", "send", "recv", "recv_anysource",
    "gather_single", "gather_into_tensor",
)  # fmt: skip
_get_ident = threading.get_ident


class _Latest(threading.local):
    issued: Issued = UNKNOWN


class Waits:
    source: Source

    def __init__(self) -> None:
        self.latest = _Latest()
        self.before_issue: Callable[[], None] | None = None
        # By id, because holding a Work would keep its tensors alive.
        self._works: dict[int, Issued] = {}
        self._issued, self._began = UNKNOWN, 0.0

    def begin(self, issued: Issued) -> None:
        """Neither this nor `end` can raise, so they need no guard. A signal handler can, so each changes state once."""
        cells, began, left, since = recorder.cells, monotonic(), clock.phase, clock.since
        self._issued, self._began = issued, began
        clock.phase = cells[PHASE] = WAIT
        cells[WAIT_SEQ], cells[WAIT_CALL], cells[PROGRESS_AT] = issued[1], issued[0], began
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
        cells, now, issued, began = recorder.cells, monotonic(), self._issued, self._began
        cells[WAIT_CALL], cells[PROGRESS_AT] = 0, now
        clock.phase = cells[PHASE] = left
        if clock.since:  # time before the first step is start-up, and no phase
            cells[PHASE_SECONDS + WAIT] += now - began
            clock.since = now
        kind = issued[2] if issued[2] >= 0 else self.latest.issued[2]
        if kind >= 0:
            cells[OP_WAIT_SECONDS + kind] += now - began
        index = cells[HEAD] = next(event_indexes)  # Recorder.event, written out as in Clock.switch
        pack_event(
            recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE,
            began, now - began, PHASE_EVENT, WAIT, issued[0], clock.steps, 0, 0, issued[1], index,
        )  # fmt: skip
        if clock.on_switch is not None:
            clock.on_switch(left)

    @opaque
    def during(
        self, issued: Issued, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `function`, which waits."""
        left = clock.phase
        if _get_ident() != clock.thread or left == WAIT:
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
        works, latest, during, tracing = self._works, self.latest, self.during, torch.compiler.is_dynamo_compiling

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
