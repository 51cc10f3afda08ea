"""replica_divergence: ranks that should hold the same weights do not."""

from __future__ import annotations

import math
from collections.abc import Callable

from distobs.diagnosis.analysis.view import View, odd_ones, sides
from distobs.diagnosis.wording import subject, table, where
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Mark

# Unlike GPUs may round an update differently; replicas on like ones are equal to the bit.
TOLERANCE = 1e-5
FIRST_AVERAGE_SECONDS = 6.0  # how long local SGD is given to show itself
ADVICE = {
    "initial_weights": (
        "Load the checkpoint on every rank, or before DDP wraps the model; without DDP, broadcast the weights."
    ),
    "gradients_not_synced": (
        "Call the DDP wrapper rather than model.module, and run each step's last backward outside no_sync()."
    ),
    "hyperparameters": "Step the scheduler on every rank, and give it a metric that has been all-reduced.",
    None: "Look for code that changes the weights or the optimizer's state on some ranks only.",
}
LOCAL_STEPS_ADVICE = (
    "If this is local SGD, it will pass when the weights are first averaged. "
    "If not, run each step's last forward and backward outside no_sync()."
)
Marks = dict[int, Mark]  # by rank, for one step


def _split(marks: Marks, fingerprint: Callable[[Mark], tuple[float, float] | None]) -> list[list[int]]:
    """The ranks by fingerprint, the largest set first; empty if one of them has none."""
    seen: list[tuple[float, float]] = []

    def kind(rank: int) -> int:
        own = fingerprint(marks[rank])
        assert own is not None
        for number, other in enumerate(seen[:8]):
            if math.dist(own, other) <= TOLERANCE * max(own[1], other[1]):
                return number
        seen.append(own)
        return len(seen) - 1

    return sides(marks, kind) if all(fingerprint(mark) for mark in marks.values()) else []


def _common_marks(view: View, ranks: list[int], last: int = 0) -> list[Marks]:
    by_step = [{mark.step: mark for mark in view.ranks[rank].marks if mark.weights} for rank in ranks]
    steps = sorted(set(by_step[0]).intersection(*by_step))
    return [{rank: marks[step] for rank, marks in zip(ranks, by_step, strict=True)} for step in steps[-last:]]


def _replica_sets(view: View) -> list[list[int]]:
    """DDP's groups; without DDP, ranks that all-reduce their gradients and end up with the same ones."""
    models = {rank: state.model for rank, state in view.ranks.items() if state.model and state.marks}
    sets = []
    for ranks in sides(models, lambda rank: (models[rank].replica_group, models[rank].signature)):
        if len(ranks) < 2 or any(models[rank].drifts_by_design for rank in ranks):
            continue
        if models[ranks[0]].replica_group is not None:
            group = models[ranks[0]].replica_group or ""
            sets += sides(ranks, lambda rank: tuple(view.members(rank, group)[:2]))  # noqa: B023
        elif all(models[rank].reduces_gradients for rank in ranks) and (common := _common_marks(view, ranks)):
            sets += [
                part
                for part in _split(common[0], lambda mark: mark.gradients)
                if (common[0][part[0]].gradients or (0, 0))[1]
            ]
    return [ranks for ranks in sets if len(ranks) > 1]


def diverged_replicas(view: View) -> list[Finding]:
    findings = [finding for ranks in _replica_sets(view) if (finding := _compare(view, ranks))]
    if len(findings) > 1:
        findings[0].ranks = sorted({rank for finding in findings for rank in finding.ranks})
    return findings[:1]


def _compare(view: View, ranks: list[int]) -> Finding | None:
    if len(_split(next(iter(_common_marks(view, ranks, last=1)), {}), lambda mark: mark.weights)) < 2:
        return None
    common = _common_marks(view, ranks)
    weights = [_split(marks, lambda mark: mark.weights) for marks in common]
    settings = [sides(marks, lambda rank: tuple(marks[rank].hyperparameters.items())) for marks in common]  # noqa: B023
    apart = [len(by_weight) > 1 or len(by_setting) > 1 for by_weight, by_setting in zip(weights, settings, strict=True)]
    if len(common) < 2 or not (apart[-1] and apart[-2]):
        return None
    since = max((place + 1 for place, differs in enumerate(apart) if not differs), default=0)
    gradients = [_split(marks, lambda mark: mark.gradients) for marks in common[since:]]
    unsynced = next((parts for parts in gradients if len(parts) > 1), None)
    # All of them have asked DDP for this, and may yet average their weights, however late.
    on_purpose = all((model := view.ranks[rank].model) and model.steps_locally for rank in ranks)
    if (unsynced or on_purpose) and _may_average_weights(view, ranks, common):
        return None
    step = common[since][ranks[0]].step
    differing = next((place for place in range(since, len(common)) if len(settings[place]) > 1), None)
    evidence = []
    if on_purpose:
        cause, parts, what = "gradients_not_synced", weights[-1], "taken steps with DDP's gradient sync turned off"
    elif unsynced:
        cause, parts, what = "gradients_not_synced", weights[-1], "different gradients at the optimizer's step"
        parts = unsynced if len(parts) == len(ranks) else parts
    elif step == 1 and len(weights[0]) > 1:
        cause, parts, what = "initial_weights", weights[0], "different weights from the start"
    elif differing is not None:
        cause, parts, what = "hyperparameters", settings[differing], "different hyperparameters"
        evidence = _differences(common[differing], parts)
    else:
        cause, parts, what = None, weights[since], "different weights, though gradients and hyperparameters agree"
    culprits = odd_ones(parts)
    last = common[-1][ranks[0]].step
    evidence.append(
        f"Sampled weights of step {last} fall into {len(weights[-1])} sets: "
        + "; ".join(map(name_ranks, weights[-1][:4]))
        + "."
    )
    model = view.ranks[culprits[0]].model
    return Finding(
        kind="replica_divergence",
        cause=cause,
        severity=WARNING if on_purpose else CRITICAL,
        ranks=culprits,
        step=step,
        summary=f"{subject(culprits, 'has', 'have')} {what}, so the replicas train different models.",
        evidence=evidence,
        advice=LOCAL_STEPS_ADVICE if on_purpose else ADVICE[cause],
        where=where((culprits[0], model.frames if model else ())),
        lost_share=0.0 if on_purpose else 1.0,
    )


def _may_average_weights(view: View, ranks: list[int], common: list[Marks]) -> bool:
    """Local SGD lets replicas drift on purpose. It shows in all-reduces of the weights themselves, now and then."""
    model, seconds = view.ranks[ranks[0]].model, common[-1][ranks[0]].step * (view.pace or 0)
    return model is not None and (model.reduces_weights or seconds < FIRST_AVERAGE_SECONDS)


def _differences(marks: Marks, parts: list[list[int]]) -> list[str]:
    values = [marks[part[0]].hyperparameters for part in parts]
    names = [name for name in values[0] if len({each.get(name) for each in values}) > 1][:3]
    return table(
        (name_ranks(part), ", ".join(f"{name} = {each.get(name, math.nan):g}" for name in names))
        for part, each in zip(parts[::-1], values[::-1], strict=True)
    )
