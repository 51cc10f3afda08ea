"""non_finite: NaN or infinity, blamed on the rank where it began."""

from __future__ import annotations

import math

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.learning.sites import backward_frames
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped import collective_mismatch, rank_died
from distobs.diagnosis.wording import at, subject, where
from distobs.model.findings import CRITICAL, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames, NonFinite, RankState

KIND = Kind("non_finite", "numbers are not finite", Category.WRONG_RESULTS, order=110)
BAD_LOSS = Cause(
    KIND, None, "Look at that step's batch on that rank: an empty mask, a division by zero, the log of zero, bad input."
)
BAD_WEIGHTS = Cause(
    KIND,
    None,
    "Find the operation with torch.autograd.set_detect_anomaly(True); lower the learning rate or clip gradients.",
)
BAD_GRADIENTS = Cause(
    KIND,
    None,
    "Look at that step's batch on that rank, and find the operation with torch.autograd.set_detect_anomaly(True): "
    "a sqrt, norm or log of zero has no finite gradient.",
)
STEPS_TO_SHOW = 2  # bad gradients that do harm show in the loss or the weights within so many
# A script may discard a bad step, and a GradScaler discards several while it finds its scale.
BAD_STEPS = 3
BAD_STEPS_FOR_PROOF = 25


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    troubled = {rank: state.non_finite for rank, state in view.ranks.items() if state.non_finite}
    if not troubled:
        return _ended_by_gradients(view)
    harmed = any(_did_harm(view.ranks[rank], trouble) for rank, trouble in troubled.items())
    if not harmed and not any(trouble.streak >= BAD_STEPS and not trouble.scaler for trouble in troubled.values()):
        return []
    # For each rank, the step and batch in which it began.
    losses = {rank: (each.loss_step, each.loss_batch) for rank, each in troubled.items() if each.loss_step is not None}
    weights = {rank: (each.weights_step, 0) for rank, each in troubled.items() if each.weights_step is not None}
    loss_step = min((step for step, _ in losses.values()), default=math.inf)
    weights_step = min((step for step, _ in weights.values()), default=math.inf)
    # Weights are sampled only now and then, so the losses tell better which rank was first.
    beginnings = losses if loss_step <= weights_step else weights
    gradients = _gradients_before(view, troubled, min(beginnings.values()))
    beginnings = gradients or beginnings
    earliest = min(beginnings.values())
    step = earliest[0]
    # A rank whose digest is older may yet turn out to have been earlier.
    if any(0 < state.steps < step - 1 and state.idle < 1 for state in view.living):
        return []
    # One whose gradients were first says so only with its next loss.
    if any(state.steps == step - 1 and state.idle < 1 and not state.non_finite for state in view.living):
        return []
    culprits = sorted(rank for rank, beginning in beginnings.items() if beginning == earliest)
    trouble = troubled[culprits[0]]
    # Weights are sampled before a step's update, so bad ones in the same step came before the loss.
    if gradients:
        cause = BAD_GRADIENTS
        summary = _summary_of_gradients(culprits, step)
        evidence = [_origin_of_gradients(trouble.frames)]
    elif loss_step < weights_step:
        cause = BAD_LOSS
        summary = f"{subject(culprits)} computed a loss of {trouble.loss} in step {step}."
        evidence = [f"Backward was called on it at {at(trouble.frames)}."]
    else:
        cause = BAD_WEIGHTS
        summary = f"{subject(culprits, 'has', 'have')} weights that are not finite, first seen in step {step}."
        affected = f" ({trouble.parameter} is affected)" if trouble.parameter else ""
        evidence = [f"The loss was finite before that, so it began in a gradient or an update{affected}."]
    if later := troubled.keys() - set(culprits):
        evidence.append(f"It spread to {name_ranks(later)} only afterwards.")
    if trouble.scaler and trouble.weights_step is None:
        evidence.append(f"The GradScaler has skipped at least {trouble.streak} steps in a row.")
    if not harmed:
        evidence.append("The sampled weights are still finite, so the script may be discarding these steps.")
    places = where((culprits[0], trouble.frames))
    finding = cause.finding(
        critical=harmed, ranks=culprits, step=step, summary=summary, evidence=evidence, where=places, lost_share=1.0
    )
    return [finding]


def _summary_of_gradients(culprits: list[int], step: int) -> str:
    return f"{subject(culprits)} computed gradients that are not finite in step {step}, from a finite loss."


def _origin_of_gradients(frames: Frames) -> str:
    return f"The backward pass at {at(frames)} produced them, before they were reduced across ranks."


def _ended_by_gradients(view: View) -> list[Finding]:
    """The script's own check, such as `error_if_nonfinite`, ended the job before they could reach a weight."""
    ending_steps = {state.steps + 1 for state in view.failed if state.ending and state.ending.signal is None}
    began = {
        rank: step
        for rank, state in view.ranks.items()
        if state.learning and (step := state.learning.bad_gradient_step) and step in ending_steps
    }
    if not began or not all_check_gradients(view):
        return []
    step = min(began.values())
    culprits = sorted(rank for rank in began if began[rank] == step)
    frames = backward_frames(view.ranks[culprits[0]])
    finding = BAD_GRADIENTS.finding(
        critical=True,
        ranks=culprits,
        step=step,
        summary=_summary_of_gradients(culprits, step),
        evidence=[_origin_of_gradients(frames)],
        where=where((culprits[0], frames)),
        lost_share=1.0,
    )
    return [finding]


def all_check_gradients(view: View) -> bool:
    """Else the rank in whose gradients it began may be one that does not look."""
    return all({"gradients", "collectives"}.isdisjoint(state.blind) for state in view.ranks.values())


def _gradients_before(view: View, troubled: dict[int, NonFinite], shown: tuple[int, int]) -> dict[int, tuple[int, int]]:
    """The step and batch in which each rank's own gradients went bad, if that led to what was first `shown`."""
    found = {rank: (each.gradient_step, each.gradient_batch) for rank, each in troubled.items() if each.gradient_step}
    # Bad gradients of long standing are ones that the script repairs.
    recent = {rank: began for rank, began in found.items() if began[0] >= shown[0] - STEPS_TO_SHOW}
    return recent if recent and min(recent.values()) < shown and all_check_gradients(view) else {}


def _did_harm(state: RankState, trouble: NonFinite) -> bool:
    if trouble.weights_step is not None or trouble.streak >= BAD_STEPS_FOR_PROOF:
        return True
    # The script's own check ended it.
    ending = state.ending
    return ending is not None and endings.failed(ending) and ending.signal is None and not trouble.scaler


def _keep_what_came_first(earlier: list[Finding], own: list[Finding]) -> list[Finding]:
    """A NaN can make ranks raise or branch apart, and a mismatch can produce a NaN."""
    if not earlier:
        return own
    stop = earlier[0]
    nan = own[0]
    steps_later = (stop.step or 0) - (nan.step or 0)
    mismatched = collective_mismatch.KIND.matches(stop)
    if mismatched and steps_later <= 0:
        return earlier
    if (mismatched or rank_died.EXCEPTION.matches(stop) or rank_died.EXITED.matches(stop)) and 0 <= steps_later <= 2:
        nan.evidence.append(f"Then: {stop.summary}")
        if stop.severity == CRITICAL:
            nan.severity = CRITICAL
        return own + earlier[1:]
    return earlier + own


RULE = Rule(KIND, _find, merge=_keep_what_came_first)
