"""non_finite: NaN or infinity, blamed on the rank where it began."""

from __future__ import annotations

import math

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.wording import at, subject, where
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import NonFinite, RankState

# A script may discard a bad step, and a GradScaler discards several while it finds its scale.
BAD_STEPS = 3
BAD_STEPS_FOR_PROOF = 25


def _did_harm(state: RankState, trouble: NonFinite) -> bool:
    if trouble.weights_step is not None or trouble.streak >= BAD_STEPS_FOR_PROOF:
        return True
    # The script's own check ended it.
    ending = state.ending
    return ending is not None and endings.failed(ending) and ending.signal is None and not trouble.scaler


def non_finite(view: View) -> list[Finding]:
    troubled = {rank: state.non_finite for rank, state in view.ranks.items() if state.non_finite}
    harmed = any(_did_harm(view.ranks[rank], trouble) for rank, trouble in troubled.items())
    if not harmed and not any(trouble.streak >= BAD_STEPS and not trouble.scaler for trouble in troubled.values()):
        return []
    losses = {rank: (each.loss_step, each.loss_batch) for rank, each in troubled.items() if each.loss_step is not None}
    weights = {rank: (each.weights_step, 0) for rank, each in troubled.items() if each.weights_step is not None}
    loss_step, weights_step = (min(seen.values(), default=(math.inf, 0))[0] for seen in (losses, weights))
    # Weights are sampled before a step's update, so bad ones in the same step came before the loss.
    # They are sampled only now and then, so the losses still tell better which rank was first.
    by_loss, firsts = loss_step < weights_step, losses if loss_step <= weights_step else weights
    step, _ = earliest = min(firsts.values())
    # A rank whose digest is older may yet turn out to have been earlier.
    if any(0 < state.steps < step - 1 and state.idle < 1 for state in view.living):
        return []
    culprits = sorted(rank for rank, first in firsts.items() if first == earliest)
    trouble, later = troubled[culprits[0]], sorted(troubled.keys() - set(culprits))
    if by_loss:
        summary = f"{subject(culprits)} computed a loss of {trouble.loss} in step {step}."
        evidence = [f"Backward was called on it at {at(trouble.frames)}."]
        advice = (
            "Look at that step's batch on that rank: an empty mask, a division by zero, the log of zero, bad input."
        )
    else:
        summary = f"{subject(culprits, 'has', 'have')} weights that are not finite, first seen in step {step}."
        evidence = [f"The loss was finite before that, so it began in a gradient or an update{_of(trouble)}."]
        advice = (
            "Find the operation with torch.autograd.set_detect_anomaly(True); "
            "lower the learning rate or clip gradients."
        )
    if later:
        evidence.append(f"It reached {name_ranks(later)} only afterwards.")
    if trouble.scaler and trouble.weights_step is None:
        evidence.append(f"The GradScaler has skipped {trouble.streak} steps in a row.")
    if not harmed:
        evidence.append("The sampled weights are still finite, so the script may be discarding these steps.")
    return [
        Finding(
            kind="non_finite",
            severity=CRITICAL if harmed else WARNING,
            ranks=culprits,
            step=step,
            summary=summary,
            evidence=evidence,
            advice=advice,
            where=where((culprits[0], trouble.frames)),
            lost_share=1.0,
        )
    ]


def _of(trouble: NonFinite) -> str:
    return f" ({trouble.parameter} is affected)" if trouble.parameter else ""
