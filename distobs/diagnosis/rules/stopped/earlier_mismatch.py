"""What follows a mismatch that the job has outlived: its own late effects, and faults that owe nothing to it.

This is no rule but a step of the engine, which gives it the findings of the other files here.
"""

from __future__ import annotations

import dataclasses

import msgspec

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped import collective_mismatch, deadlock
from distobs.diagnosis.rules.stopped.group_creation import GROUP_CREATION
from distobs.diagnosis.rules.stopped.job_stalled import TRANSPORT
from distobs.diagnosis.rules.stopped.rank_died import EXITED
from distobs.diagnosis.rules.stopped.unexplained_death import WATCHDOG
from distobs.model.findings import Finding


def with_earlier_mismatch(
    view: View, graph: WaitGraph, outlived: Divergence | None, findings: list[Finding]
) -> list[Finding]:
    """The mismatch, which is `outlived` or has been proven before, and then the findings that it does not explain."""
    effects = [finding for finding in findings if _is_effect(view, graph, outlived, finding)]
    faults = [finding for finding in findings if finding not in effects]
    earlier = list(view.snapshot.proven)
    if not earlier:
        assert outlived is not None
        if faults:  # those are why ranks wait
            outlived = dataclasses.replace(outlived, hangs=False)
        earlier = [collective_mismatch.mismatch(view, graph, outlived)]
    if effects and not earlier[0].costs_everything:
        earlier[0] = _followed_by(earlier[0], effects[0])
    return earlier + faults


def _is_effect(view: View, graph: WaitGraph, outlived: Divergence | None, finding: Finding) -> bool:
    """Ranks that are out of step end up in operations that do not fit, or that have no counterpart."""
    if collective_mismatch.KIND.matches(finding):
        return not (GROUP_CREATION.matches(finding) or collective_mismatch.UNUSED_PARAMETERS.matches(finding))
    if TRANSPORT.matches(finding) or WATCHDOG.matches(finding):
        return True
    if outlived is None:
        return False
    if deadlock.KIND.matches(finding):
        involved = (rank for cycle in graph.cycles() if not set(cycle).isdisjoint(finding.ranks) for rank in cycle)
        return any(issued.call.channel == outlived.suspect.call.channel for issued in graph.awaited_by(involved))
    return outlived.hangs and EXITED.matches(finding) and not endings.failed(view.ranks[finding.ranks[0]].ending)


def _followed_by(earlier: Finding, effect: Finding) -> Finding:
    """The ranks that `effect` blames may only be victims."""
    evidence = [line for line in earlier.evidence if line != collective_mismatch.NOTHING_HANGS]
    return msgspec.structs.replace(
        earlier,
        evidence=[*evidence, f"This may be why the job stopped later: {effect.summary}", *effect.evidence],
        waiting_ranks=sorted({*effect.ranks, *effect.waiting_ranks} - set(earlier.ranks)),
        lost_share=effect.lost_share,
        seconds=effect.seconds,
    )
