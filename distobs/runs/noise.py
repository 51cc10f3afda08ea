"""Tells what has changed between two runs from what differs between any two runs of one script."""

from __future__ import annotations

from typing import NamedTuple

from distobs.model.runs.parts import STEP_PARTS
from distobs.model.runs.report import Report
from distobs.runs.costs import OCCASIONAL, StepCosts

FEW_POINTS = 4  # with fewer, a steady part's drift counts twice
LEAST_SHARE = 0.1  # of a step, for a verdict
LEAST_PART_SHARE = 0.02  # of a step, for a change
LEAST_SECONDS = 0.003  # a step, for both: about what it costs to wait once for a CPU
# By what share of itself a part may differ between two runs of one script, though it is even within each.
DRIFT = {"compute": 0.2, "communication": 0.5, "checkpoint": 0.5, "stalled": 0.5}
OTHER_DRIFT = 0.25
UNEVEN_COMPUTE = 0.25
LONGER = 1.25  # a run with this many times the other's steps may meet pauses that the other never reached
MOST_STRETCH = 5.0  # times its own cost, that waiting for a CPU can add to a part
MOST_SLOWNESS = 2.0  # that slow imports can excuse


class Contender(NamedTuple):
    report: Report
    costs: StepCosts


class PartCosts(NamedTuple):
    """What a part of the step costs in each run, in seconds a step."""

    name: str
    before: float
    after: float

    @property
    def growth(self) -> float:
        return self.after - self.before


class Judgement(NamedTuple):
    verdict: str  # never `unknown`, which fails a gate: what may be noise is `same`
    changed: list[PartCosts]  # beyond the noise, the largest first
    before: float  # the seconds of a step
    after: float
    is_crowded: bool  # the verdict is `same` only because a busier machine may explain the difference


def judge(after: Contender, before: Contender) -> Judgement:
    parts = [PartCosts(name, before.costs.cost(name).typical, after.costs.cost(name).typical) for name in STEP_PARTS]
    margins = {
        part: _margin(part.name, after, before) if part.growth > 0 else _margin(part.name, before, after)
        for part in parts
    }
    # A save that only one run happened to reach is no part of a typical step.
    parts = [p for p in parts if p.name not in OCCASIONAL or margins[p] > 0 or min(p.before, p.after) > 0]
    old_step = sum(part.before for part in parts)
    new_step = sum(part.after for part in parts)
    step = min(old_step, new_step)
    apparent = [part for part in parts if margins[part] > 0 and abs(part.growth) >= LEAST_PART_SHARE * step]
    changed = [
        part
        for part in apparent
        if margins[part] > (_crowding(part, after, before) if part.growth > 0 else _crowding(part, before, after))
    ]
    least = max(LEAST_SECONDS, LEAST_SHARE * step)
    whole = sum(part.growth for part in parts if part.name not in OCCASIONAL or part in apparent)
    verdict = _verdict(changed, whole, least)
    is_crowded = verdict == "same" and _verdict(apparent, whole, least) != "same"
    changed.sort(key=lambda part: part.growth if verdict == "faster" else -part.growth)
    return Judgement(verdict, changed, old_step, new_step, is_crowded)


def _verdict(changed: list[PartCosts], whole: float, least: float) -> str:
    """Time may only have moved, as between compute and waiting for a peer's compute. So the whole step must agree."""
    proven = sum(part.growth for part in changed)
    if min(proven, whole) >= least:
        return "slower"
    return "faster" if max(proven, whole) <= -least else "same"


def _margin(name: str, slow: Contender, fast: Contender) -> float:
    """By how many seconds a step the part's cost in `slow` lies above all that noise could make of that in `fast`."""
    drift = DRIFT.get(name, OTHER_DRIFT)
    if name not in OCCASIONAL and min(slow.costs.points, fast.costs.points) < FEW_POINTS:
        drift *= 2
    drift += max(slow.costs.unrest(), fast.costs.unrest())
    more = slow.costs.cost(name)
    less = fast.costs.cost(name)
    may_have_missed = slow.costs.steps > LONGER * fast.costs.steps or (name in OCCASIONAL and less.low == 0)
    missed = more.burst / fast.costs.steps if may_have_missed else 0.0
    return more.low - less.high - missed - drift * (_unsteady(name, fast) + missed) - LEAST_SECONDS


def _unsteady(name: str, run: Contender) -> float:
    """The seconds a step of which the part's drift is a share. Ranks wait for each other whenever compute is uneven."""
    uneven = UNEVEN_COMPUTE * run.costs.cost("compute").typical if name == "communication" else 0.0
    return run.costs.cost(name).typical + uneven


def _crowding(part: PartCosts, slow: Contender, fast: Contender) -> float:
    """The seconds a step that a busier machine may have added to the part in `slow`."""
    slow_wait, fast_wait = (run.costs.cpu_wait() for run in (slow, fast))
    if slow_wait is not None and fast_wait is not None:
        # The kernel does not say in which part. But waiting only stretches work, and makes none where there was none.
        unsteady = _unsteady(part.name, fast)
        waited = min(slow_wait - fast_wait, MOST_STRETCH * unsteady)
        # The unrest has been allowed for already, and has the same cause.
        return max(0.0, waited - max(slow.costs.unrest(), fast.costs.unrest()) * unsteady)
    # Every job imports torch, so the time that this took is a measure of its machine.
    slow_imports, fast_imports = (run.report.parts.get("startup", {}).get("imports", 0.0) for run in (slow, fast))
    if not slow_imports > fast_imports > 0:
        return 0.0
    slowness = min(slow_imports / fast_imports, MOST_SLOWNESS)
    # The drift has been allowed for already, and has the same cause.
    return max(0.0, slowness - 1 - DRIFT.get(part.name, OTHER_DRIFT)) * _unsteady(part.name, fast)
