"""Counts what each step trains on, from the shapes of the model's inputs."""

from __future__ import annotations

import math
import struct
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts, model_reading, passive, torch_requirements
from distobs.probe.hooks.model_reading import in_function_mode, module_fields
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.numerics import Numerics, numerics
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.probe.sources.steps.loaders import loaders
from distobs.probe.sources.work import costs, division, engines, graphs, inputs
from distobs.probe.sources.work.inputs import TOKENS_NAME, Shape
from distobs.probe.sources.work.sharing import Sharing, StepTraffic, sharing
from distobs.protocol import layout, slots
from distobs.protocol.layout import BY_FORWARD, FLOPS_UNIT, MODELS

MOST_CALLS = 1 << 16  # of one step
BATCHES_AHEAD = 3  # that a loader may have given, and the model has yet to see
RECOUNT_SECONDS = 60.0  # between two looks at the weights, some of which may have been frozen or thawed
_Tensor = torch.Tensor
_is_jit_tracing = torch_requirements.find("_C._is_tracing")
_pack = struct.Struct(f"{layout.WORK_CELLS}d").pack_into
_WORK_AT = layout.CELLS_AT + 8 * layout.WORK


class _Amount(NamedTuple):
    samples: int = 0
    tokens: int = 0
    flops: float = 0.0


@dataclass
class _FirstStep:
    """What is gathered while a model takes its first step."""

    traffic: StepTraffic = field(default_factory=StepTraffic)
    has_indexes: bool = False
    is_named: bool = False
    is_packed: bool = False  # a row holds several sequences, of lengths that are not known
    in_float32: bool | None = None


