"""replica_divergence: ranks that should hold the same weights do not."""

from __future__ import annotations

import math
from typing import NamedTuple

from distobs.diagnosis.analysis.view import View, group_by, minority
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.running import non_finite
from distobs.diagnosis.rules.stopped import collective_mismatch
from distobs.diagnosis.wording import subject, table, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Mark, Model

KIND = Kind("replica_divergence", "replicas have diverged", Category.WRONG_RESULTS, order=120)
INITIAL_WEIGHTS = Cause(
    KIND,
    "initial_weights",
    "Load the checkpoint on every rank, or before DDP wraps the model; without DDP, broadcast the weights.",
)
GRADIENTS_NOT_SYNCED = Cause(
    KIND,
    "gradients_not_synced",
    "Call the DDP wrapper rather than model.module, and run each step's last backward outside no_sync().",
)
LOCAL_STEPS = Cause(
    KIND,
    "gradients_not_synced",
    "If this is local SGD, it will pass when the weights are first averaged. "
    "If not, run each step's last forward and backward outside no_sync().",
)
HYPERPARAMETERS = Cause(
    KIND, "hyperparameters", "Step the scheduler on every rank, and give it a metric that has been all-reduced."
)
UNKNOWN = Cause(KIND, None, "Look for code that changes the weights or the optimizer's state on some ranks only.")

# Unlike GPUs may round an update differently; replicas on like ones are equal to the bit.
TOLERANCE = 1e-5
FIRST_AVERAGE_SECONDS = 6.0  # how long local SGD is given to show itself
Marks = dict[int, Mark]  # by rank, for one step
Parts = list[list[int]]  # ranks that agree with each other, the largest set first


class _SampledStep(NamedTuple):
    """How the replicas compare in one step that all of them have sampled."""

    marks: Marks
    by_weights: Parts
    by_settings: Parts

    @property
    def differs(self) -> bool:
        return len(self.by_weights) > 1 or len(self.by_settings) > 1


class _Drift(NamedTuple):
    cause: Cause
    parts: Parts
    what: str  # follows "Rank 2 has "
    evidence: tuple[str, ...] = ()


def _find(facts: Facts) -> list[Finding]:
    models = {rank: state.model for rank, state in facts.view.ranks.items() if state.model and state.marks}
    compared = (_compare(facts.view, models, ranks) for ranks in _replica_sets(facts.view, models))
    findings = [finding for finding in compared if finding]
    if len(findings) > 1:
        findings[0].ranks = sorted({rank for finding in findings for rank in finding.ranks})
    return findings[:1]


def _replica_sets(view: View, models: dict[int, Model]) -> Parts:
    """DDP's groups; without DDP, ranks that all-reduce their gradients and end up with the same ones."""
    sets = []
    for ranks in group_by(models, lambda rank: (models[rank].replica_group, models[rank].signature)):
        if len(ranks) < 2 or any(models[rank].drifts_by_design for rank in ranks):
            continue
        group = models[ranks[0]].replica_group
        if group is not None:
            first_members = {rank: tuple(view.members(rank, group)[:2]) for rank in ranks}
            sets += group_by(ranks, first_members.__getitem__)
        elif all(models[rank].reduces_gradients for rank in ranks):
            for marks in _common_marks(view, ranks)[:1]:
                sets += [part for part in _by_gradients(marks) if _has_gradients(marks[part[0]])]
    return [ranks for ranks in sets if len(ranks) > 1]


def _has_gradients(mark: Mark) -> bool:
    """Gradients of size zero are equal on ranks that are no replicas too."""
    return mark.gradients is not None and mark.gradients[1] != 0


def _common_marks(view: View, ranks: list[int], only_last: bool = False) -> list[Marks]:
    """The steps in which all of these ranks have sampled their weights, oldest first."""
    by_step = {rank: {mark.step: mark for mark in view.ranks[rank].marks if mark.weights} for rank in ranks}
    steps = sorted(set(by_step[ranks[0]]).intersection(*by_step.values()))
    if only_last:
        steps = steps[-1:]
    return [{rank: marks[step] for rank, marks in by_step.items()} for step in steps]


def _by_weights(marks: Marks) -> Parts:
    return _split({rank: mark.weights for rank, mark in marks.items() if mark.weights})


