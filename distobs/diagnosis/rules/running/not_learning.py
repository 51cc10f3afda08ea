"""not_learning: steps pass on every rank that trains, and teach the model nothing."""

from __future__ import annotations

from typing import NamedTuple

from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.learning.sites import backward_frames
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.running import non_finite, replica_divergence
from distobs.diagnosis.wording import at, where
from distobs.model.findings import Finding
from distobs.model.learning import Idle
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames
from distobs.model.text import duration, plural

KIND = Kind("not_learning", "the model learns nothing", Category.WRONG_RESULTS, order=130)
STALE = Cause(
    KIND,
    "no_gradients",
    "Create the optimizer after whatever replaces the parameters: "
    "fully_shard, parallelize_module, a copy of the model, a new layer, load_state_dict(assign=True).",
)
FROZEN = Cause(
    KIND, "no_gradients", "Set requires_grad on the parameters that are to be trained, and give those to the optimizer."
)
CLEARED = Cause(KIND, "no_gradients", "Call zero_grad() before backward or after the step, not between the two.")
NO_BACKWARD = Cause(KIND, "no_gradients", "Call backward() on the loss before the optimizer's step.")
UNREACHED = Cause(
    KIND,
    "no_gradients",
    "Find where the graph is cut between the model and the loss: "
    "detach(), item(), torch.tensor(...), no_grad(), or a reentrant checkpoint whose inputs need no gradient.",
)
ZERO = Cause(
    KIND,
    "no_gradients",
    "Look for a mask or a weight of zero in the loss, an operation with zero gradient such as round(), "
    "units that are all dead or saturated, or clipping to a norm of 0.",
)
RATE_RAN_OUT = Cause(
    KIND,
    "zero_learning_rate",
    "Compare the schedule's length with how often it is stepped: once for each optimizer step or epoch, "
    "not for each rank or micro-batch. After a resume, check the state that was loaded.",
)
RATE_NEVER_ROSE = Cause(
    KIND,
    "zero_learning_rate",
    "Check that scheduler.step() is called. A warm-up from 0 that is stepped once an epoch wastes the first epoch.",
)
RATE_IS_ZERO = Cause(
    KIND, "zero_learning_rate", "Check the learning rate that the optimizer is given, or loads from a checkpoint."
)
SKIPPED = Cause(
    KIND,
    "skipped_steps",
    "Find the operation with torch.autograd.set_detect_anomaly(True): "
    "a sqrt, norm or log of zero has no finite gradient. If float16 overflows at any scale, use bfloat16.",
)

LEAST_SECONDS = 2.0
LEAST_STEPS = 20
LEAST_SKIPPED_STEPS = 30
# A warm-up may rest at zero for a moment, and a schedule may end a little before the job does.
WARM_UP_SECONDS = 5.0
RUN_OUT_SECONDS = 3.5
LEAST_STEPS_WITHOUT_RATE = 50
LAST_STEPS_SHARE = 0.1  # of the steps before
LEAST_WORKING_SCALE = 1.0  # above this, a scale that still falls is being calibrated
HOPELESS_SCALE = 1e-6  # gradients that are not finite at this scale have not overflowed


class _Account(NamedTuple):
    cause: Cause
    why: str  # ends the summary
    evidence: list[str]
    is_proven: bool = False


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    trainers = [state for state in view.ranks.values() if state.steps and state.step_mode != "forward"]
    idle = {state.rank: state.learning.idle for state in trainers if state.learning and state.learning.idle}
    is_whole = view.snapshot.partial or len(view.ranks) == view.snapshot.world_size
    # A frozen stage of a pipeline is idle by right.
    if not idle or len(idle) < len(trainers) or not is_whole or not all(map(_has_lasted, idle.values())):
        return []
    rank = group_by(idle, lambda rank: idle[rank].reason)[0][0]
    own = idle[rank]
    backward = backward_frames(view.ranks[rank]) if own.reason != "no_backward" else ()
    account = _account(view, idle, own, backward)
    since = f"since step {own.step} at the latest" if own.learnt_before else "since it began to step"
    lasted = f"This has lasted {plural(own.steps, 'step')} ({duration(own.seconds)}), on {name_ranks(idle)}."
    return [
        account.cause.finding(
            critical=account.is_proven,
            ranks=sorted(view.ranks),
            step=own.step,
            summary=f"The job has learnt nothing {since}: {account.why}.",
            evidence=[*account.evidence, lasted],
            where=where((rank, own.frames), (rank, backward)),
            lost_share=1.0 if account.is_proven else 0.0,
            seconds=own.seconds,
        )
    ]


