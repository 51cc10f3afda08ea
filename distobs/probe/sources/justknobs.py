"""Backs the JustKnobs of `torch._utils_internal` with our knobs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._utils_internal as internal

from distobs.model.knobs import is_torchs
from distobs.probe import knobs
from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque, redirect
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.sources.base import Source


def justknobs_feature(
    name: str | None, config_value: bool | None = None, env_name: str | None = None, default: bool = True
) -> bool:
    """The configured value, else the variable's, else the knob's. For a feature that is off, the knob is negated."""
    if config_value is not None:
        return config_value
    text = None if env_name is None else os.environ.get(env_name)
    if text is not None:
        if text.upper() not in ("1", "TRUE", "0", "FALSE"):
            logging.getLogger(internal.__name__).error("%s=%r is neither true nor false; taken as true", env_name, text)
        return text.upper() not in ("0", "FALSE")
    if name is None:
        return True
    return internal.justknobs_check(name) if default else not internal.justknobs_check(name)


class JustKnobsConfig:
    """A `justknobs_feature` that is evaluated at its first use, and keeps that value."""

    def __init__(self, *, name: str | None = None, env_name: str | None = None, default: bool = True) -> None:
        self.name = name
        self.env_name = env_name
        self.default = default
        self.value: bool | None = None
        self.executed_value: bool | None = None

    def set(self, value: bool) -> None:
        self.value = value

    def get(self) -> bool:
        if self.executed_value is None:
            self.executed_value = justknobs_feature(self.name, self.value, self.env_name, self.default)
        return self.executed_value

    def __bool__(self) -> bool:
        return bool(self.get())

    def __str__(self) -> str:
        return f"JustKnobsConfig(name={self.name}, env_name={self.env_name}, default={self.default}): {self.get()}"


def _backed(original: Callable[..., Any]) -> Callable[..., Any]:
    """It does not look at the source's switch: a forked child must keep seeing its parent's values."""

    def read(*args: Any, **kwargs: Any) -> Any:
        default = original(*args, **kwargs)
        try:
            name = args[0] if args else kwargs["name"]
            if not is_torchs(name) and torch._guards.TracingContext.try_get() is not None:
                knobs.baked.add(name)
            return knobs.knob(name, default)
        except Exception as error:  # a name or a default that no knob of ours can have
            interrupts.pass_on(error)
            return default

    return read


class JustKnobs(Source):
    """Owns the changes to `torch._utils_internal`, which `distobs.stop()` undoes. Any thread may read a knob."""

    name = "knobs"
    records = "torch's JustKnobs, and changes of knobs at run time"
    needs = (
        *HIDING,
        "_guards.TracingContext.try_get",
        "_utils_internal.justknobs_check",
        "_utils_internal.justknobs_getval_int",
    )
    metrics = (knobs.KNOB_CHANGES,)

    def __init__(self) -> None:
        super().__init__()
        self._undo: list[Callable[[], None]] = []

    def install(self) -> None:
        for outcome in ("applied", "missed"):
            knobs.KNOB_CHANGES.add(0, outcome=outcome)

    def resume(self) -> None:
        knobs.fix_sources()
        if self._undo:  # inherited through a fork
            return
        for function in (internal.justknobs_check, internal.justknobs_getval_int):
            self._undo.append(redirect(function, _backed))
            opaque(function)
        for lacking in (justknobs_feature, JustKnobsConfig):
            if not hasattr(internal, lacking.__name__):
                setattr(internal, lacking.__name__, lacking)
                self._undo.append(partial(delattr, internal, lacking.__name__))

    def suspend(self) -> None:
        while self._undo:
            self._undo.pop()()


justknobs = JustKnobs()
