"""job_stalled: nothing moves, and no rank differs."""

from __future__ import annotations

from distobs.diagnosis.analysis.activity import ADVICE, DOING, activity, telling_stacks
from distobs.diagnosis.analysis.view import View, sides
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.wording import (
    Site,
    at,
    during_step,
    in_step,
    name_op,
    op_rows,
    table,
    verb,
    where,
)
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState

AT_START_SECONDS = 30.0


def stalled_job(view: View, graph: WaitGraph) -> list[Finding]:
    # Waiting, though everyone has arrived. A receive from any rank waits for nobody in particular.
    in_transit = sorted(
        rank for rank, wait in graph.waits.items()
        if not wait.blockers and not (wait.issued.call.op == "recv" and wait.issued.call.peer is None)
    )  # fmt: skip
    gave_up = any(map(graph.is_victim, in_transit))
    states = list(view.ranks.values()) if gave_up else view.living
    sees_all = not (view.snapshot.partial or view.snapshot.lost) and all(
        s.rank in view.snapshot.details for s in states
    )
    if not states or graph.roots() or not sees_all:
        return []
    idle, everyone = min(state.idle for state in states), sorted(state.rank for state in states)
    pace = view.pace_of(everyone[0])
    least = AT_START_SECONDS if pace is None and not in_transit else 2 * view.stall_seconds(pace)
    if not gave_up and idle < min(view.thresholds.stall_after or least, view.thresholds.hang_after):
        return []
    if in_transit:
        issued = graph.waits[in_transit[0]].issued
        culprits, cause = in_transit, "transport"
        what = f"{verb(in_transit, 'waits', 'wait')} in {name_op(issued)}, which all of its members have issued"
        rows, sites = op_rows(view, (wait.issued for wait in graph.waits.values())), [(issued.rank, issued.call.frames)]
        return [_stalled(view, culprits, cause, what, table(rows), sites, idle, gave_up)]
    return _stalled_by_themselves(view, everyone, idle)


def _stalled_by_themselves(view: View, everyone: list[int], idle: float) -> list[Finding]:
    states = [view.ranks[rank] for rank in everyone]
    # A server that waits for requests, or a script that has finished its training, is idle by right.
    if all(state.membership == "left" or _awaits_requests(state) for state in states):
        return []
    causes = {activity(view, rank) for rank in everyone}
    if causes & {"busy", "compile", "stopped"} and idle < view.thresholds.hang_after:
        return []
    common = next(iter(causes)) if len(causes) == 1 else None
    cause = "blocked" if common == "gil_held" else common if common in ("input", "io", "blocked") else None
    parts = sides(everyone, lambda rank: at(view.stack(rank)))
    rows = [(name_ranks(part), activity(view, part[0]) or "unknown", at(view.stack(part[0]))) for part in parts]
    what = f"{'every rank' if len(everyone) > 1 else 'its rank'} is {DOING[common]}"
    sites = [site for part in parts[:3] for site in telling_stacks(view, part[0], activity(view, part[0]))]
    finding = _stalled(view, everyone, cause, what, table(rows), sites, idle, gave_up=False)
    if causes & {"busy", "compile", "stopped"}:  # long work is no wait
        finding.severity = WARNING
    finding.advice = ADVICE[common] if common else "Compare the ranks' stacks at /stacks."
    return [finding]


def _awaits_requests(state: RankState) -> bool:
    """It has no optimizer, and is outside the model or in a receive from any rank."""
    channel = state.channels.get(state.waiting[0]) if state.waiting else None
    listens = channel is not None and channel.kind == "recv" and channel.peer is None
    return state.step_mode == "forward" and (state.phase == "other" or listens)


def _stalled(
    view: View,
    ranks: list[int],
    cause: str | None,
    what: str,
    evidence: list[str],
    sites: list[Site],
    idle: float,
    gave_up: bool,
) -> Finding:
    step = during_step(view, ranks[0])
    return Finding(
        kind="job_stalled",
        cause=cause,
        severity=CRITICAL if gave_up or idle >= view.thresholds.hang_after else WARNING,
        ranks=ranks,
        waiting_ranks=sorted({state.rank for state in view.living} - set(ranks)),
        step=step,
        summary=f"The job has stalled{in_step(step)}: {what}.",
        evidence=evidence,
        advice=ADVICE[cause],
        where=where(*sites),
        lost_share=1.0,
        seconds=idle,
    )
