"""What follows a mismatch that the job has outlived: its own late effects, and faults that owe nothing to it."""

from __future__ import annotations

import dataclasses

import msgspec

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.collective_mismatch import NOTHING_HANGS, mismatch
from distobs.diagnosis.rules.stopped.mismatch_causes import cause_of
from distobs.model.findings import Finding


def with_earlier_mismatch(
    view: View, graph: WaitGraph, outlived: Divergence | None, stoppage: list[Finding]
) -> list[Finding]:
    """The mismatch, which is `outlived` or has been proven before, and then what it does not explain of `stoppage`."""
    effects, faults = [], []
    for finding in stoppage:
        if _is_effect(view, graph, outlived, finding):
            effects.append(finding)
        else:
            faults.append(finding)
    earlier = list(view.snapshot.proven)
    if not earlier:
        assert outlived is not None
        if faults:  # those are why ranks wait
            outlived = dataclasses.replace(outlived, hangs=False)
        earlier = [mismatch(view, graph, outlived, cause_of(view, outlived))]
    if effects and not earlier[0].costs_everything:
        earlier[0] = _followed_by(earlier[0], effects[0])
    return earlier + faults


def _is_effect(view: View, graph: WaitGraph, outlived: Divergence | None, finding: Finding) -> bool:
    """Ranks that are out of step end up in operations that do not fit, or that have no counterpart."""
    if finding.kind == "collective_mismatch":
        return finding.cause not in ("group_creation", "unused_parameters")
    if finding.cause in ("transport", "watchdog"):
        return True
    if outlived is None:
        return False
    if finding.kind == "deadlock":
        knotted = (rank for knot in graph.knots() if not set(knot).isdisjoint(finding.ranks) for rank in knot)
        return any(issued.call.channel == outlived.odd.call.channel for issued in graph.awaited_by(knotted))
    return outlived.hangs and finding.cause == "exited" and not endings.failed(view.ranks[finding.ranks[0]].ending)


def _followed_by(earlier: Finding, effect: Finding) -> Finding:
    """The ranks that `effect` blames may only be victims."""
    evidence = [line for line in earlier.evidence if line != NOTHING_HANGS]
    return msgspec.structs.replace(
        earlier,
        evidence=[*evidence, f"Later, this may have stopped the job: {effect.summary}", *effect.evidence],
        waiting_ranks=sorted({*effect.ranks, *effect.waiting_ranks} - set(earlier.ranks)),
        lost_share=effect.lost_share,
        seconds=effect.seconds,
    )
