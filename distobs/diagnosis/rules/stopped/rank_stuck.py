"""rank_stuck: others wait for it."""

from __future__ import annotations

from distobs.diagnosis.analysis.activity import ADVICE, DOING, activity, telling_stacks
from distobs.diagnosis.analysis.idle_servers import Idleness, idle_servers
from distobs.diagnosis.analysis.view import Issued, View, sides
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.wording import (
    at,
    during_step,
    in_step,
    name_op,
    op_rows,
    own_frames,
    subject,
    table,
    verb,
    where,
)
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import duration, plural

STOPPED_SECONDS = 2.0
BLOCKED_AT_START_SECONDS = 5.0
WORKING_SECONDS = 7.0
START_UP_SECONDS = 15.0
IMPORT_SECONDS = 120.0  # some launchers start the other ranks only when the first is ready to join
STEPPING_ADVICE = "If the others are meant to wait for it, it will pass. If not, find out why its loop is longer."


def _will_wake(view: View, rank: int) -> bool:
    """A sleep ends by itself, unlike a wait for a lock."""
    return any("sleep(" in frame.text for frame in view.stack(rank)[:1])


def _is_stepping(view: View, rank: int, waited: float) -> bool:
    """It has ended a step well after the others began to wait, and the next one is not overdue."""
    state = view.ranks[rank]
    if state.step_age is None or state.ending or state.stopped_for:
        return False
    return state.step_age < min(waited / 2, view.stall_seconds(state.step_seconds))


def _patience(view: View, rank: int, cause: str | None) -> float:
    """How long the others must have waited. Start-up has no pace yet, and is uneven by nature."""
    state, pace = view.ranks[rank], view.pace_of(rank)
    if view.thresholds.stall_after is not None:
        least = 0.0
    elif pace is not None:
        least = WORKING_SECONDS if cause == "compile" or state.idle < 1 else 0.0
    elif any(frame.file.startswith("<frozen importlib") for frame in view.stack(rank)):
        least = IMPORT_SECONDS
    elif cause in ("blocked", "gil_held") and not _will_wake(view, rank):
        least = BLOCKED_AT_START_SECONDS
    else:
        least = START_UP_SECONDS
    return min(max(least, view.stall_seconds(pace)), view.thresholds.hang_after)


def stuck_ranks(view: View, graph: WaitGraph) -> list[Finding]:
    stopped = {rank for rank, state in view.ranks.items() if state.stopped_for >= STOPPED_SECONDS}
    if len(stopped) == view.snapshot.world_size:  # the scheduler has suspended the job
        return []
    devices = {rank for rank in graph.hung_devices if graph.waiting_for([rank])}
    servers = idle_servers(view, graph)
    awaited = {rank for rank in graph.roots() if rank in view.ranks and servers.get(rank) != Idleness.SHOWN}
    roots = stopped | devices | awaited
    causes = {rank: "device" if rank in devices - stopped else activity(view, rank) for rank in roots}
    # A rank that still moves may only be working until a stuck one needs it.
    roots = stopped or {rank for rank in roots if view.ranks[rank].idle >= 1} or roots
    findings = []
    for ranks in sides(roots, causes.__getitem__):
        may_be_idle = all(servers.get(rank) == Idleness.POSSIBLE for rank in ranks)
        if finding := _stuck(view, graph, ranks, causes[ranks[0]], may_be_idle):
            findings.append(finding)
    return findings


