"""From a snapshot to findings. Pure functions: no I/O, no clock, no torch."""

from __future__ import annotations

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.divergence import Divergence, divergences
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.running.environment_mismatch import environment_mismatch
from distobs.diagnosis.rules.running.memory_growth import memory_growth
from distobs.diagnosis.rules.running.non_finite import non_finite
from distobs.diagnosis.rules.running.recompile_storm import recompile_storms
from distobs.diagnosis.rules.running.replica_divergence import diverged_replicas
from distobs.diagnosis.rules.running.straggler import stragglers
from distobs.diagnosis.rules.stopped.collective_mismatch import mismatch
from distobs.diagnosis.rules.stopped.deadlock import deadlocks
from distobs.diagnosis.rules.stopped.earlier_mismatch import with_earlier_mismatch
from distobs.diagnosis.rules.stopped.group_creation import group_creation
from distobs.diagnosis.rules.stopped.job_stalled import stalled_job
from distobs.diagnosis.rules.stopped.left_early import early_leavers
from distobs.diagnosis.rules.stopped.mismatch_causes import cause_of
from distobs.diagnosis.rules.stopped.rank_died import death, first_deaths, unexplained_deaths
from distobs.diagnosis.rules.stopped.rank_missing import absent_ranks
from distobs.diagnosis.rules.stopped.rank_stuck import stuck_ranks
from distobs.model.findings import CAUSES, CRITICAL, Diagnosis, Finding
from distobs.model.snapshot import RankState, Snapshot


def diagnose(snapshot: Snapshot) -> Diagnosis:
    state = job_state(snapshot)
    findings = list(snapshot.proven) if state == "cancelled" else _findings(View(snapshot))
    findings.sort(key=lambda finding: (finding.severity != CRITICAL, list(CAUSES).index(finding.kind)))
    unseen = [rank for rank in range(snapshot.world_size) if rank not in snapshot.ranks]
    if findings:
        status = findings[0].severity
    else:
        status = "unknown" if unseen or not snapshot.ranks or state == "failed" else "healthy"
    return Diagnosis(
        run_id=snapshot.run_id,
        world_size=snapshot.world_size,
        status=status,
        findings=findings,
        state=state,
        attempt=snapshot.attempt,
        unseen_ranks=unseen,
    )


def job_state(snapshot: Snapshot) -> str:
    states = snapshot.ranks.values()
    if endings.is_cancelled(snapshot):
        return "cancelled"
    if any(endings.failed(state.ending) for state in states):
        return "failed"
    if states and not any(state.alive for state in states):
        return "finished"
    return "running" if any(state.steps or state.membership in ("joined", "left") for state in states) else "starting"


def _findings(view: View) -> list[Finding]:
    """One root cause makes one finding, so a rule is asked only if none before it explains what it would see."""
    findings = _which_came_first(_stoppage(view), non_finite(view))
    if not any(finding.kind in ("collective_mismatch", "non_finite") for finding in findings):
        findings += diverged_replicas(view)
    if not findings:
        storms = recompile_storms(view)
        findings = (storms or stragglers(view)) + memory_growth(view)
    elif all(finding.cause == "compile" for finding in findings):
        findings = recompile_storms(view) or findings
    return findings + environment_mismatch(view)


def _which_came_first(stoppage: list[Finding], bad_numbers: list[Finding]) -> list[Finding]:
    """A NaN can make ranks raise or branch apart, and a mismatch can produce a NaN."""
    if not stoppage or not bad_numbers:
        return stoppage + bad_numbers
    stop, bad = stoppage[0], bad_numbers[0]
    steps_later = (stop.step or 0) - (bad.step or 0)
    mismatched = stop.kind == "collective_mismatch"
    if mismatched and steps_later <= 0:
        return stoppage
    if (mismatched or stop.cause in ("exception", "exited")) and 0 <= steps_later <= 2:
        bad.evidence.append(f"Then: {stop.summary}")
        if stop.severity == CRITICAL:
            bad.severity = CRITICAL
        return bad_numbers + stoppage[1:]
    return stoppage + bad_numbers


def _stoppage(view: View) -> list[Finding]:
    graph = WaitGraph(view)
    found = divergences(view, graph)
    outlived = next((divergence for divergence in found if divergence.outlived), None)
    if outlived is None and not view.snapshot.proven:
        return _explain(view, graph, next(iter(found), None))
    recent = next((divergence for divergence in found if divergence.hangs and not divergence.outlived), None)
    return with_earlier_mismatch(view, graph, outlived, _explain(view, graph, recent))


def _explain(view: View, graph: WaitGraph, divergence: Divergence | None) -> list[Finding]:
    """The first rule that speaks has the explanation. A mere warning must not hide what a later rule can prove."""
    dead = first_deaths(view, graph)
    if dead and not (divergence and _crashed_on(view, dead[0], divergence)):
        return [death(view, dead)]
    findings = group_creation(view, graph)
    if divergence and not findings:
        findings = [mismatch(view, graph, divergence, cause_of(view, divergence))]
    for rule in (deadlocks, early_leavers, stuck_ranks, absent_ranks, _without_culprit):
        if any(finding.severity == CRITICAL for finding in findings):
            break
        explained = any(finding.costs_everything for finding in findings)
        findings += [finding for finding in rule(view, graph) if finding.severity == CRITICAL or not explained]
    return findings


def _without_culprit(view: View, graph: WaitGraph) -> list[Finding]:
    """With only victims dead, a stall is the better explanation if they timed out in an operation that all issued."""
    failures = [state.ending for state in view.ranks.values() if state.ending and endings.failed(state.ending)]
    timed_out = any(endings.timed_out(ending.error) or ending.signal == "SIGABRT" for ending in failures)
    stall = stalled_job(view, graph) if timed_out or not failures else []
    return stall or unexplained_deaths(view, graph)


def _crashed_on(view: View, dead: RankState, divergence: Divergence) -> bool:
    """A mismatch explains the death of a rank that took part in it, unless that rank was already failing."""
    issued = divergence.ops.get(dead.rank)
    assert dead.ending is not None
    if issued is None or issued.call.handling or dead.ending.out_of_memory:
        return False
    if view.snapshot.proven and dead.ending.signal != "SIGABRT":  # the ranks have been seen to survive it
        return False
    return divergence.proven and dead.ending.signal not in ("SIGKILL", "SIGTERM")
