"""One live capture in one rank.

It puts nothing on a module: a hook there would be saved and copied with the model, make torch.compile recompile, and
turn off fast paths that round differently. It watches from the probe's place in `Module.__call__` instead.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from distobs.dumper.core import Dumper
from distobs.dumper.live.gradient_hook import GradientHook
from distobs.dumper.live.module_names import NamedModule, matches, named_modules, parameters_of
from distobs.dumper.live.status import dumper_slot
from distobs.dumper.storage.value_copies import unobserved
from distobs.dumper.values import tensors_in
from distobs.probe.hooks import hidden_threads, interrupts, model_reading
from distobs.probe.hooks.patching import opaque
from distobs.probe.sources.steps import forward
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards, is_compiling
from distobs.probe.sources.steps.optimizers import optimizers
from distobs.protocol.control import CaptureRequest
from distobs.protocol.layout import BY_FORWARD
from distobs.protocol.slots import CaptureState, CaptureStatus, DumperStatus

MAX_RECORDS = 200_000
_NAMED_SILENT = 3
# Of the dumper's variables, only these apply: a filter or a layout meant for the script does not.
_BOUNDS = [f"{prefix}DUMPER_MAX_{what}" for prefix in ("", "DISTOBS_") for what in ("MEMORY", "DISK")]


class _ModuleCall(NamedTuple):
    outer: Any  # what `forwards.begin` gave, for an outermost call
    target: NamedModule | None


class Capture:
    """Owns a dumper and gradient hooks for its steps. The training thread drives it; any thread may finish it."""

    def __init__(self, request: CaptureRequest, folder: Path) -> None:
        self.state: CaptureState = "waiting"
        self.trouble = ""
        self._request = request
        self._folder = folder
        self._pid = os.getpid()
        self._first_step = request["at"]
        self._steps_done = 0
        self._records = 0
        self._known_roots = 0
        self._targets: dict[int, NamedModule] = {}
        self._silent: dict[str, None] = {}  # chosen, but not called yet
        self._hooks: list[GradientHook] = []
        self._without_graph: set[str] = set()
        self._stepped_parameters: set[int] = set()
        self._dumper: Dumper | None = None
        self._last_status: DumperStatus | None = None
        self._ending = threading.Lock()

    def status(self) -> CaptureStatus:
        dumper = self._dumper
        written = dumper.status() if dumper else self._last_status
        stopped = written["stopped"] if written else None
        silent = list(self._silent) if self.state == "done" else []
        return {
            "name": self._request["name"],
            "folder": str(self._folder),
            "state": self.state,
            "first_step": self._first_step,
            "steps": self._request["steps"],
            "steps_done": min(self._steps_done, self._request["steps"]),
            "dumps": written["dumps"] if written else 0,
            "bytes": written["bytes"] if written else 0,
            "errors": written["errors"] if written else 0,
            "trouble": (self.trouble or stopped or "")[:300],
            "not_called": len(silent),
            "not_called_names": [name[:100] for name in silent[:_NAMED_SILENT]],
        }

    def arm(self) -> None:
        """At a step's end, or from any thread for a step that lies ahead."""
        clock.after_step[self._step_ended] = None
        with self._guard():
            self._start_if_due()

    def _start_if_due(self) -> None:
        step = clock.steps + 1
        if self._first_step is not None and step != self._first_step:
            if step > self._first_step:
                self.finish("failed", f"step {self._first_step} had already begun")
            return
        self._dumper = Dumper(environ={name: os.environ[name] for name in _BOUNDS if name in os.environ})
        self._dumper.configure(
            enable=True,
            dir=str(self._folder.parent),
            exp_name=self._folder.name,
            enable_output_console=False,
            stats_only=self._request["stats_only"],
        )
        self._first_step = step
        self.state = "capturing"
        self._choose_modules()
        forward.divert(self)
        if self._request["grads"]:
            optimizers.on_begin = self._optimizer_begins

    def _choose_modules(self) -> None:
        self._known_roots = len(forwards.called_modules())
        before = self._targets
        self._targets = {
            id(each.module): each
            for each in named_modules()
            if not each.compiled and any(matches(pattern, each.name) for pattern in self._request["modules"])
        }
        for key, each in self._targets.items():
            if key not in before and type(each.module).forward is not nn.Module.forward:  # a ModuleList is never called
                self._silent[each.name] = None

    @opaque
    def _step_ended(self) -> None:
        with self._guard():
            if self.state == "waiting":
                self._start_if_due()
                return
            self._steps_done += 1
            self._stepped_parameters.clear()
            self._without_graph.clear()
            # Where a step is a forward pass, its gradients come after its end.
            extra = 1 if clock.mode == BY_FORWARD and self._hooks else 0
            if self._steps_done >= self._request["steps"] + extra:
                self.finish("done")

    def finish(self, state: CaptureState, trouble: str = "") -> None:
        """From any thread. The files are written out in the background."""
        if not self._ending.acquire(blocking=False):
            return
        if self.state == "capturing":
            forward.divert(None)
            optimizers.on_begin = None
        self.trouble = trouble
        self.state = "writing"
        clock.after_step.pop(self._step_ended, None)
        self._targets = {}
        while self._hooks:
            self._hooks.pop().remove()
        if os.getpid() == self._pid:
            hidden_threads.start_hidden(self._close, state)

    def _close(self, state: CaptureState) -> None:
        try:
            if self._dumper is not None:
                self._dumper.close()
                self._last_status = self._dumper.status()
        except Exception as error:
            state = "failed"
            self.trouble = f"{type(error).__name__}: {error}"
        self.state = state
        self._dumper = None
        with contextlib.suppress(Exception):
            dumper_slot.refresh()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with model_reading.unseen():
                yield
        except Exception as error:
            interrupts.pass_on(error)
            with interrupts.suppress(Exception):
                self.finish("failed", f"{type(error).__name__}: {error}")

    @property
    def _is_recording(self) -> bool:
        return self.state == "capturing" and self._steps_done < self._request["steps"] and _values_are_real()

    @opaque
    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModuleCall | None:
        outer = None if forwards.nesting.inside else forwards.begin(module, args, kwargs)
        target = None
        with self._guard():
            if not forwards.source.on:
                self.finish("failed", "distobs stopped watching this rank")
            elif self._is_recording:
                if outer and len(forwards.called_modules()) != self._known_roots:
                    self._choose_modules()
                if target := self._targets.get(id(module)):
                    self._silent.pop(target.name, None)
                    for key, value in (*enumerate(args), *kwargs.items()):
                        self._take(target.name, f"inputs.{key}", value)
        return _ModuleCall(outer, target) if outer or target else None

    @opaque
    def end(self, began: _ModuleCall, result: Any = None) -> None:
        outer, target = began
        with self._guard():
            if target and self._is_recording:
                self._take(target.name, "output", result)
        if outer:
            forwards.end(outer)

    def _take(self, module: str, role: str, value: Any) -> None:
        # Checkpointing computes the same values again. In its reentrant form, only those get gradients.
        again = torch._C._current_graph_task_id() != -1
        step = clock.steps + 1
        for suffix, tensor in tensors_in(value, passively=True):
            name = f"{module}.{role}{suffix}"
            if not again:
                self._record(name, step, "value", module, tensor)
            if not self._request["grads"] or _compiles_autograd():
                continue
            if not torch.is_grad_enabled():
                self._without_graph.add(name)
            elif model_reading.requires_grad(tensor) and (not again or name in self._without_graph):
                self._hooks.append(GradientHook(tensor, partial(self._record, f"grad__{name}", step, "grad", module)))

    @opaque
    def _optimizer_begins(self, optimizer: torch.optim.Optimizer) -> None:
        """Records the parameters' gradients, which are only now accumulated, reduced and clipped."""
        with self._guard():
            if not self._is_recording:
                return
            own = set(map(id, model_reading.trained_parameters(optimizer)))
            # Innermost first, so that a parameter is listed under the nearest module that was chosen.
            for target in reversed(list(self._targets.values())):
                for name, parameter in parameters_of(target):
                    is_new = id(parameter) in own and id(parameter) not in self._stepped_parameters
                    gradient = model_reading.gradient(parameter) if is_new else None
                    if gradient is not None:
                        self._stepped_parameters.add(id(parameter))
                        self._record(f"grad__param__{name}", clock.steps + 1, "param_grad", target.name, gradient)

    def _record(
        self, name: str, step: int, kind: str, module: str, tensor: torch.Tensor, shape: torch.Size | None = None
    ) -> None:
        with self._guard():
            dumper = self._dumper
            if self.state != "capturing" or dumper is None or not _values_are_real():
                return
            self._records += 1
            if self._records > MAX_RECORDS:
                self.finish("failed", f"a capture holds at most {MAX_RECORDS:,} tensors of one rank")
                return
            with unobserved(), torch.no_grad():
                value = tensor if shape is None else tensor.reshape(shape)
                dumper.record(name, value, step=step, kind=kind, module=module)


def _values_are_real() -> bool:
    """Not while something traces the model, maps over it, or records a CUDA graph."""
    return not (
        is_compiling()
        or torch._C._is_tracing()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _compiles_autograd() -> bool:
    """Compiled autograd traces hooks, so a new one would make it compile again."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd)