class WorkCounts(Source):
    """Owns the cells and the slot of the work done. The steps' hooks call it, on the training thread.

    A plain step only collects shapes, and adds what the step before it did if they are the same.
    """

    name = "work"
    records = "Samples, tokens and FLOPs trained on, and how the losses of a step add up"
    needs = Numerics.needs

    def __init__(self) -> None:
        super().__init__()
        self._shapes: list[Shape] = []  # of this step's calls
        self._doubtful: Shape = ()  # of a call that trains only if a backward pass follows
        self._surplus: list[Shape] = []  # of the first step's calls
        self._known_shapes: list[Shape] = []
        self._known_amount = _Amount()
        self._samples = 0
        self._tokens = 0
        self._flops = 0.0
        self._passes = 0  # before this step
        self._most_passes = 1
        self._ahead = 0  # samples
        self._follows_loader = False
        self._drew = True  # in the step before
        self._engine: weakref.ref[nn.Module] | None = None
        self._skipped = 0.0
        self._model = -1.0  # the count of models when this one was described
        self._first: _FirstStep | None = None
        self._described = _FirstStep()
        self._divisors: list[list[graphs.Divisor]] = []  # of the first and the latest loss of a watched step
        self._is_watching = False
        self._has_tokens = False
        self._batch_first = True
        self._sharing = Sharing()
        self._cost: costs.ModelCost | None = None
        self._counted_at = 0.0
        self._sums_losses = False
        self._workload: slots.RawWorkload | None = None

    def install(self) -> None:
        self._slot = LiveSlot(self._publish)
        forwards.on_training_call = self._note_call
        forwards.on_model.append(self._meet)
        clock.on_step = self._end_step

    def _publish(self) -> None:
        if self._workload:
            recorder.publish(slots.WORKLOAD, self._workload)

    def _meet(self, module: nn.Module) -> None:
        if self.on and self._model != recorder.cells[MODELS]:
            self._watch()
        if engines.is_engine(module):
            self._engine = weakref.ref(module)
            self._skipped = engines.skipped_steps(module)

    def _watch(self) -> None:
        if self._first is None and self._model != recorder.cells[MODELS]:
            self._first = _FirstStep()
        self._is_watching = True
        backwards.on_pass = self._note_pass

    def _note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of the model, with gradients. The measured hot path."""
        if not self.on or _is_jit_tracing():
            return
        try:
            if self._engine is not None and self._engine() is module:
                self._follow_engine(module)
                module = engines.model_of(module)
            given = kwargs.get(TOKENS_NAME) if kwargs else args[0] if args else None
            is_plain = type(given) is _Tensor and not in_function_mode() and not given.is_nested
            shape: Shape = given.shape if is_plain else ()  # type: ignore[union-attr]
            if len(shape) < 2 or self._first is not None:
                shape = self._look_for_batch(args, kwargs)
            if clock.mode == BY_FORWARD or module_fields(module).get("training") is False:
                self._doubtful = shape
                backwards.after_next[self._confirm] = None
            elif len(self._shapes) < MOST_CALLS:
                self._doubtful = ()
                self._shapes.append(shape)
        except Exception as error:
            self.fail(error)

    def _look_for_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shape:
        with model_reading.unseen():
            found = inputs.of_call(args, kwargs)
            shape: Shape = model_reading.shape(found.tensor) if found else ()
            if first := self._first:
                first.traffic.whole.open()
                first.traffic.forward.open()
                if found:
                    first.has_indexes = found.has_indexes
                    first.is_named = found.is_named
                    first.is_packed = len(shape) == 1 or (shape[0] == 1 and "position_ids" in kwargs)
                    first.traffic.has_open_end |= model_reading.requires_grad(found.tensor)
        return shape

    def _confirm(self) -> None:
        try:
            if self._doubtful and len(self._shapes) < MOST_CALLS:
                self._shapes.append(self._doubtful)
            self._doubtful = ()
            if clock.mode == BY_FORWARD:  # the step has ended already
                self._end_step()
        except Exception as error:
            self.fail(error)

    def _follow_engine(self, engine: nn.Module) -> None:
        """A step that it has skipped for an overflow counts, as in its own log. No optimizer was called for it."""
        numerics.loss_scale = engines.loss_scale(engine)
        skipped = engines.skipped_steps(engine)
        has_skipped = skipped == self._skipped + 1 and backwards.started_in == clock.steps
        self._skipped = skipped
        if has_skipped and clock.mode == layout.BY_OPTIMIZER:
            clock.switch(clock.phase)
            clock.end_step()

    def _note_pass(self, roots: Any) -> None:
        """A backward pass begins in a watched step."""
        if not self.on:
            return
        try:
            with model_reading.unseen():
                tensors = [root for root in roots if passive.is_a(root, _Tensor)]
                loss = tensors[0] if len(tensors) == 1 and model_reading.numel(tensors[0]) == 1 else None
                if loss is not None and not self._sums_losses:
                    self._divisors = [*self._divisors[:1], graphs.divisors(loss)]
                if first := self._first:
                    self._note_first_pass(first, tensors, is_loss=loss is not None)
        except Exception as error:
            self.fail(error)

    def _note_first_pass(self, first: _FirstStep, roots: list[Any], is_loss: bool) -> None:
        first.traffic.forward.close()
        first.traffic.after_backward.forget()
        first.traffic.has_open_end |= bool(roots) and not is_loss
        backwards.after_next[first.traffic.after_backward.open] = None
        if first.in_float32 is None and roots:
            first.in_float32 = graphs.multiplies_in_float32(roots[0])
            self._sums_losses = division.is_under_trainer()

    def _end_step(self) -> None:
        """The measured hot path."""
        if not self.on:
            return
        try:
            shapes = self._shapes
            passes = backwards.passes - self._passes
            if not passes and not shapes:
                return
            self._shapes = []
            self._passes += passes
            if self._is_watching:
                shapes = self._conclude(shapes, passes)
            if shapes != self._known_shapes:
                self._known_amount = self._amount(shapes)
                self._known_shapes = shapes
            samples, tokens, flops = self._known_amount
            drawn = loaders.drawn
            loaders.drawn = 0
            if drawn != samples or self._follows_loader:
                samples = self._by_loader(samples, drawn, passes)
            self._samples += samples
            self._tokens += tokens
            self._flops += flops
            _pack(recorder.memory, _WORK_AT, clock.steps, self._samples, self._tokens, self._flops, passes)
            if clock.mark is not None or passes > self._most_passes or self._surplus:
                self._most_passes = max(passes, self._most_passes)
                self._watch()
        except Exception as error:
            self.fail(error)

    def _by_loader(self, seen: int, drawn: int, passes: int) -> int:
        """The samples of a step in which the model has seen another number than the training loaders gave.

        Mostly they are a batch ahead. Their count holds where the model sees a sample several times, as two views of
        it or a GAN's critic do, and where its input shows no batch.
        """
        size = loaders.batch_size
        ready = self._ahead + drawn
        is_regular = self._drew if drawn else self._follows_loader
        self._drew = drawn > 0
        if not seen:
            used = min(ready, passes * size)
        elif is_regular and 2 * ready <= seen:
            used = ready
        else:
            used = seen
        self._follows_loader = used != seen and drawn > 0
        self._ahead = min(max(0, ready - used), BATCHES_AHEAD * size)
        return used

    def _amount(self, shapes: list[Shape]) -> _Amount:
        samples = 0
        tokens = 0
        flops = 0.0
        for shape in filter(None, shapes):
            if len(shape) > 1 and self._batch_first:
                samples += shape[0]
            if self._has_tokens:
                tokens += math.prod(shape)
            if cost := self._cost:
                rows = math.prod(shape if self._has_tokens else shape[:-1])
                flops += rows * (cost.per_row + cost.per_pair * self._sequence_length(shape))
        return _Amount(samples, tokens, flops / self._sharing.tensor / FLOPS_UNIT)

    def _sequence_length(self, shape: Shape) -> int:
        dimensions = 2 if self._has_tokens else 3
        is_known = len(shape) >= dimensions and self._batch_first and not self._described.is_packed
        return shape[1 - dimensions] * self._sharing.context if is_known else 0

    def _conclude(self, shapes: list[Shape], passes: int) -> list[Shape]:
        """Of a watched step: a model's first or second, a sampled one, or one after more passes than ever.

        Returns the shapes to count now. A first step may have calls that only try the model out, as a pipeline's does.
        So those beyond its backward passes count only if the second step has such calls too.
        """
        is_first = self._first is not None
        divisors = self._divisors
        self._divisors = []
        self._is_watching = False
        backwards.on_pass = None
        with model_reading.unseen():
            if self._first is not None:
                self._describe(self._first)
            if self._first is not None or clock.since - self._counted_at > RECOUNT_SECONDS:
                self._count_weights(shapes)
        self._first = None
        if len(divisors) == 2 and not self._sums_losses:
            samples, tokens, _ = self._amount(shapes)
            self._sums_losses = division.is_divided(divisors[0], divisors[1], passes, samples, tokens)
        self._say_workload(shapes)
        if self._surplus and not is_first and len(shapes) > passes:
            samples, tokens, flops = self._amount(self._surplus)
            self._samples += 0 if loaders.drawn else samples
            self._tokens += tokens
            self._flops += flops
        self._surplus = shapes[:-passes] if is_first else []
        return shapes[len(self._surplus) :]

    def _describe(self, first: _FirstStep) -> None:
        first.traffic.whole.close()
        first.traffic.after_backward.close()
        modules = forwards.training_modules()
        layers = [layer for module in modules for layer in model_reading.layers(module).values()]
        self._model = recorder.cells[MODELS]
        self._described = first
        self._ahead = 0
        self._follows_loader = False
        self._drew = True
        self._has_tokens = first.has_indexes and (first.is_named or any(map(costs.is_embedding, layers)))
        self._batch_first = all(module_fields(layer).get("batch_first") is not False for layer in layers)
        self._sharing = Sharing(None)
        with interrupts.suppress(Exception):  # a framework's insides have changed, and so the figure is absent
            self._sharing = sharing(modules, first.traffic)

    def _count_weights(self, shapes: list[Shape]) -> None:
        self._counted_at = clock.since
        self._known_shapes = []
        self._known_amount = _Amount()
        self._cost = None
        modules = forwards.training_modules()
        shape = shapes[-1] if shapes else ()
        with interrupts.suppress(Exception):
            cost = costs.model_cost(modules) if shape else None
            # Without tokens, the rows of the input must be what the matrices are multiplied with.
            is_whole = len(modules) == 1 or self._sharing.is_staged
            if cost and (self._has_tokens or (is_whole and shape[-1] == cost.width)):
                self._cost = cost

    def _say_workload(self, shapes: list[Shape]) -> None:
        cost = self._cost
        precision: slots.Precision = "16-bit"
        if self._described.in_float32:
            setup = attachment.identity.get("setup", {}) if attachment.identity else {}
            precision = "float32" if setup.get("float32 matmul precision") == "highest" else "tf32"
        workload = slots.RawWorkload(
            replicas=self._sharing.replicas,
            context=self._sharing.context,
            sums_losses=self._sums_losses,
            has_attention=bool(cost and cost.per_pair and shapes and self._sequence_length(shapes[-1])),
            has_frozen=bool(cost and cost.has_frozen),
            precision=precision,
            peak_flops=attachment.settings.peak_flops,
        )
        if workload != self._workload:
            self._workload = workload
            self._slot.refresh()


work = WorkCounts()
