"""Whether the optimizer's steps change the weights. It looks once a second, and closely only when in doubt."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import thread_time
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer

from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.readback import readable, readback
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.learning.sampling import values_of, with_values
from distobs.probe.sources.learning.series import cut_off
from distobs.probe.sources.numerics import Numerics
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.probe.sources.steps.optimizers import as_number, optimizers
from distobs.protocol import layout, slots
from distobs.protocol.learning import IdleReason, RawIdle, RawUpdates

LOOK_SECONDS = 1.0
DOUBT_SECONDS = 0.5
LOOKS_SHARE = 0.005  # of the time, at most
GLANCED_GRADIENTS = 3
RECENT_STEPS = 8  # a module that has not been called for longer may have been replaced
MOST_MODULES = 16
GLANCED_STEPS = 256  # for so long, gradients that seem to be zero are glanced at in every step
SPARSE_SECONDS = 30.0  # once a zero sample has proved misleading, such samples are passed over for this long
NEGLIGIBLE_RATE = 1e-10  # a rate that is multiplied down never quite reaches zero


class _Holdings(NamedTuple):
    """What an optimizer has to work with."""

    parameters: list[Any]  # those of the groups that have a rate, or of all if none has
    gradients: list[Any]
    rate: float | None  # the highest; None if one is not known


@dataclass
class _Look:
    """What a close look finds at once. The values that it reads may come steps later."""

    idle: RawIdle
    at: float
    is_torchs: bool


@dataclass
class _Streak:
    """The close looks that have found the same."""

    first: _Look
    weights: list[Any]  # samples of the optimizer's and of the model's


def _holdings(optimizer: Optimizer) -> _Holdings:
    groups = [group for group in model_reading.parameter_groups(optimizer) if passive.contents(group.get("params"))]
    rates = [as_number(group.get("lr")) for group in groups]
    live = [group for group, rate in zip(groups, rates, strict=True) if not _is_negligible(rate)] or groups
    listed = [each for group in live for each in passive.contents(group.get("params"))]
    parameters = [each for each in listed if passive.is_a(each, torch.Tensor)]
    # Asking any other tensor for its gradient makes torch warn.
    leaves = filter(model_reading.is_leaf, parameters)
    gradients = [each for each in map(model_reading.gradient, leaves) if each is not None]
    known = [rate for rate in rates if rate is not None and math.isfinite(rate)]
    return _Holdings(parameters, gradients, max(known) if known and len(known) == len(rates) else None)


def _is_negligible(rate: float | None) -> bool:
    return rate is not None and abs(rate) < NEGLIGIBLE_RATE


def _largest(gradients: list[Any]) -> torch.Tensor | None:
    """The size of the largest value in each. A sample cannot show that all are zero: an embedding's mostly are."""
    plain = list(map(readable, gradients))
    if any(each is None for each in plain):
        return None
    filled: list[Any] = [each.detach() for each in plain if each is not None and each.numel()]
    if not filled or any(with_values(each) is None or each.device != filled[0].device for each in filled):
        return None
    with torch._C._DisableAutocast():
        return torch.stack([torch.linalg.vector_norm(each, math.inf) for each in filled])


def _trainable() -> dict[str, Any]:
    """The parameters of the modules that the script calls, the model's first."""
    found: dict[str, Any] = {}
    for module, _ in sorted(
        forwards.called_modules(clock.steps - RECENT_STEPS), key=lambda called: not called.is_model
    )[:MOST_MODULES]:
        for name, parameter in model_reading.named_parameters(module).items():
            if model_reading.requires_grad(parameter) and model_reading.is_leaf(parameter):
                found.setdefault(name if found.get(name, parameter) is parameter else f"{name} ", parameter)
    return found


def _holds_none(optimizer: Optimizer, trainable: dict[str, Any]) -> bool:
    own = set(map(id, model_reading.trained_parameters(optimizer)))
    return bool(trainable) and own.isdisjoint(map(id, trainable.values()))


def _is_torchs(optimizer: Optimizer) -> bool:
    """Then it is known to learn from nothing but the gradients, and to leave them in place."""
    return type(optimizer).__module__.startswith("torch.optim.")


def _has_converged() -> bool:
    """A loss with a margin is exactly zero once every sample is right, and then has no gradient."""
    return bool(recorder.cells[layout.LOSS_SEEN]) and recorder.cells[layout.LOSS] == 0