def _by_gradients(marks: Marks) -> Parts:
    """Empty if one of the ranks has none."""
    gradients = {rank: mark.gradients for rank, mark in marks.items() if mark.gradients}
    return _split(gradients) if len(gradients) == len(marks) else []


def _by_settings(marks: Marks) -> Parts:
    return group_by(marks, lambda rank: tuple(marks[rank].hyperparameters.items()))


def _split(fingerprints: dict[int, tuple[float, float]]) -> Parts:
    """The ranks whose fingerprints are equal within the tolerance, which is relative to their size."""
    seen: list[tuple[float, float]] = []

    def number_of(rank: int) -> int:
        own = fingerprints[rank]
        for number, other in enumerate(seen[:8]):
            if math.dist(own, other) <= TOLERANCE * max(own[1], other[1]):
                return number
        seen.append(own)
        return len(seen) - 1

    return group_by(fingerprints, number_of)


def _compare(view: View, models: dict[int, Model], ranks: list[int]) -> Finding | None:
    if all(len(_by_weights(marks)) == 1 for marks in _common_marks(view, ranks, only_last=True)):
        return None
    steps = [_SampledStep(marks, _by_weights(marks), _by_settings(marks)) for marks in _common_marks(view, ranks)]
    last_agreed = max((place for place, sampled in enumerate(steps) if not sampled.differs), default=-1)
    apart = steps[last_agreed + 1 :]
    if len(apart) < 2:
        return None
    first_step = apart[0].marks[ranks[0]].step
    last_step = apart[-1].marks[ranks[0]].step
    # All of them have asked DDP for this, and may yet average their weights, however late.
    if all(models[rank].steps_locally for rank in ranks):
        drift = _Drift(LOCAL_STEPS, apart[-1].by_weights, "taken steps with DDP's gradient sync turned off")
    else:
        drift = _explain(apart, from_the_start=first_step == 1 and len(steps[0].by_weights) > 1)
    # Local SGD lets replicas drift on purpose. It shows in all-reduces of the weights themselves, now and then.
    may_average = models[ranks[0]].reduces_weights or last_step * (view.pace or 0) < FIRST_AVERAGE_SECONDS
    if drift.cause in (LOCAL_STEPS, GRADIENTS_NOT_SYNCED) and may_average:
        return None
    culprits = minority(drift.parts)
    sets = apart[-1].by_weights
    listed = "; ".join(map(name_ranks, sets[:4]))
    return drift.cause.finding(
        critical=drift.cause is not LOCAL_STEPS,
        ranks=culprits,
        step=first_step,
        summary=f"{subject(culprits, 'has', 'have')} {drift.what}, so the replicas train different models.",
        evidence=[*drift.evidence, f"Sampled weights show {len(sets)} different models in step {last_step}: {listed}."],
        where=where((culprits[0], models[culprits[0]].frames)),
        lost_share=0.0 if drift.cause is LOCAL_STEPS else 1.0,
    )


def _explain(apart: list[_SampledStep], from_the_start: bool) -> _Drift:
    """Why the replicas differ, from the sampled steps since they last agreed."""
    for sampled in apart:
        parts = _by_gradients(sampled.marks)
        if len(parts) > 1:
            if len(apart[-1].by_weights) < len(sampled.marks):  # some still share their weights, which says more
                parts = apart[-1].by_weights
            return _Drift(GRADIENTS_NOT_SYNCED, parts, "different gradients at the optimizer's step")
    if from_the_start:
        return _Drift(INITIAL_WEIGHTS, apart[0].by_weights, "different weights from the start")
    for sampled in apart:
        if len(sampled.by_settings) > 1:
            return _Drift(HYPERPARAMETERS, sampled.by_settings, "different hyperparameters", _differences(sampled))
    return _Drift(UNKNOWN, apart[0].by_weights, "different weights, though gradients and hyperparameters agree")


def _differences(sampled: _SampledStep) -> tuple[str, ...]:
    """A table of the hyperparameters that differ."""
    values = [sampled.marks[part[0]].hyperparameters for part in sampled.by_settings]
    names = [name for name in values[0] if len({each.get(name) for each in values}) > 1][:3]
    rows = [
        (name_ranks(part), ", ".join(f"{name} = {each.get(name, math.nan):g}" for name in names))
        for part, each in zip(sampled.by_settings, values, strict=True)
    ]
    return tuple(table(reversed(rows)))


RULE = Rule(KIND, _find, explained_by=(collective_mismatch.KIND, non_finite.KIND))