def _stuck(view: View, graph: WaitGraph, ranks: list[int], cause: str | None, may_be_idle: bool) -> Finding | None:
    waiting, state = graph.waiting_for(ranks), view.ranks[ranks[0]]
    direct = [rank for rank in waiting if rank in graph.waits and not graph.waits[rank].blockers.isdisjoint(ranks)]
    waited = max((view.ranks[rank].idle for rank in direct), default=0.0)
    gave_up = [rank for rank in waiting if graph.is_victim(rank)]
    stepping = cause != "device" and all(_is_stepping(view, rank, waited) for rank in ranks)
    if stepping:
        cause = "busy"
    if cause == "stopped":
        if state.stopped_for < STOPPED_SECONDS:
            return None
    elif not gave_up and waited < _patience(view, state.rank, cause):
        return None
    if view.snapshot.recorded:
        return _recorded(view, graph, ranks, cause, waiting, graph.waits[direct[0]].issued)
    sites = telling_stacks(view, state.rank, cause)
    if cause == "device":
        sites = [(state.rank, issued.call.frames) for issued in graph.front(state.rank)[:1]] + sites
    step = during_step(view, state.rank)
    rows = [
        (name_ranks(part), cause or "unknown", f"{at(view.stack(part[0]))}, for {duration(view.ranks[part[0]].idle)}")
        for part in sides(ranks, lambda rank: at(view.stack(rank)))
    ]
    evidence = table(rows + op_rows(view, graph.awaited_by(waiting)))
    if unasked := sum(rank not in graph.waits for rank in waiting):
        evidence.append(f"By their counts of operations, {plural(unasked, 'more rank')} cannot go on either.")
    if cause == "input" and len(sites) > 1:
        places = dict.fromkeys(at(frames) for _, frames in sites[:-1] if own_frames(frames))
        evidence += [f"Its DataLoader worker is at {place}." for place in list(places)[:3]]
    if gave_up:
        evidence.append(f"{subject(gave_up)} gave up waiting and ended; that is not the cause.")
    held = f"; {verb(waiting, 'waits', 'wait')} in {name_op(graph.waits[direct[0]].issued)}" if direct else ""
    if cause == "device":
        hung = waited >= view.thresholds.hang_after
    elif may_be_idle:
        hung = False
        evidence.append("These ranks do not train, so this may be a server that waits for its next request.")
    else:
        hung = graph.has_hung(ranks)
    critical = cause == "stopped" or bool(gave_up) or hung
    doing = "still taking steps" if stepping else f"{DOING[cause]}{in_step(step)}"
    return Finding(
        kind="rank_stuck",
        cause=cause,
        severity=CRITICAL if critical else WARNING,
        ranks=ranks,
        waiting_ranks=waiting,
        step=step,
        summary=f"{subject(ranks, 'is', 'are')} {doing}{held}.",
        evidence=evidence,
        advice=STEPPING_ADVICE if stepping else ADVICE[cause].replace("PID", str(state.pid)),
        where=where(*sites, *((rank, view.stack(rank)) for rank in ranks[1:3])),
        lost_share=len(waiting) / view.snapshot.world_size if stepping and not gave_up else 1.0,
        seconds=max(waited, state.stopped_for),
    )


def _recorded(
    view: View, graph: WaitGraph, ranks: list[int], cause: str | None, waiting: list[int], awaited: Issued
) -> Finding:
    """Dumps hold no stacks, so all that is known of such a rank is where it last was."""
    last = [issued for rank in ranks for issued in graph.front(rank)[:1] or view.history(rank)[-1:]]
    label = "stands at" if cause else "last issued"
    rows = [(who, f"{label} {what}", place) for who, what, place in op_rows(view, last)]
    held = f"{verb(waiting, 'waits', 'wait')} in {name_op(awaited)}"
    doing = f"{subject(ranks, 'is', 'are')} {DOING[cause]}" if cause else f"{subject(ranks, 'has', 'have')} not arrived"
    return Finding(
        kind="rank_stuck",
        cause=cause,
        severity=WARNING,
        ranks=ranks,
        waiting_ranks=waiting,
        summary=f"{doing}; {held}.",
        evidence=table(rows + op_rows(view, graph.awaited_by(waiting))),
        advice=ADVICE[cause] if cause else "Look at its log, and at what the script does after its last operation.",
        where=where(*((issued.rank, issued.call.frames) for issued in (*last[:1], awaited))),
        lost_share=1.0,
    )
