"""Optimizer steps, which end a step. Of several optimizers the model's first one counts, and it counts once."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.patching import opaque, transparent, wrap
from distobs.probe.hooks.readback import readable
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.protocol import slots
from distobs.protocol.layout import (
    BY_OPTIMIZER,
    FORWARD,
    LEARNING_RATE,
    LEARNING_RATE_SEEN,
    OPTIMIZER,
    OPTIMIZERS,
    RESUMED_STEP,
)

# An optimizer that steps this often while the counted one does not has replaced it. A GAN's critic has not.
_STEPS_TO_TAKE_OVER = 32
_optimizer_fields = vars(Optimizer)["__dict__"].__get__


class Optimizers:
    """Owns the choice of the optimizer that counts steps. It may step on any thread, also on autograd's."""

    source: Source

    def __init__(self) -> None:
        self.on_begin: Callable[[Optimizer], None] | None = None  # a live capture's; for any optimizer; never raises
        self.before_step: Callable[[Optimizer], None] | None = None
        self.on_scale: Callable[[Any, Any], None] | None = None
        self.wants_each_step = False  # else `before_step` is called in sampled steps only
        # After a step: the optimizer, if it counts, and if it was skipped. One that counts waits for `look_at`.
        self.on_look: Callable[[Optimizer, bool, bool], None] | None = None
        self.look_at = math.inf
        self.scaler: Callable[[], Any] = lambda: None  # the latest GradScaler that has scaled a loss
        self.scaled_in: int | None = None
        self.stepped = 0
        self._counted: Callable[[], Optimizer | None] = lambda: None
        self.counted_trains_model = False  # when it was chosen
        self._counted_is_optimizer = False  # a wrapper may only have borrowed the step of one
        self._first_trained = 0  # the id of its first parameter, in the step in which it was chosen
        self._counts = False  # the step that is under way
        self._others: dict[int, int] = {}
        self.inside_on: int | None = None  # the thread that is in a step
        self._rate: float | None = None

    @opaque
    def begin(self, optimizer: Optimizer, thread: int) -> int | None:
        on_begin = self.on_begin  # another thread may clear it
        if on_begin is not None:
            on_begin(optimizer)
        if not self.source.on:
            return None
        try:
            counted = optimizer is self._counted() or self._elect(optimizer)
            # The measured hot path, so the first test of `_is_later_part` is written out.
            counts = counted and (backwards.started_in != clock.steps - 1 or not self._is_later_part(optimizer))
            if counts and self.before_step is not None and (clock.mark is not None or self.wants_each_step):
                self.before_step(optimizer)
            # An optimizer that runs inside backward may be on autograd's thread.
            if not counted and thread != clock.thread:
                return None
            self.inside_on = thread
            self._counts = counts
            return clock.switch(OPTIMIZER)
        except Exception as error:
            self.source.fail(error)
            return None

    @opaque
    def end(self, optimizer: Optimizer, left: int, worked: bool) -> None:
        self.stepped += 1
        try:
            clock.switch(left)
            self.inside_on = None
            if worked and (clock.since >= self.look_at or not self._counts) and self.on_look is not None:
                self.on_look(optimizer, self._counts, False)
            if worked and self._counts:
                self._count(optimizer)
        except Exception as error:
            self.source.fail(error)

    @opaque
    def skipped(self, optimizer: Any) -> None:
        """A GradScaler found overflowed gradients. The step still counts."""
        if not passive.is_a(optimizer, Optimizer):
            return
        try:
            optimizer = passive.fields(optimizer).get("optimizer", optimizer)
            counted = self.source.on and (optimizer is self._counted() or self._elect(optimizer))
            if counted and not self._is_later_part(optimizer):
                clock.switch(clock.phase)
                if clock.since >= self.look_at and self.on_look is not None:
                    self.on_look(optimizer, True, True)
                self._count(optimizer)
        except Exception as error:
            self.source.fail(error)

    @opaque
    def scaled(self, scaler: Any, loss: Any, scaled: Any) -> None:
        self.scaled_in = clock.steps
        if self.scaler() is not scaler:
            self.scaler = weakref.ref(scaler)
        if self.on_scale is not None:
            self.on_scale(loss, scaled)

    def _is_later_part(self, optimizer: Optimizer) -> bool:
        """It goes on to other parameters with the gradients of a step that has been counted.

        DeepSpeed's ZeRO shows its optimizer one group or partition at a time, and steps it for each.
        """
        return backwards.started_in == clock.steps - 1 and id(_first_parameter(optimizer)) != self._first_trained

    def _count(self, optimizer: Optimizer) -> None:
        groups = _optimizer_fields(optimizer).get("param_groups") if self._counted_is_optimizer else None
        if not (type(groups) is list and groups and type(groups[0]) is dict):
            groups = model_reading.parameter_groups(optimizer)
        rate = groups[0].get("lr") if groups else None
        if rate is not self._rate and (value := as_number(rate)) is not None:
            recorder.cells[LEARNING_RATE] = value
            recorder.cells[LEARNING_RATE_SEEN] = 1
            self._rate = rate if type(rate) is float else None  # a tensor changes in place
        if self._others:
            self._others.clear()
        if clock.mode == BY_OPTIMIZER:
            clock.end_step()

    def note_resumption(self, mark: slots.RawMark) -> None:
        """Adam and its kin count their steps, also those before the checkpoint that they were loaded from."""
        if mark["step"] == 1:
            states = passive.contents(passive.fields(self._counted()).get("state"))
            count = as_number(passive.entries(next(iter(states), None)).get("step"))
            recorder.cells[RESUMED_STEP] = count or 0

    def _elect(self, optimizer: Optimizer) -> bool:
        self.source.session.claim()
        current = self._counted()
        steps = self._others.get(id(optimizer), 0) + 1
        self._others[id(optimizer)] = steps
        if current is not None and steps < _STEPS_TO_TAKE_OVER:
            rival = clock.steps <= 1 and not self.counted_trains_model and forwards.trained_by(optimizer)
            if not rival and (steps < 2 or _first_parameter(optimizer) is not _first_parameter(current)):
                return False
            if rival:
                clock.count_again()
        trains_model = forwards.trained_by(optimizer)
        self._counted_is_optimizer = passive.is_a(optimizer, Optimizer)
        self._first_trained = id(_first_parameter(optimizer))
        self._counted = weakref.ref(optimizer)
        self.counted_trains_model = trains_model
        if not clock.steps and torch._C._current_graph_task_id() == -1:
            clock.adopt_thread()
        clock.steps_inside_forward = clock.phase == FORWARD
        clock.count_by(BY_OPTIMIZER)
        return True


