"""loss_spike: the loss or the gradient norm has left its own range, and stays out of it."""

from __future__ import annotations

from collections.abc import Callable

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.learning.sites import backward_frames, step_frames
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import where
from distobs.model.findings import Finding
from distobs.model.learning import Excursion, Learning
from distobs.model.ranks import name_ranks
from distobs.model.text import duration, plural

KIND = Kind("loss_spike", "the loss is above its usual range", Category.TREND, order=150, hold_seconds=5.0)
AFTER_RATE = Cause(
    KIND,
    None,
    "Check what raised the learning rate: a resume, a restart of the schedule, or the script. "
    "Go back to a checkpoint from before the rise.",
)
ON_SOME_RANKS = Cause(
    KIND, None, "Look at what those ranks read from that step on: a damaged shard, wrong labels or wrong units."
)
EVERYWHERE = Cause(
    KIND,
    None,
    "Unless the script changed its data or its loss on purpose, go back to a checkpoint from before that step, "
    "and lower the learning rate or clip the gradients.",
)

LEAST_SECONDS = 2.5
LEAST_STEPS = 25
LONGER_THAN_USUAL = 2  # times as long as the longest excursion that has ended


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    losses = _excursions(view, lambda learning: learning.loss)
    norms = _excursions(view, lambda learning: learning.gradient_norm)
    if any(map(_has_lasted, losses.values())):
        return [_finding(view, "loss", losses, norms)]
    if any(map(_has_lasted, norms.values())):
        return [_finding(view, "gradient norm", norms, {})]
    return []


def _excursions(view: View, of: Callable[[Learning], Excursion | None]) -> dict[int, Excursion]:
    return {rank: found for rank, state in view.ranks.items() if state.learning and (found := of(state.learning))}


def _has_lasted(excursion: Excursion) -> bool:
    least_steps = max(LEAST_STEPS, LONGER_THAN_USUAL * excursion.usual_steps)
    return excursion.seconds >= LEAST_SECONDS and excursion.steps >= least_steps


def _finding(view: View, what: str, out: dict[int, Excursion], norms: dict[int, Excursion]) -> Finding:
    step = min(each.step for each in out.values())
    first = sorted(rank for rank, each in out.items() if each.step == step)
    own = out[first[0]]
    # Under pipeline parallelism only the last stage has a loss.
    measured = [rank for rank, state in view.ranks.items() if state.loss is not None or rank in out]
    # In a gradual rise, which rank is first is chance.
    leads = 2 * len(first) <= len(measured) and all(out[rank].is_abrupt for rank in first)
    if own.rates:
        cause = AFTER_RATE
        ranks = sorted(view.ranks)
    elif leads or 2 * len(out) < len(measured):
        cause = ON_SOME_RANKS
        ranks = first if leads else sorted(out)
    else:
        cause = EVERYWHERE
        ranks = sorted(view.ranks)
    whose = f"The {what} of {name_ranks(ranks)}" if cause is ON_SOME_RANKS else f"The {what}"
    evidence = [
        f"On {name_ranks(first[:1])} it was mostly between {own.low:.3g} and {own.high:.3g}, "
        f"then {own.first:.3g} in step {step}, and is now about {own.level:.3g}.",
        _spread(out, first, measured),
    ]
    if own.rates:
        evidence.append(
            f"In step {own.rate_step} the learning rate rose from {own.rates[0]:.3g} to {own.rates[1]:.3g}."
        )
    if norm := norms.get(first[0]):
        evidence.append(
            f"The gradient norm went from under {norm.high:.3g} to {norm.level:.3g}, from step {norm.step}."
        )
    state = view.ranks[first[0]]
    longest = max(out.values(), key=lambda each: each.seconds)
    lasted = f"{plural(longest.steps, 'step')} ({duration(longest.seconds)})"
    return cause.finding(
        critical=False,
        ranks=ranks,
        step=step,
        summary=f"{whose} rose above its usual range in step {step}, and has stayed there for {lasted}.",
        evidence=evidence,
        where=where((first[0], backward_frames(state)), (first[0], step_frames(state))),
        seconds=longest.seconds,
    )


def _spread(out: dict[int, Excursion], first: list[int], measured: list[int]) -> str:
    later = {rank: each.step for rank, each in out.items() if rank not in first}
    parts = [f"It rose first on {name_ranks(first)}" if later else f"It rose in that step on {name_ranks(first)}"]
    if later:
        parts.append(f"on {name_ranks(later)} from step {min(later.values())}")
    if within := [rank for rank in measured if rank not in out]:
        parts.append(f"on {name_ranks(within)} it is within its usual range")
    return "; ".join(parts) + "."


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS))
