"""Compilations by torch.compile, through the hooks that `torch._utils_internal` leaves empty."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from types import FunctionType
from typing import Any

import torch._utils_internal

from distobs.probe.hooks.patching import opaque, redirect
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.compile import series, usage
from distobs.probe.sources.compile.compilations import CompileFollower, hit_the_limit, recompile_reason
from distobs.probe.sources.compile.report import FunctionPlace
from distobs.probe.sources.steps.asides import asides
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout, slots

MAX_FUNCTIONS = 1024
PUBLISHED_FUNCTIONS = 8


class Compiles(Source):
    """Owns the filled hooks and the list of recompiled functions. The hooks run on any thread that compiles."""

    name = "compile"
    records = "Compilations by `torch.compile`"
    needs = (*HIDING, "_utils_internal.log_compilation_event", "_utils_internal.signpost_event")
    metrics = series.ALL

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[FunctionPlace, slots.RawRecompiles] = {}
        self._follower = CompileFollower()
        self._undo: dict[str, Callable[[], None]] = {}

    def turn_on(self) -> None:
        super().turn_on()
        if self.on:  # the process may just have got its file, which starts with empty slots
            self._follower.report.publish()

    def install(self) -> None:
        series.RECOMPILE_SECONDS.add(0)
        series.LIMIT_HITS.add(0)

    def resume(self) -> None:
        self._follower.forget_unfinished()
        listeners: dict[str, list[Callable[..., None]]] = {"log_compilation_event": [self._record]}
        for listener in (*self._follower.hooks, *usage.HOOKS):
            listeners.setdefault(listener.__name__, []).append(listener)
        for name in listeners.keys() - self._undo.keys():
            hook = getattr(torch._utils_internal, name, None)
            # Only a plain function can take another's code. Anything else is somebody's own back end.
            if isinstance(hook, FunctionType) and not hook.__closure__:
                self._fill(name, hook, listeners[name])

    def _fill(self, name: str, hook: FunctionType, listeners: list[Callable[..., None]]) -> None:
        def listening(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                if self.on:
                    try:
                        for listener in listeners:
                            listener(*args, **kwargs)
                    except Exception as error:
                        self.fail(error)
                return original(*args, **kwargs)

            return call

        code = hook.__code__
        self._undo[name] = redirect(hook, listening)
        # Dynamo decides by a function's file whether to trace into it.
        hook.__code__ = hook.__code__.replace(co_filename=code.co_filename, co_firstlineno=code.co_firstlineno)
        opaque(hook)

    def suspend(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def after_fork(self) -> None:
        self._follower.report.after_fork()

    def _record(self, metrics: Any, *_: Any, **__: Any) -> None:
        cells = recorder.cells
        now = monotonic()
        seconds = (metrics.duration_us or 0) / 1e6
        cells[layout.COMPILE_SECONDS] += seconds
        if get_ident() == clock.thread or clock.in_backward:
            asides.note_compilation(seconds)
        cells[layout.PROGRESS_AT] = now
        recorder.event(now - seconds, seconds, layout.COMPILE_EVENT, 0, 0, clock.steps, 0, 0, 0)
        # The record of a compilation that was refused at the recompile limit does not name its function.
        place = self._follower.place(metrics.compile_id, lambda name: getattr(metrics, name, None))
        if metrics.is_forward is False or place is None:
            return
        if hit_the_limit(metrics):
            self._note_recompile(place, metrics, seconds, now, gave_up=True)
        elif metrics.co_name:
            cells[layout.COMPILES] += 1
            if metrics.cache_size or getattr(metrics, "recompile_reason", None):
                cells[layout.RECOMPILES] += 1
                self._note_recompile(place, metrics, seconds, now, gave_up=False)

    def _note_recompile(self, place: FunctionPlace, metrics: Any, seconds: float, now: float, gave_up: bool) -> None:
        if place not in self._functions and len(self._functions) >= MAX_FUNCTIONS:
            return
        earlier = self._functions.get(place)
        known = slots.RawRecompiles(
            frame=place,
            count=0 if gave_up else 1,
            seconds=seconds,
            gave_up=gave_up,
            first_step=earlier["first_step"] if earlier else clock.steps,
            last_step=clock.steps,
            at=now,
            frames=call_sites.relevant_frames(call_sites.stack(sys._getframe()))[:4],
        )
        if earlier:
            known["count"] += earlier["count"]
            known["seconds"] += earlier["seconds"]
            known = earlier | known  # which keeps its reason, if torch gives none now
        if reason := recompile_reason(metrics, place):
            known["reason"] = reason.partition("\n")[0][:300]
        self._functions[place] = known
        latest = sorted(self._functions.values(), key=lambda function: (function["count"] >= 4, function["at"]))
        recorder.publish(slots.RECOMPILES, latest[-PUBLISHED_FUNCTIONS:])


compiles = Compiles()
