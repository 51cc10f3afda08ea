"""job_stalled: nothing moves, and no rank differs."""

from __future__ import annotations

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.at_work import SAVING_SECONDS, is_writing, may_be_saving
from distobs.diagnosis.analysis.habits import is_within, usual_stop
from distobs.diagnosis.analysis.unseen_waits import UnseenWaits
from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped import activities, rank_stuck
from distobs.diagnosis.rules.stopped.activities import activity_of, advice_for, relevant_stacks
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
UNEXPLAINED = Cause(KIND, None, "Compare the ranks' stacks at /stacks, and read the back end's log (NCCL_DEBUG=INFO).")
GPUS = Cause(KIND, None, activities.AWAITING_GPU.advice)
# The cause, by what every rank is doing.
SHARED = {
    activities.INPUT: Cause(KIND, "input", activities.INPUT.advice),
    activities.SHARED_MEMORY: Cause(KIND, "input", activities.SHARED_MEMORY.advice),
    activities.IO: Cause(KIND, "io", activities.IO.advice),
    activities.OUTSIDE: Cause(KIND, "io", activities.OUTSIDE.advice),
    activities.BLOCKED: Cause(KIND, "blocked", activities.BLOCKED.advice),
    activities.GIL_HELD: Cause(KIND, "blocked", activities.GIL_HELD.advice),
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
    gave_up = any(map(graph.is_victim, [*in_transit, *graph.hung_devices]))
    states = list(view.ranks.values()) if gave_up else view.living
    has_details = all(state.rank in view.snapshot.details for state in states)
    if not states or graph.roots() or view.snapshot.partial or view.snapshot.lost or not has_details:
        return []
    if facts.unseen.on_device:
        return _held_by_gpus(view, graph, facts.unseen)
    # A worker has every right to be idle, unless it has left something running on its GPU.
    states = [state for state in states if not state.between_calls or state.rank in graph.waits]
    if not states:
        return []
    idle = min(state.idle for state in states)
    everyone = sorted(state.rank for state in states)
    slowest = max(states, key=lambda state: state.step_seconds or 0.0)
    pace = view.pace_of(slowest.rank)
    least = AT_START_SECONDS if pace is None and not in_transit else 2 * view.stall_seconds(pace)
    if not in_transit and any(may_be_saving(view, rank) for rank in everyone):
        least = max(least, SAVING_SECONDS)
    if not gave_up and idle < view.patience(least):
        return []
    if not in_transit:
        return _stalled_by_themselves(view, graph, everyone, idle)
    issued = graph.waits[in_transit[0]].issued
    what = f"{verb(in_transit, 'waits', 'wait')} in {name_op(issued)}"
    awaited = graph.awaited_by(in_transit)
    evidence = table(op_rows(view, awaited) + op_rows(view, graph.awaited_by(graph.waits.keys() - in_transit)))
    cause = TRANSPORT if all(map(graph.is_in_transit, awaited)) else UNEXPLAINED
    if any(map(graph.has_blind_partner, awaited)):
        evidence.append("Some ranks of the group record no operations, so they may not have issued it.")
    else:
        what += ", which all ranks of its group have issued"
        if cause is UNEXPLAINED:
            evidence.append("It is not known whether every rank's GPU has reached this operation.")
    critical = gave_up or idle >= view.thresholds.hang_after
    finding = _finding(view, cause, critical, in_transit, what, evidence, [(issued.rank, issued.call.frames)], idle)
    if not view.from_dumps and not any(state.device or "nccl" in state.setup for state in states):
        finding.advice = finding.advice.replace("NCCL_DEBUG=INFO", "TORCH_CPP_LOG_LEVEL=INFO")
    return [finding]


def _held_by_gpus(view: View, graph: WaitGraph, unseen: UnseenWaits) -> list[Finding]:
    """If only some ranks wait for their GPU, then ranks differ, and that is for rank_stuck."""
    gave_up = any(map(graph.is_victim, unseen.on_device))
    everyone = sorted(view.ranks if gave_up else (state.rank for state in view.living))
    if not everyone or not unseen.on_device.keys() >= set(everyone):
        return []
    waited = min(unseen.on_device.values())
    least = max(rank_stuck.LONG_KERNEL_SECONDS, 2 * view.stall_seconds(view.pace))
    is_overdue = gave_up or waited >= view.thresholds.hang_after
    # A stack alone does not tell one long sync from many short ones.
    if not is_overdue and (not unseen.measured or waited < (view.thresholds.stall_after or least)):
        return []
    parts = group_by(everyone, lambda rank: at(view.stack(rank)))
    rows = [(name_ranks(part), "waits for its GPU", at(view.stack(part[0]))) for part in parts]
    what = f"{'every rank' if len(everyone) > 1 else 'its rank'} is {activities.AWAITING_GPU.doing}"
    sites = [(part[0], view.stack(part[0])) for part in parts[:3]]
    return [_finding(view, GPUS, is_overdue and bool(unseen.measured), everyone, what, table(rows), sites, waited)]


def _timed_out(state: RankState) -> bool:
    return state.was_aborted or (state.ending is not None and endings.timed_out(state.ending.error))


def _in_transit(graph: WaitGraph) -> list[int]:
    """The ranks that wait though everyone has arrived. A receive from any rank waits for nobody in particular."""
    calls = {rank: wait.issued.call for rank, wait in graph.waits.items() if not wait.blockers}
    return sorted(rank for rank, call in calls.items() if call.op != "recv" or call.peer is not None)


def _stalled_by_themselves(view: View, graph: WaitGraph, everyone: list[int], idle: float) -> list[Finding]:
    # A server that waits for requests, or a script that has finished its training, is idle by right.
    if all(view.ranks[rank].membership == "left" or _awaits_requests(view.ranks[rank]) for rank in everyone):
        return []
    if outlasts_its_peers(view) or any(view.ranks[rank].inspected or is_writing(view, rank) for rank in everyone):
        return []
    if all(is_within(view.ranks[rank].idle, usual_stop(view, rank)) for rank in everyone):
        return []
    doing = {rank: activity_of(view, graph, rank) for rank in everyone}
    distinct = set(doing.values())
    is_overdue = idle >= view.thresholds.hang_after
    may_go_on = not distinct.isdisjoint({activities.BUSY, activities.COMPILE, activities.STOPPED})
    if may_go_on and not is_overdue:
        return []
    common = distinct.pop() if len(distinct) == 1 else activities.UNKNOWN
    parts = group_by(everyone, lambda rank: at(view.stack(rank)))
    rows = [(name_ranks(part), doing[part[0]].name or "unknown", at(view.stack(part[0]))) for part in parts]
    what = f"{'every rank' if len(everyone) > 1 else 'its rank'} is {common.doing}"
    if resting := [state.rank for state in view.living if state.between_calls]:
        what = f"{verb(everyone, 'is', 'are')} {common.doing}, and {verb(resting, 'is', 'are')} idle"
    sites = [site for part in parts[:3] for site in relevant_stacks(view, part[0], doing[part[0]])]
    critical = is_overdue and not may_go_on  # long work is no wait
    finding = _finding(view, SHARED.get(common, UNKNOWN), critical, everyone, what, table(rows), sites, idle)
    if common is not activities.UNKNOWN:
        finding.advice = advice_for(view, everyone[0], common)
    return [finding]


def outlasts_its_peers(view: View) -> bool:
    """One rank is left, as to save the model, and the others have finished."""
    return len(view.living) == 1 < len(view.ranks) and not view.failed


def _awaits_requests(state: RankState) -> bool:
    """It has no optimizer, and is outside the model, in a receive from any rank, or waits for another job."""
    channel = state.channels.get(state.waiting[0]) if state.waiting else None
    group = state.groups.get(channel.group) if channel else None
    listens = channel is not None and channel.kind == "recv" and channel.peer is None
    listens |= group is not None and not group.members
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
        waiting_ranks=sorted({state.rank for state in view.living if not state.between_calls} - set(ranks)),
        step=step,
        summary=f"The job has stalled{in_step(step)}: {what}.",
        evidence=evidence,
        where=where(*sites),
        lost_share=1.0,
        seconds=idle,
    )


RULE = Rule(KIND, _find)