class Updates(Source):
    """Owns what is known of the latest steps' effect. It runs after a step, on the thread that took it.

    A closure computes its gradients inside the step, so before the step there may be none.
    """

    name = "updates"
    records = "Whether the optimizer's steps change the weights"
    needs = Numerics.needs

    def __init__(self) -> None:
        super().__init__()
        self._streak: _Streak | None = None
        self._due_at = 0.0
        self._earlier_cost = 0.0
        self._overflows = False  # by the latest glance, as is the next
        self._seems_zero = False
        self._seems_stuck = False
        self._glanced: list[float] | None = None
        self._sparse_until = 0.0
        self._others_seen: set[int] = set()  # since the latest look
        self._has_learnt = False
        self._highest_rate = 0.0
        self._backward_left_gradients = False
        self._watched: Callable[[], Optimizer | None] = lambda: None
        self._is_published = False

    def install(self) -> None:
        optimizers.on_look = self._after_step
        optimizers.look_at = 0.0

    def _after_step(self, optimizer: Optimizer, counts: bool, skipped: bool) -> None:
        if not self.on:
            return
        try:
            if counts:
                with model_reading.unseen():
                    self._look_if_due(optimizer, skipped)
            elif self._streak and not skipped and id(optimizer) not in self._others_seen:
                self._others_seen.add(id(optimizer))
                with model_reading.unseen():
                    self._glance_at_other(optimizer)
        except Exception as error:
            self.fail(error)

    def _look_if_due(self, optimizer: Optimizer, skipped: bool) -> None:
        if clock.since < self._due_at:
            self._glance(optimizer, _holdings(optimizer))
        else:
            began = thread_time()
            self._others_seen.clear()
            self._look(optimizer, skipped)
            cost = thread_time() - began
            rest = min(cost, self._earlier_cost) / LOOKS_SHARE  # one look may only have met a garbage collection
            self._earlier_cost = cost
            in_doubt = self._streak or self._seems_zero or self._seems_stuck or self._overflows
            self._due_at = clock.since + max(DOUBT_SECONDS if in_doubt else LOOK_SECONDS, rest)
            if not self._is_published:
                self._end_streak()
        # Weight decay moves the weights without gradients, so there they cannot vouch for the steps between looks.
        first = self._streak.first.idle if self._streak else None
        each_step = first is not None and self._seems_zero and clock.steps - first["step"] < GLANCED_STEPS
        optimizers.look_at = 0.0 if each_step else self._due_at

    def _glance_at_other(self, optimizer: Optimizer) -> None:
        """One of several optimizers may well be idle."""
        held = _holdings(optimizer)
        overflows = self._overflows and "found_inf" in passive.fields(optimizer)
        if held.gradients and not _is_negligible(held.rate) and not overflows:
            self._end_streak()

    def _look(self, optimizer: Optimizer, skipped: bool) -> None:
        held = _holdings(optimizer)
        self._highest_rate = max(self._highest_rate, held.rate or 0.0)
        if not held.parameters:
            return
        if skipped or self._overflows:
            self._look_closely(optimizer, held, "skipped")
        elif not held.gradients:
            self._look_closely(optimizer, held, "unreached")
        elif _is_negligible(held.rate):
            self._look_closely(optimizer, held, "rate")
        elif self._seems_zero:
            self._look_closely(optimizer, held, "zero")
        elif self._seems_stuck and self._is_stale(optimizer):
            self._look_closely(optimizer, held, "stale")
        else:
            self._glance(optimizer, held)

    def _is_stale(self, optimizer: Optimizer) -> bool:
        """The parameters of a model that was replaced keep their last gradients, if the new model clears its own."""
        self._seems_stuck = optimizers.counted_trains_model and _holds_none(optimizer, _trainable())
        return self._seems_stuck

    def _glance(self, optimizer: Optimizer, held: _Holdings) -> None:
        """A fused optimizer is stepped whatever its gradients are, and told in `found_inf` whether to skip."""
        found_inf = readable(passive.fields(optimizer).get("found_inf"))
        readback.read_all([found_inf, values_of(held.gradients, GLANCED_GRADIENTS)], self._judge_glance)

    def _judge_glance(self, found_inf: Any, gradients: list[float] | None) -> None:
        self._overflows = _is_set(found_inf)
        if gradients is None or self._overflows:
            return
        self._seems_zero = not any(gradients) and clock.since >= self._sparse_until
        self._seems_stuck = any(gradients) and gradients == self._glanced
        self._glanced = gradients
        if not self._seems_zero:
            self._has_learnt = True
            self._end_streak()

    def _look_closely(self, optimizer: Optimizer, held: _Holdings, reason: IdleReason) -> None:
        trainable = _trainable()
        own = set(map(id, held.parameters))
        idle: RawIdle = {
            "reason": reason,
            "step": clock.steps + 1,
            "steps": 1,
            "seconds": 0.0,
            "learnt_before": self._has_learnt,
            "optimizer": type(optimizer).__name__[:60],
            "parameters": len(held.parameters),
            "frames": call_sites.relevant_frames(call_sites.stack(sys._getframe()))[:6],
            "parameter": next((name for name, each in trainable.items() if id(each) in own), "")[:200].strip(),
        }
        largest = None
        scale = None
        if reason == "rate":
            idle["rate"] = held.rate or 0.0
            idle["earlier_rate"] = cut_off(self._highest_rate)
            idle["scheduled"] = any("initial_lr" in group for group in model_reading.parameter_groups(optimizer))
        elif reason == "skipped":
            scale = readable(passive.fields(optimizers.scaler()).get("_scale"))
        else:
            largest = _largest(held.gradients) if reason == "zero" else None
            self._say_why_no_gradients(idle, optimizer, held, trainable)
        look = _Look(idle, clock.since, _is_torchs(optimizer))
        found_inf = readable(passive.fields(optimizer).get("found_inf"))
        weights = values_of(list(filter(model_reading.requires_grad, held.parameters)) or held.parameters)
        if idle["reason"] == "stale":  # what becomes of its own does not matter
            weights = None
        wanted = [found_inf, scale, largest, weights, values_of(list(trainable.values()))]
        readback.read_all(wanted, partial(self._judge, look, reason))

    def _say_why_no_gradients(
        self, idle: RawIdle, optimizer: Optimizer, held: _Holdings, trainable: dict[str, Any]
    ) -> None:
        if _holds_none(optimizer, trainable):
            reached = [name for name, each in trainable.items() if model_reading.gradient(each) is not None]
            idle["reason"] = "stale"
            idle["parameter"] = (reached or list(trainable))[0][:200].strip()
            idle["model_has_gradients"] = bool(reached) and not held.gradients and _is_torchs(optimizer)
        elif not any(map(model_reading.requires_grad, held.parameters)):
            idle["reason"] = "frozen"
        elif backwards.started_in != clock.steps:
            idle["reason"] = "no_backward"
        elif self._backward_left_gradients:
            idle["reason"] = "cleared"
        self._watched = weakref.ref(optimizer)
        backwards.after_next[self._after_backward] = None

    def _after_backward(self) -> None:
        try:
            if self.on and (optimizer := self._watched()) is not None:
                with model_reading.unseen():
                    readback.read_all([values_of(_holdings(optimizer).gradients)], self._note_what_backward_left)
        except Exception as error:
            self.fail(error)

    def _note_what_backward_left(self, gradients: list[float] | None) -> None:
        self._backward_left_gradients = any(gradients or ())

    def _judge(
        self, look: _Look, sign: IdleReason, found_inf: Any, scale: Any, largest: list[float] | None, *weights: Any
    ) -> None:
        """`sign` is what the look was taken for, before the reason was narrowed down."""
        idle = look.idle
        overflowed = self._overflows
        self._overflows = _is_set(found_inf)
        self._seems_zero = sign == "zero" and largest is not None and not any(largest)
        if sign == "zero" and not self._seems_zero:
            self._sparse_until = look.at + SPARSE_SECONDS
            self._has_learnt = True
        refuted = not self._seems_zero if sign == "zero" else overflowed and not self._overflows
        converged = sign == "zero" and self._has_learnt and _has_converged()
        if refuted or converged or not any(weights):
            self._seems_zero = False
            self._seems_stuck = False
            self._end_streak()
            return
        if type(scale) is float and math.isfinite(scale):
            idle["scale"] = cut_off(scale)
        only_decays = sign == "zero" and look.is_torchs and idle["reason"] != "stale"
        streak = self._streak
        if (
            streak is None
            or _cause_of(streak.first.idle) != _cause_of(idle)
            or idle["step"] < streak.first.idle["step"]
        ):
            streak = _Streak(look, list(weights))
        elif list(weights) != streak.weights and not only_decays:
            streak = _Streak(look, list(weights))  # something else trains them, or did so between two looks
            self._seems_stuck = False
        self._streak = streak
        self._publish(streak.first, look)

    def _publish(self, first: _Look, latest: _Look) -> None:
        idle = latest.idle.copy()
        idle["step"] = first.idle["step"]
        idle["steps"] = latest.idle["step"] - first.idle["step"] + 1
        idle["seconds"] = latest.at - first.at
        if "scale" in first.idle:
            idle["first_scale"] = first.idle["scale"]
        recorder.publish(slots.UPDATES, RawUpdates(idle=idle))
        self._is_published = True

    def _end_streak(self) -> None:
        if self._streak or not self._is_published:
            recorder.publish(slots.UPDATES, RawUpdates())
        self._is_published = True
        self._streak = None


def _is_set(found_inf: Any) -> bool:
    """A GradScaler's flag is a scalar; other libraries keep theirs in a vector."""
    return any(found_inf) if type(found_inf) is list else bool(found_inf)


def _cause_of(idle: RawIdle) -> str:
    return idle["reason"] if idle["reason"] in ("rate", "skipped") else "gradients"


updates = Updates()
