"""job_stalled: nothing moves, and no rank differs."""

from __future__ import annotations

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped import rank_stuck
from distobs.diagnosis.rules.stopped.rank_stuck import activity_of, relevant_stacks
from distobs.diagnosis.wording import Site, at, during_step, in_step, name_op, op_rows, table, verb, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState

KIND = Kind("job_stalled", "the job has stalled", Category.STOPPED, order=70)
TRANSPORT = Cause(
    KIND,
    "transport",
    "Every rank has issued this operation, so check the network, and the back end's log (NCCL_DEBUG=INFO).",
)
# The cause, by what every rank is doing.
SHARED = {
    rank_stuck.INPUT: Cause(KIND, "input", rank_stuck.INPUT.advice),
    rank_stuck.IO: Cause(KIND, "io", rank_stuck.IO.advice),
    rank_stuck.BLOCKED: Cause(KIND, "blocked", rank_stuck.BLOCKED.advice),
    rank_stuck.GIL_HELD: Cause(KIND, "blocked", rank_stuck.GIL_HELD.advice),
}
UNKNOWN = Cause(KIND, None, "Compare the ranks' stacks at /stacks.")
AT_START_SECONDS = 30.0


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    # If ranks have died, a stall is the better explanation only if they timed out in it.
    if view.failed and not any(map(_timed_out, view.failed)):
        return []
    in_transit = _in_transit(graph)
    gave_up = any(map(graph.is_victim, in_transit))
    states = list(view.ranks.values()) if gave_up else view.living
    has_details = all(state.rank in view.snapshot.details for state in states)
    if not states or graph.roots() or view.snapshot.partial or view.snapshot.lost or not has_details:
        return []
    idle = min(state.idle for state in states)
    everyone = sorted(state.rank for state in states)
    pace = view.pace_of(everyone[0])
    least = AT_START_SECONDS if pace is None and not in_transit else 2 * view.stall_seconds(pace)
    if not gave_up and idle < min(view.thresholds.stall_after or least, view.thresholds.hang_after):
        return []
    if not in_transit:
        return _stalled_by_themselves(view, everyone, idle)
    issued = graph.waits[in_transit[0]].issued
    what = f"{verb(in_transit, 'waits', 'wait')} in {name_op(issued)}, which all of its members have issued"
    evidence = table(op_rows(view, graph.awaited_by(graph.waits)))
    critical = gave_up or idle >= view.thresholds.hang_after
    return [_finding(view, TRANSPORT, critical, in_transit, what, evidence, [(issued.rank, issued.call.frames)], idle)]


def _timed_out(state: RankState) -> bool:
    return state.was_aborted or (state.ending is not None and endings.timed_out(state.ending.error))


def _in_transit(graph: WaitGraph) -> list[int]:
    """The ranks that wait though everyone has arrived. A receive from any rank waits for nobody in particular."""
    calls = {rank: wait.issued.call for rank, wait in graph.waits.items() if not wait.blockers}
    return sorted(rank for rank, call in calls.items() if call.op != "recv" or call.peer is not None)


def _stalled_by_themselves(view: View, everyone: list[int], idle: float) -> list[Finding]:
    # A server that waits for requests, or a script that has finished its training, is idle by right.
    if all(view.ranks[rank].membership == "left" or _awaits_requests(view.ranks[rank]) for rank in everyone):
        return []
    activities = {rank: activity_of(view, rank) for rank in everyone}
    distinct = set(activities.values())
    is_overdue = idle >= view.thresholds.hang_after
    may_go_on = not distinct.isdisjoint({rank_stuck.BUSY, rank_stuck.COMPILE, rank_stuck.STOPPED})
    if may_go_on and not is_overdue:
        return []
    common = distinct.pop() if len(distinct) == 1 else rank_stuck.UNKNOWN
    parts = group_by(everyone, lambda rank: at(view.stack(rank)))
    rows = [(name_ranks(part), activities[part[0]].name or "unknown", at(view.stack(part[0]))) for part in parts]
    what = f"{'every rank' if len(everyone) > 1 else 'its rank'} is {common.doing}"
    sites = [site for part in parts[:3] for site in relevant_stacks(view, part[0], activities[part[0]])]
    critical = is_overdue and not may_go_on  # long work is no wait
    finding = _finding(view, SHARED.get(common, UNKNOWN), critical, everyone, what, table(rows), sites, idle)
    if common is not rank_stuck.UNKNOWN:
        finding.advice = common.advice
    return [finding]


def _awaits_requests(state: RankState) -> bool:
    """It has no optimizer, and is outside the model or in a receive from any rank."""
    channel = state.channels.get(state.waiting[0]) if state.waiting else None
    listens = channel is not None and channel.kind == "recv" and channel.peer is None
    return state.step_mode == "forward" and (state.phase == "other" or listens)


def _finding(
    view: View,
    cause: Cause,
    critical: bool,
    ranks: list[int],
    what: str,
    evidence: list[str],
    sites: list[Site],
    idle: float,
) -> Finding:
    step = during_step(view, ranks[0])
    return cause.finding(
        critical=critical,
        ranks=ranks,
        waiting_ranks=sorted({state.rank for state in view.living} - set(ranks)),
        step=step,
        summary=f"The job has stalled{in_step(step)}: {what}.",
        evidence=evidence,
        where=where(*sites),
        lost_share=1.0,
        seconds=idle,
    )


RULE = Rule(KIND, _find)
