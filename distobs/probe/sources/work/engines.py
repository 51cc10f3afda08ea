"""Reads DeepSpeed's engine, which scales the loss and skips steps without a GradScaler."""

from __future__ import annotations

from typing import Any

from torch import nn

from distobs.probe.hooks import model_reading, passive


def is_engine(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def model_of(engine: nn.Module) -> nn.Module:
    """Only this is told of `eval()`."""
    return model_reading.children(engine).get("module", engine)


def _optimizer(engine: nn.Module) -> dict[str, Any]:
    return passive.fields(model_reading.module_fields(engine).get("optimizer"))


def loss_scale(engine: nn.Module) -> float:
    own = _optimizer(engine)
    for holder in (passive.fields(own.get("loss_scaler")), passive.fields(own.get("loss_scale_config")), own):
        if scale := passive.number(holder.get("cur_scale")):
            return scale
    return 1.0


def skipped_steps(engine: nn.Module) -> float:
    return passive.number(model_reading.module_fields(engine).get("skipped_steps")) or 0.0
