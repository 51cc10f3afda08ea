"""The loss, and sampled fingerprints of the weights. Neither needs a collective or a device sync."""

from __future__ import annotations

import math
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer

from distobs.probe.attachment import attachment
from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.hooks.readback import readable, readback
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources import versions
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.collectives.sites import Site, Sites
from distobs.probe.sources.learning import series
from distobs.probe.sources.learning.sampling import SAMPLED_PARAMETERS, SAMPLED_VALUES, sample, spread
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.probe.sources.steps.optimizers import optimizers
from distobs.probe.sources.steps.source import Steps
from distobs.protocol import slots
from distobs.protocol.layout import COLLECTIVES, LOSS, LOSS_RING, LOSS_SEEN, OP_BYTES
from distobs.protocol.learning import RawLosses
from distobs.protocol.shapes import RawFrame

MAX_HYPERPARAMETERS = 24
LOCAL_STEPS = 2  # in a row under no_sync(); a single one is more likely a slip at the end of an epoch
EXACT_STREAK = 32  # steps in a row with a bad loss. A longer run is published only at multiples of this
# Bound once, for the hot path.
_Tensor = torch.Tensor
_REDUCED_BYTES = OP_BYTES + COLLECTIVES.index("all_reduce")
_SIGNS = [
    1.0 if zlib.crc32(bytes([i % 256, i // 256])) & 4 else -1.0 for i in range(SAMPLED_PARAMETERS * SAMPLED_VALUES)
]


class _Fingerprint(NamedTuple):
    projection: float
    size: float


class _ModelShape(NamedTuple):
    parameters: int
    signature: str
    trained_bytes: int
    frames: list[RawFrame]  # where the optimizer steps


def _fingerprint(values: list[float]) -> _Fingerprint | None:
    found = _Fingerprint(sum(map(float.__mul__, values, _SIGNS)), math.hypot(*values))
    return found if all(map(math.isfinite, found)) else None


def _hyperparameters(optimizer: Optimizer) -> dict[str, float]:
    found: dict[str, float] = {}
    for number, group in enumerate(model_reading.parameter_groups(optimizer)[:8]):
        for name, value in group.items():
            if type(name) is not str:
                continue
            values = passive.contents(value) if name == "betas" else [value]
            for place, item in enumerate(values):
                if type(item) in (float, int) and math.isfinite(item) and len(found) < MAX_HYPERPARAMETERS:
                    label = f"{name}[{place}]" if name == "betas" else name[:40]
                    found[f"{label} of group {number}" if number else label] = float(item)
    return found


def _is_transformed(loss: torch.Tensor) -> bool:
    """A float32 on the CPU that cannot be read from memory has no storage, as under torch.func."""
    return type(loss) is _Tensor and loss.dtype is torch.float32 and loss.is_cpu


def _alive(references: list[weakref.ref[torch.nn.Module]]) -> list[torch.nn.Module]:
    modules = [reference() for reference in references]
    return [module for module in modules if module is not None]


def _managed_by(wrapper: torch.nn.Module, parameters: list[Any]) -> list[Any]:
    managed = set(map(id, passive.contents(passive.stored(wrapper, "_module_parameters"))))
    return [parameter for parameter in parameters if id(parameter) in managed]


def _shape_of(trained: list[Any]) -> _ModelShape:
    shapes = repr([tuple(model_reading.shape(parameter)) for parameter in trained])
    learning = filter(model_reading.requires_grad, trained)
    size = sum(model_reading.numel(each) * model_reading.element_size(each) for each in learning)
    frames = call_sites.relevant_frames(call_sites.stack(sys._getframe()))[:4]
    return _ModelShape(len(trained), f"{zlib.crc32(shapes.encode()):08x}", size, frames)


class Numerics(Source):
    """Owns what is known of the model and of its first value that is not finite. The steps' hooks call it."""

    name = "numerics"
    records = "The loss, and sampled weights, gradients and hyperparameters"
    needs = (*Steps.needs, "_C._DisableAutocast", "_C._autograd._profiler_enabled", "_C._len_torch_dispatch_stack")

    def __init__(self) -> None:
        super().__init__()
        self.on_loss: Callable[[int, float], None] | None = None  # told of the step and the value, while it is set
        self.loss_scale = 1.0  # DeepSpeed's, which the ring's losses are freed of
        self._wrappers: list[weakref.ref[torch.nn.Module]] = []
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self._scaled: tuple[int, Any] | None = None
        self._trouble: slots.RawNonFinite = {}
        self._bad_step = 0
        self._bad_gradient_step = 0
        self._sites = Sites()
        self._frames: dict[Site, list[RawFrame]] = {}
        self._shape: _ModelShape | None = None
        self._began_finite = False
        self._described_step = 0
        self._reduced_bytes = 0.0  # up to that step
        self._trained_wrapper: weakref.ref[torch.nn.Module] | None = None
        self._synced_step = 0  # the last step with a backward pass outside no_sync()
        self._steps_locally = False

    def install(self) -> None:
        def creating(original: Any) -> Any:
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                original(module, *args, **kwargs)
                try:
                    self._meet(module)
                except Exception as error:
                    self.fail(error)

            return call

        wrap(DistributedDataParallel, "__init__", creating)
        forwards.on_model.append(self._meet)
        backwards.on_loss = self._loss
        optimizers.before_step = self._before_step
        optimizers.on_scale = self._scale

    @opaque
    def _meet(self, module: torch.nn.Module) -> None:
        self._models = [*self._models[-15:], weakref.ref(module)]
        for layer in (module, *model_reading.children(module).values()):
            if passive.is_a(layer, DistributedDataParallel) and all(known() is not layer for known in self._wrappers):
                self._wrappers = [*self._wrappers[-15:], weakref.ref(layer)]

    @opaque
    def _scale(self, loss: Any, scaled: Any) -> None:
        try:
            with model_reading.unseen():
                if self.on and passive.is_a(loss, _Tensor) and model_reading.numel(loss) == 1:
                    value = readable(loss)
                    self._scaled = id(scaled), None if value is None else value.detach()
                    self._trouble["scaler"] = True
        except Exception as error:
            self.fail(error)

    def _loss(self, root: Any) -> None:
        if not self.on:
            return
        try:
            wrapper = None if self._trained_wrapper is None else self._trained_wrapper()
            if wrapper is None or model_reading.module_fields(wrapper).get("require_backward_grad_sync") is not False:
                self._synced_step = clock.steps
            elif clock.steps - self._synced_step > LOCAL_STEPS:
                self._steps_locally = True
            if clock.mark is not None:
                recorder.publish(slots.LOSSES, RawLosses(frames=self._frames_of_backward()[:6]))
            if self._scaled is not None:
                scaled, unscaled = self._scaled
                self._scaled = None
                root = unscaled if scaled == id(root) else None
            if type(root) is _Tensor and not model_reading.in_function_mode():
                self._read_loss(root)
                return
            with model_reading.unseen():
                self._read_loss(root)
        except Exception as error:
            self.fail(error)

    def _read_loss(self, root: Any) -> None:
        value = series.from_memory(root)
        if value is None:
            loss = readable(root)
            if loss is None or loss.numel() != 1 or _is_transformed(loss):
                return
            if not loss.is_cpu:
                frames = self._frames_of_backward()
                judge = partial(self._judge_loss, clock.steps + 1, clock.batch, frames, self.loss_scale)
                readback.read(loss.detach().reshape(()), judge)
                return
            value = float(loss.item())
        if value - value == 0 and not self._bad_step and self.on_loss is None:  # finite, as it has been
            recorder.cells[LOSS] = value
            recorder.cells[LOSS_SEEN] = 1.0
            series.append(LOSS_RING, clock.steps + 1, value / self.loss_scale)
        else:
            frames = [] if self._bad_step or value - value == 0 else self._frames_of_backward()
            self._judge_loss(clock.steps + 1, clock.batch, frames, self.loss_scale, value)

    def _frames_of_backward(self) -> list[RawFrame]:
        """A GPU's loss is judged later, so every pass needs these. The stack is walked only for a new site."""
        site = self._sites.find()
        if site not in self._frames:
            self._frames[site] = call_sites.relevant_frames(call_sites.stack(sys._getframe()))
        return self._frames[site]

    def _judge_loss(self, step: int, batch: int, frames: list[RawFrame], scale: float, value: float) -> None:
        recorder.cells[LOSS] = value
        recorder.cells[LOSS_SEEN] = 1
        series.append(LOSS_RING, step, value / scale)
        if self.on_loss is not None:
            self.on_loss(step, value)
        trouble = self._trouble
        if not math.isfinite(value):
            if "loss_step" not in trouble:
                trouble |= {"loss_step": step, "loss_batch": batch, "loss": str(value), "frames": frames}
            if step != self._bad_step:
                optimizers.wants_each_step = step - trouble["loss_step"] <= 2
                self._bad_step = step
                trouble["streak"] = step - trouble["loss_step"] + 1
                if trouble["streak"] <= EXACT_STREAK or trouble["streak"] % EXACT_STREAK == 0:
                    recorder.publish(slots.NON_FINITE, trouble)
        elif self._bad_step and step > self._bad_step + 1 and "weights_step" not in trouble:
            self._forget_trouble()

    def note_own_gradients(self, step: int, batch: int, are_finite: bool) -> None:
        """Before they are reduced. That they are not finite is no fault by itself: a GradScaler provokes it."""
        trouble = self._trouble
        if not self.on:
            return
        if not are_finite:
            self._bad_gradient_step = step
            if "gradient_step" not in trouble:
                trouble |= {"gradient_step": step, "gradient_batch": batch}
                recorder.publish(slots.NON_FINITE, trouble)
            if not self._bad_step:
                optimizers.wants_each_step = step - trouble["gradient_step"] <= 2
        elif 0 < self._bad_gradient_step < step - 1 and not self._bad_step and "weights_step" not in trouble:
            self._forget_trouble()

    def _forget_trouble(self) -> None:
        optimizers.wants_each_step = False
        self._trouble = {"scaler": self._trouble.get("scaler", False)}
        self._bad_step = 0
        self._bad_gradient_step = 0
        recorder.publish(slots.NON_FINITE, None)

    def _before_step(self, optimizer: Optimizer) -> None:
        if not self.on:
            return
        mark = clock.mark
        if mark is not None and "hyperparameters" in mark:  # an earlier optimizer step has filled it in
            mark = None
        try:
            with model_reading.unseen():
                self._take_fingerprints(optimizer, mark)
        except Exception as error:
            self.fail(error)

    def _take_fingerprints(self, optimizer: Optimizer, mark: slots.RawMark | None) -> None:
        """Without a mark to fill in, it only looks for weights that are not finite."""
        trained = model_reading.trained_parameters(optimizer)
        wrapper = None
        replicated: list[Any] = []
        for candidate in reversed(_alive(self._wrappers)):
            if replicated := _managed_by(candidate, trained):
                wrapper = candidate
                break
        chosen = spread(replicated or trained, SAMPLED_PARAMETERS)
        step = clock.steps + 1
        channels.weights = {tensor.data_ptr() for tensor in map(readable, chosen) if tensor is not None}

        def keep(name: Literal["weights", "gradients"], values: list[float]) -> None:
            if mark is not None:
                mark[name] = _fingerprint(values)
                if mark["step"] <= clock.steps:  # read from the GPU after that step's end
                    clock.publish_marks()

        def keep_weights(counts: list[int], values: list[float]) -> None:
            keep("weights", values)
            self._judge_weights(values, counts, chosen, step)

        if weights := sample(chosen):
            readback.read(weights.values, partial(keep_weights, weights.counts))
        if mark is not None:
            if gradients := sample(list(map(model_reading.gradient, chosen))):
                readback.read(gradients.values, partial(keep, "gradients"))
            mark["hyperparameters"] = _hyperparameters(optimizer)
            self._describe_model(optimizer, trained, wrapper)

    def _judge_weights(self, values: list[float], counts: list[int], chosen: list[Any], step: int) -> None:
        # A NaN is never meant. An infinite weight that is there from the start is: it masks something.
        bad = [math.isnan(value) or (math.isinf(value) and self._began_finite) for value in values]
        if step == 1:
            self._began_finite = all(map(math.isfinite, values))
        if any(bad) and "weights_step" not in self._trouble:
            owners = [parameter for parameter, count in zip(chosen, counts, strict=True) for _ in range(count)]
            self._trouble |= {"weights_step": step, "parameter": self._name(owners[bad.index(True)])}
            recorder.publish(slots.NON_FINITE, self._trouble)
        elif not any(bad) and self._trouble.pop("weights_step", 0):
            recorder.publish(slots.NON_FINITE, self._trouble)

    def _name(self, parameter: Any) -> str:
        modules = _alive(self._models)
        named = (pair for module in modules for pair in model_reading.named_parameters(module).items())
        return next((name for name, found in named if found is parameter), "")

    def _describe_model(self, optimizer: Optimizer, trained: list[Any], wrapper: torch.nn.Module | None) -> None:
        if self._shape is None or self._shape.parameters != len(trained):
            channels.weight_count = sum(map(model_reading.numel, trained))
            self._shape = _shape_of(trained)
        steps = max(1, clock.steps + 1 - self._described_step)
        reduced = recorder.cells[_REDUCED_BYTES] - self._reduced_bytes
        self._described_step = clock.steps + 1
        self._reduced_bytes += reduced
        self._trained_wrapper = weakref.ref(wrapper) if wrapper is not None else None
        sharded = any(passive.stored(parameter, "_local_tensor") is not None for parameter in trained[:1])
        registered = passive.contents(passive.stored(wrapper, "_comm_hooks"))
        hooks = repr([hook.__name__ for hook, _ in registered if type(hook) is FunctionType])
        group = passive.fields(wrapper).get("process_group")
        model: slots.RawModel = {
            "signature": self._shape.signature,
            "replica_group": channels.group_key(group.group_name) if group is not None else None,
            "reduces_gradients": not sharded and reduced >= steps * self._shape.trained_bytes / 2 > 0,
            "drifts_by_design": channels.joins or "localsgd" in (hooks + type(optimizer).__name__).lower(),
            "reduces_weights": channels.reduces_weights,
            "steps_locally": self._steps_locally or "noop" in hooks,
            "frames": self._shape.frames,
        }
        if attachment.identity and model != attachment.identity.get("model"):
            attachment.publish_identity({"model": model})
            versions.publish()


numerics = Numerics()