def _has_lasted(idle: Idle) -> bool:
    if idle.reason == "rate":
        seconds = RUN_OUT_SECONDS if idle.learnt_before else WARM_UP_SECONDS
        return idle.seconds >= seconds and idle.steps >= max(LEAST_STEPS_WITHOUT_RATE, LAST_STEPS_SHARE * idle.step)
    if idle.reason == "skipped":
        is_calibrating = LEAST_WORKING_SCALE <= (idle.scale or 0.0) < (idle.first_scale or 0.0)
        return idle.seconds >= LEAST_SECONDS and idle.steps >= LEAST_SKIPPED_STEPS and not is_calibrating
    return idle.seconds >= LEAST_SECONDS and idle.steps >= LEAST_STEPS


def _account(view: View, everyone: dict[int, Idle], idle: Idle, backward: Frames) -> _Account:
    if idle.reason == "rate":
        return _account_of_rate(idle)
    if idle.reason == "skipped":
        return _account_of_skips(view, everyone, idle, backward)
    optimizer = f"{idle.optimizer}, stepped at {at(idle.frames)},"
    held = f"its {plural(idle.parameters, 'parameter')}" + (f", such as {idle.parameter}" if idle.parameter else "")
    passed = f"The backward pass at {at(backward)}" if backward else "The backward pass"
    if idle.reason == "stale":
        evidence = [f"{optimizer} holds {plural(idle.parameters, 'parameter')} that the model does not use."]
        has = "gets a gradient, but is" if idle.model_has_gradients else "is"
        evidence.append(f"The model's {idle.parameter} {has} not among them, and its sampled weights do not change.")
        return _Account(STALE, "the optimizer holds none of the model's parameters", evidence, idle.model_has_gradients)
    if idle.reason == "frozen":
        evidence = [f"{optimizer} has requires_grad=False on all of {held}."]
        return _Account(FROZEN, "all of the optimizer's parameters are frozen", evidence)
    if idle.reason == "cleared":
        evidence = [f"{passed} produces gradients.", f"{optimizer} then finds them gone or zero on all of {held}."]
        return _Account(CLEARED, "the gradients are cleared before the optimizer's step", evidence)
    if idle.reason == "no_backward":
        evidence = [f"{optimizer} finds no gradient on any of {held}."]
        return _Account(NO_BACKWARD, "no backward pass comes before the optimizer's step", evidence)
    if idle.reason == "zero":
        evidence = [f"{optimizer} finds nothing but zeros in the gradients of {held}."]
        return _Account(ZERO, "every gradient is zero", evidence)
    evidence = [f"{passed} runs, yet {optimizer} finds no gradient on any of {held}."]
    return _Account(UNREACHED, "no gradient reaches the optimizer's parameters", evidence)


def _account_of_rate(idle: Idle) -> _Account:
    why = (
        f"the learning rate is {idle.rate:.2g}, too small to change a weight" if idle.rate else "the learning rate is 0"
    )
    unchanged = (
        f"{idle.optimizer}, stepped at {at(idle.frames)}, gets gradients, but the sampled weights do not change."
    )
    if idle.learnt_before and idle.earlier_rate:
        evidence = [unchanged, f"The learning rate was {idle.earlier_rate:.3g} earlier in this run."]
        return _Account(RATE_RAN_OUT if idle.scheduled else RATE_IS_ZERO, why, evidence)
    if idle.scheduled:
        return _Account(
            RATE_NEVER_ROSE, why, [unchanged, "It has a scheduler, which has not been seen to raise the rate."]
        )
    return _Account(RATE_IS_ZERO, why, [unchanged])


def _account_of_skips(view: View, everyone: dict[int, Idle], idle: Idle, backward: Frames) -> _Account:
    evidence = [f"The backward pass at {at(backward)} gives gradients that are not finite."] if backward else []
    began = {rank: each.bad_gradient_step for rank, each in everyone.items() if each.bad_gradient_step is not None}
    first = [rank for rank, step in began.items() if step == min(began.values())]
    if 0 < len(first) < len(everyone) and non_finite.all_check_gradients(view):
        evidence.append(f"They begin on {name_ranks(first)}, before they are reduced.")
    if idle.scale is not None:
        has_sunk = idle.first_scale is not None and idle.scale < idle.first_scale
        evidence.append(f"The scale {'has sunk to' if has_sunk or not idle.scale else 'stays at'} {idle.scale:.3g}.")
    is_proven = idle.scale is not None and idle.scale <= HOPELESS_SCALE
    return _Account(SKIPPED, "the GradScaler skips every step", evidence, is_proven)


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, non_finite.KIND, replica_divergence.KIND))
