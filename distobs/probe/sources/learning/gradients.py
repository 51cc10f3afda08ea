"""The gradient norm that the script computes, and whether the rank's gradients are finite before they are reduced."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import Any

import torch
from torch.nn.utils import clip_grad

from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.patching import opaque, wrap, wrap_inside
from distobs.probe.hooks.readback import readable, readback
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.sources.base import Source
from distobs.probe.sources.learning import series
from distobs.probe.sources.learning.sampling import evenly_spaced, with_values
from distobs.probe.sources.numerics import Numerics, numerics
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards, is_compiling
from distobs.probe.sources.steps.optimizers import optimizers
from distobs.protocol.layout import COLLECTIVES, NORM_RING

NORM = RankMetric("gradient_norm", "The last gradient norm that the script computed, before any clipping.")
SHARD_NORM = RankMetric(
    "gradient_shard_norm", "This rank's part of that norm, where torch has not yet reduced it over the shards."
)
DEVICE_NORM_SECONDS = 0.1  # between two norms that are copied from a GPU
SUMMED_WHOLE = 16384  # elements; of a larger tensor on the CPU only a sample is summed
SUMMED_SAMPLE = 1024
LEAST_GRADIENT = 16  # elements; less is more likely a loss or a count
_ALL_REDUCE = COLLECTIVES.index("all_reduce")
_REDUCE_SCATTER = COLLECTIVES.index("reduce_scatter")
_tracing = torch.compiler.is_dynamo_compiling


def _is_scaled() -> bool:
    """The script has not called `unscale_`, so the norm moves with the GradScaler's scale."""
    if optimizers.scaled_in != clock.steps:
        return False
    states = passive.fields(optimizers.scaler()).get("_per_optimizer_states")
    stages = [passive.entries(state).get("stage") for state in passive.contents(states)]
    return states is not None and all(passive.stored(stage, "_name_") != "UNSCALED" for stage in stages)


def _is_partial(norm: Any) -> bool:
    placements = passive.contents(passive.stored(passive.stored(norm, "_spec"), "placements"))
    return any(type(placement).__name__ != "Replicate" for placement in placements)


def _are_weights(tensors: Any) -> bool:
    """`get_total_norm` serves to log their norm, too. What a generator gave cannot be known."""
    first = next(iter(passive.contents(tensors)), tensors)
    return not passive.is_a(first, torch.Tensor) or bool(model_reading.requires_grad(first))


class GradientChecks(Source):
    """Owns the count of a step's reductions. It runs on the training thread, and on autograd's during backward."""

    name = "gradients"
    records = "The gradient norm that the script computes, and the rank in whose gradients a NaN begins"
    needs = (*Numerics.needs, "nn.utils.clip_grad._get_total_norm")
    metrics = (NORM, SHARD_NORM)

    def __init__(self) -> None:
        super().__init__()
        self._norm_due_at = 0.0
        self._hooked_fsdp = False
        self._pass = -1.0  # the backward pass whose reductions are being counted
        self._kind = _ALL_REDUCE
        self._seen = 0
        self._expected = 0
        self._has_looked_after = False

    def install(self) -> None:
        wrap_inside(clip_grad, "_get_total_norm", partial(self._noting, takes_tensors=True))
        forwards.on_model.append(self._meet)
        clock.before_operation = self._before_operation

    def _noting(self, original: Any, takes_tensors: bool = False) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            norm = original(*args, **kwargs)
            if not _tracing():
                self._note_norm(norm, args[:1] if takes_tensors else ())
            return norm

        return call

    def _meet(self, _: torch.nn.Module) -> None:
        """The first FSDP reduces the norm in a method of its own. We do not import it for a script that has no use."""
        module = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
        wrapper = getattr(module, "FullyShardedDataParallel", None)
        if self.on and not self._hooked_fsdp and hasattr(wrapper, "clip_grad_norm_"):
            self._hooked_fsdp = True
            wrap(wrapper, "clip_grad_norm_", self._noting)

    @opaque
    def _note_norm(self, norm: Any, given: tuple[Any, ...]) -> None:
        if not self.on or backwards.started_in != clock.steps or is_compiling():
            return
        try:
            with model_reading.unseen():
                if not any(map(_are_weights, given)) and not _is_scaled():
                    self._read_norm(norm)
        except Exception as error:
            self.fail(error)

    def _read_norm(self, norm: Any) -> None:
        value = series.from_memory(norm)
        if value is not None:
            _keep_norm(NORM, clock.steps + 1, value)
            return
        local = readable(norm)
        if local is not None and local.numel() == 1 and (local.is_cpu or clock.since >= self._norm_due_at):
            self._norm_due_at = clock.since + DEVICE_NORM_SECONDS
            keep = partial(_keep_norm, SHARD_NORM if _is_partial(norm) else NORM, clock.steps + 1)
            readback.read(local.detach().reshape(()), keep)

    def _before_operation(self, number: int, tensor: Any) -> None:
        """Looks at a backward pass's last reduction, and at the first one after it. The measured hot path.

        A NaN flows back to the first layers, whose gradients DDP and FSDP reduce last, and a script's own loop first.
        """
        if (number != _ALL_REDUCE and number != _REDUCE_SCATTER) or backwards.started_in != clock.steps or not self.on:
            return
        try:
            if self._pass != backwards.passes:
                self._pass = backwards.passes
                self._expected = self._seen
                self._seen = 0
                self._has_looked_after = False
            if clock.in_backward:
                # Once a rank has a shard of the sum, what it all-reduces is no longer its own.
                if number == _REDUCE_SCATTER:
                    self._kind = number
                if number == self._kind:
                    self._seen += 1
                    if self._seen >= self._expected:
                        self._check(tensor)
            elif not self._seen and not self._has_looked_after:
                self._has_looked_after = self._check(tensor)
        except Exception as error:
            self.fail(error)

    def _check(self, value: Any) -> bool:
        """A sum is finite only if all of its terms are."""
        with model_reading.unseen():
            tensor = with_values(value)
            if tensor is None or tensor.requires_grad or tensor.numel() < LEAST_GRADIENT:
                return False
            if tensor.numel() > SUMMED_WHOLE:
                tensor = evenly_spaced(tensor, SUMMED_SAMPLE)
            readback.read(tensor.sum(dtype=torch.float32), partial(_judge_sum, clock.steps + 1, clock.batch))
        return True


def _keep_norm(metric: RankMetric, step: int, value: float) -> None:
    metric.set(value)
    series.append(NORM_RING, step, value)


def _judge_sum(step: int, batch: int, total: float) -> None:
    numerics.note_own_gradients(step, batch, math.isfinite(total))


gradients = GradientChecks()
