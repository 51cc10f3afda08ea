"""Forward passes.

A global module hook makes torch.compile warn and recompile, and a hook on the user's module is saved
with it. So `Module.__call__` gets new code instead. It stays the same function object, which Dynamo
and FX recognise and bypass, and it adds no frame to a stack.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from distobs.probe.hooks import model_reading, passive, torch_requirements
from distobs.probe.hooks.model_reading import own_parameters, requires_grad
from distobs.probe.hooks.patching import opaque, transparent
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.asides import asides
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.loaders import leading_size, loaders
from distobs.protocol import slots
from distobs.protocol.layout import BATCH, BY_FORWARD, FORWARD, FORWARDS, MODELS, SAMPLES, STEPS

_NOT_TIMED = -1
_is_grad_enabled = torch.is_grad_enabled
_in_autograd = torch_requirements.find("_C._current_graph_task_id")
is_compiling: Callable[[], object] = torch.compiler.is_compiling
if "_is_compiling_flag" in vars(torch.compiler):  # the same, without its two calls
    is_compiling = partial(vars(torch.compiler).get, "_is_compiling_flag")


class _Nesting(threading.local):
    inside = False


@dataclass
class _Called:
    """A module that the script has called directly."""

    module: weakref.ref[nn.Module]
    has_parameters: bool = False
    is_model: bool = False
    batch_first: bool = True
    calls: int = 0
    step: int = 0  # of its latest call
    samples: int = 0  # in its first call
    inferred_in: int = -2  # the step of its latest call without gradients
    infers_in_each_step: bool = False
    trains_in_eval_mode: bool = False


class CalledModule(NamedTuple):
    module: nn.Module
    is_model: bool


class Forwards:
    """Owns the modules that the script has called directly. Any thread may call one; only the training one is timed.

    The model is whichever of them holds the anchor: the first layer that is trained.
    """

    source: Source

    def __init__(self) -> None:
        self.nesting = _Nesting()
        self.on_model: list[Callable[[nn.Module], None]] = []
        self.on_model_call: Callable[[Any], None] | None = None  # told of the inputs; set for a few steps at a time
        self.on_training_call: Callable[[nn.Module, Any, Any], None] | None = None  # of the model, with gradients
        self._called: dict[int, _Called] = {}
        self._anchor: weakref.ref[nn.Module] | None = None
        self._anchor_trains = False

    @opaque
    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, _Called] | None:
        """Returns what `end` needs: the phase that was left and the module. A plain tuple: the measured hot path."""
        own_thread = get_ident() == clock.thread or clock.may_take_over()
        # Activation checkpointing calls modules again during backward; export calls them with stand-ins.
        in_backward = clock.in_backward and (own_thread or _in_autograd() != -1)
        if in_backward or not self.source.on or is_compiling():
            return None
        try:
            called = self._called.get(id(module)) or self._meet(module, args or kwargs)
            called.calls += 1
            called.step = clock.steps
            has_gradients = _is_grad_enabled()
            if own_thread and (asides.open or not has_gradients):
                self._note_purpose(called, has_gradients)
            if called.is_model:
                if has_gradients and self.on_training_call is not None:
                    self.on_training_call(module, args, kwargs)
                recorder.cells[FORWARDS] += 1
                if not loaders.counts_samples and called.batch_first and not torch._C._is_tracing():
                    recorder.cells[SAMPLES] += leading_size(args or kwargs, least_dimensions=2)
                if not loaders.training and has_gradients:
                    clock.batch = recorder.cells[BATCH] = clock.batch + 1  # the measured hot path
                if self.on_model_call is not None and own_thread and not torch._C._is_tracing():
                    self.on_model_call((args, kwargs))
            self.nesting.inside = True
            return clock.switch(FORWARD) if own_thread else _NOT_TIMED, called
        except Exception as error:
            self.nesting.inside = False
            self.source.fail(error)
            return None

    def is_in_eval_mode(self) -> bool:
        """The anchor is asked: a wrapper, such as DDP or DeepSpeed's engine, need not hear of `eval()`."""
        anchor = self._anchor() if self._anchor else None
        return anchor is not None and model_reading.module_fields(anchor).get("training") is False

    def _note_purpose(self, called: _Called, has_gradients: bool) -> None:
        """Tells evaluation from training. Passes without gradients that every step makes, as a teacher's, train too."""
        if not called.has_parameters or clock.mode == BY_FORWARD:
            return
        is_in_eval_mode = called.is_model and self.is_in_eval_mode()
        if has_gradients:
            called.trains_in_eval_mode = is_in_eval_mode
            asides.note_training()
            return
        if called.inferred_in != clock.steps:
            called.infers_in_each_step = clock.steps in (0, called.inferred_in + 1)
            called.inferred_in = clock.steps
        if (is_in_eval_mode and not called.trains_in_eval_mode) or not called.infers_in_each_step:
            asides.note_evaluation(has_own_loader=bool(loaders.unsettled), in_eval_mode=is_in_eval_mode)
        else:
            asides.note_training()

    @opaque
    def end(self, began: tuple[int, _Called], result: Any = None) -> None:
        self.nesting.inside = False
        left, called = began
        try:
            if left != _NOT_TIMED:
                clock.switch(left)
            if called.is_model and clock.mode == BY_FORWARD:
                if left == _NOT_TIMED and not clock.steps:
                    clock.adopt_thread()
                if get_ident() == clock.thread:
                    if left == _NOT_TIMED:
                        clock.switch(clock.phase)
                    clock.end_step()
        except Exception as failure:
            self.source.fail(failure)

    @opaque
    def abandon(self, phase: int, error: BaseException | None) -> None:
        """The call, or a signal handler inside one of the two methods above, has raised."""
        try:
            clock.return_to(phase)
            if error is not None:
                note_failure(error)
        except Exception as failure:
            self.source.fail(failure)

    @property
    def knows_a_model(self) -> bool:
        return self._anchor is not None

    def called_modules(self, since_step: int = 0) -> list[CalledModule]:
        """Those that the script has called directly, in order."""
        pairs = [
            (called.module(), called.is_model) for called in list(self._called.values()) if called.step >= since_step
        ]
        return [CalledModule(module, is_model) for module, is_model in pairs if module is not None]

    def training_modules(self) -> list[nn.Module]:
        """The model, and the others with weights that the latest step has called, but never without gradients."""
        recent = [called for called in list(self._called.values()) if called.step >= clock.steps - 1]
        models = [called for called in recent if called.is_model]
        others = [each for each in recent if each.has_parameters and not each.is_model and not each.infers_in_each_step]
        return [module for called in (*models, *others) if (module := called.module()) is not None]

    def _meet(self, module: nn.Module, inputs: Any) -> _Called:
        key = id(module)
        # A callback written in Python could run a signal handler, and lose its exception.
        called = _Called(weakref.ref(module, partial(self._called.pop, key)))
        owners = layers_with_parameters(module)
        if not owners:
            self._called[key] = called
            return called
        called.has_parameters = True
        self.source.session.claim()
        layers = model_reading.layers(module).values()
        called.batch_first = all(passive.fields(layer).get("batch_first") is not False for layer in layers)
        if called.batch_first and not torch._C._is_tracing():
            called.samples = leading_size(inputs, least_dimensions=2)
        with model_reading.unseen():
            trained = [each for each in owners if any(map(requires_grad, own_parameters(each).values()))]
        if self._anchor is None or self._anchor() is None or (trained and not self._anchor_trains):
            self._set_anchor((trained or owners)[0], bool(trained))
        called.is_model = self._holds_anchor(module)
        for call in self.on_model:
            call(module)
        self._called[key] = called  # last, so that all of this is done again if it is interrupted
        return called

    def _holds_anchor(self, module: nn.Module | None) -> bool:
        anchor = self._anchor() if self._anchor else None
        return module is not None and any(layer is anchor for layer in model_reading.layers(module).values())

    def _set_anchor(self, anchor: nn.Module, trains: bool) -> None:
        self._anchor = weakref.ref(anchor)
        self._anchor_trains = trains
        recorder.cells[MODELS] += 1
        for called in list(self._called.values()):
            is_model = self._holds_anchor(called.module())
            if is_model == called.is_model:
                continue
            called.is_model = is_model
            calls = called.calls if is_model else -called.calls
            recorder.cells[FORWARDS] += calls
            if not loaders.counts_samples:
                recorder.cells[SAMPLES] = max(0.0, recorder.cells[SAMPLES] + calls * called.samples)

    def trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether the optimizer trains a module that was called. If so, that module is the model."""
        trained = set(map(id, model_reading.trained_parameters(optimizer)))
        for module, is_model in self.called_modules():
            for layer in layers_with_parameters(module):
                if any(id(parameter) in trained for parameter in own_parameters(layer).values()):
                    if not is_model:
                        self._set_anchor(layer, trains=True)
                    return True
        return False


def layers_with_parameters(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in model_reading.layers(module).values() if own_parameters(layer)]


def note_failure(error: BaseException) -> None:
    """The script may swallow this exception, and skip a step that its peers take."""
    if passive.is_a(error, Exception):
        recorder.publish(slots.FAILURE, call_sites.describe_error(error, int(recorder.cells[STEPS]), sys._getframe(1)))


forwards = Forwards()
# These names are copied into the globals of `Module.__call__`.
_distobs_forwards = forwards
_distobs_watcher = forwards
_distobs_nesting = forwards.nesting
_distobs_clock = clock
_distobs_tracing = torch.compiler.is_dynamo_compiling


def _wrapped_call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    if _distobs_tracing() or _distobs_nesting.inside:
        return call(*args, **kwargs)
    watcher = _distobs_watcher
    nesting = _distobs_forwards.nesting
    phase = _distobs_clock.phase
    nested = nesting.inside  # only while diverted
    try:
        began = watcher.begin(self, args, kwargs)
        result = call(*args, **kwargs)
        if began:
            watcher.end(began, result)
    except BaseException as error:
        if not nested:
            was_watched = nesting.inside
            nesting.inside = False
            _distobs_forwards.abandon(phase, error if was_watched else None)
        raise
    return result


def divert(watcher: Any | None) -> None:
    """Show every call, nested ones too, to a watcher that passes the outermost on to `forwards`. None undoes it.

    Dynamo never reads these two names, so nothing is compiled again.
    """
    names = nn.Module._wrapped_call_impl.__globals__
    if watcher is None:
        names.update(_distobs_nesting=forwards.nesting, _distobs_watcher=forwards)
    else:
        names.update(_distobs_watcher=watcher, _distobs_nesting=_Nesting())


def install(source: Source) -> None:
    forwards.source = source
    original = nn.Module._wrapped_call_impl
    if set(original.__code__.co_names) != {"_compiled_call_impl", "_call_impl"}:
        raise RuntimeError("this torch calls modules in a way that distobs does not know")
    original.__globals__.update({name: value for name, value in globals().items() if name.startswith("_distobs_")})
    original.__code__ = transparent(_wrapped_call_impl).__code__