def as_number(rate: Any) -> float | None:
    if type(rate) is not torch.Tensor:
        return passive.number(rate)
    with model_reading.unseen():
        return float(rate.item()) if rate.is_cpu and rate.numel() == 1 and readable(rate) is not None else None


def _first_parameter(optimizer: Optimizer) -> object:
    return next(iter(model_reading.trained_parameters(optimizer)), None)


optimizers = Optimizers()
_tracing = torch.compiler.is_dynamo_compiling


class _TimedStep:
    """Stands in for a class's own `step`, inside the wrapper that torch puts around that."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle ships a script's class with its wrapper's closure. It gets the function, and no trace of us."""
        return operator.getitem, ((self.step,), 0)

    def __repr__(self) -> str:
        return repr(self.step)

    @transparent
    def __call__(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Of nested steps, as in a wrapper around another optimizer, only the outermost is seen.
        if _tracing() or optimizers.inside_on is not None:
            return self.step(optimizer, *args, **kwargs)
        phase = clock.phase
        thread = get_ident()
        try:
            left = optimizers.begin(optimizer, thread)
            result = self.step(optimizer, *args, **kwargs)
            if left is not None:
                optimizers.end(optimizer, left, True)
        except BaseException:
            if optimizers.inside_on == thread:
                optimizers.inside_on = None
                optimizers.end(optimizer, phase, False)
            raise
        return result


@opaque
def _time(step: Any) -> None:
    """A scheduler may already hold torch's wrapper, so what that calls is replaced instead."""
    while type(step) is FunctionType and not _is_torchs_wrapper(step):
        step = vars(step).get("__wrapped__")
    if type(step) is FunctionType and step.__closure__:
        inner = step.__closure__[step.__code__.co_freevars.index("func")]
        if type(inner.cell_contents) is not _TimedStep:
            inner.cell_contents = _TimedStep(inner.cell_contents)


@opaque
def _created(optimizer: Optimizer) -> None:
    clock.count_by(BY_OPTIMIZER)
    recorder.cells[OPTIMIZERS] += 1
    _time(passive.stored(optimizer, "step"))  # a class that came in a pickle is wrapped already


def _is_torchs_wrapper(function: FunctionType) -> bool:
    """By its names, which stay the same in a copy that another process has pickled."""
    return "func" in function.__code__.co_freevars and "_optimizer_step_code" in function.__code__.co_names


def _hooked_steps(kind: type[Optimizer]) -> list[Any]:
    """Creating an optimizer wraps its class's `step`, and marks that."""
    step = vars(kind).get("step")
    own = [step] if passive.fields(step).get("hooked") else []
    return own + [step for subclass in type.__subclasses__(kind) for step in _hooked_steps(subclass)]


def install(source: Source) -> None:
    """Torch's global step hooks would be traced away under torch.compile, and are not called when a step raises."""
    optimizers.source = source
    hook_step = Optimizer.profile_hook_step

    @transparent
    def hooking(func: Any) -> Any:
        wrapper = hook_step(func)
        if not _tracing():
            _time(wrapper)
        return wrapper

    def creating(original: Any) -> Any:
        def call(self: Any) -> Any:
            original(self)
            if not _tracing():
                _created(self)

        return call

    def stepping(original: Any) -> Any:
        def call(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if _tracing():
                return original(self, optimizer, *args, **kwargs)
            stepped = optimizers.stepped
            result = original(self, optimizer, *args, **kwargs)
            if optimizers.stepped == stepped:
                optimizers.skipped(optimizer)
            return result

        return call

    def scaling(original: Any) -> Any:
        def call(self: Any, outputs: Any) -> Any:
            scaled = original(self, outputs)
            if not _tracing() and scaled is not outputs:
                optimizers.scaled(self, outputs, scaled)
            return scaled

        return call

    for step in _hooked_steps(Optimizer):
        clock.count_by(BY_OPTIMIZER)
        _time(step)
    Optimizer.profile_hook_step = staticmethod(hooking)  # type: ignore[method-assign]
    wrap(Optimizer, "_patch_step_function", creating)
    wrap(torch.amp.grad_scaler.GradScaler, "step", stepping)
    wrap(torch.amp.grad_scaler.GradScaler, "scale", scaling)
