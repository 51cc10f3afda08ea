"""Backward passes, the loss that they start from, and DDP's wait at their end."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import is_compiling, note_failure
from distobs.probe.sources.steps.loaders import loaders
from distobs.protocol import layout
from distobs.protocol.layout import BACKWARD, FORWARD, OP_WAIT_SECONDS, PHASE_SECONDS, WAIT


class Backwards:
    """Times the training thread's backward passes, and hands their loss to `on_loss`."""

    source: Source

    def __init__(self) -> None:
        self.on_loss: Callable[[Any], None] | None = None

    @opaque
    def begin(self, roots: Any, trains: bool) -> int | None:
        if not self.source.on or is_compiling():
            return None
        try:
            if get_ident() != clock.thread:
                if clock.steps or not trains:
                    return None
                clock.adopt_thread()
            if loaders.unsettled:
                loaders.settle()
            outermost = clock.phase != FORWARD or clock.steps_inside_forward
            if trains and outermost and self.on_loss is not None and len(roots) == 1:
                self.on_loss(roots[0])
            clock.in_backward = True
            return clock.switch(BACKWARD)
        except Exception as error:
            clock.in_backward = False
            self.source.fail(error)
            return None

    @opaque
    def end(self, left: int) -> None:
        try:
            clock.in_backward = False
            tail_at = clock.tail_at
            since = clock.since
            if tail_at < since:
                clock.switch(left)
            else:
                # DDP waits in C++, unseen: the time from its last bucket to here is that wait.
                cells = recorder.cells
                cells[PHASE_SECONDS + BACKWARD] += tail_at - since
                clock.phase = WAIT
                clock.since = tail_at
                recorder.event(since, tail_at - since, layout.PHASE_EVENT, BACKWARD, 0, clock.steps, 0, 0, 0)
                clock.switch(left)
                cells[OP_WAIT_SECONDS + clock.tail_op] += clock.since - tail_at
        except Exception as failure:
            self.source.fail(failure)

    @opaque
    def abandon(self, phase: int, error: BaseException) -> None:
        """The pass, or a signal handler inside one of the two methods above, has raised."""
        try:
            if clock.phase != phase:
                self.end(phase)
                note_failure(error)
        except Exception as failure:
            self.source.fail(failure)


backwards = Backwards()


def install(source: Source) -> None:
    backwards.source = source
    tracing = torch.compiler.is_dynamo_compiling

    def timed(original: Any) -> Any:
        def call(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
            if tracing() or clock.in_backward:
                return original(roots, *args, **kwargs)
            phase = clock.phase
            thread = get_ident()
            try:
                left = backwards.begin(roots, kwargs.get("accumulate_grad", False))
                result = original(roots, *args, **kwargs)
                if left is not None:
                    backwards.end(left)
            except BaseException as error:
                if thread == clock.thread:
                    clock.in_backward = False
                    backwards.abandon(phase, error)
                raise
            return result

        return call

    # One level below `backward`: wrapping that adds a graph break where compiled code calls it.
    wrap(torch.autograd, "_engine_run_backward", timed)
