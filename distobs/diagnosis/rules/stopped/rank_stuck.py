"""rank_stuck: others wait for it, by their operations or else by their stacks. `activities.py` has its causes."""

from __future__ import annotations

from typing import NamedTuple

from distobs.diagnosis.analysis.at_work import (
    NEAR_TIMEOUT,
    SAVING_SECONDS,
    is_writing,
    may_be_saving,
    runs_its_model,
    timeout_of,
)
from distobs.diagnosis.analysis.habits import is_within, usual_stop, usual_wait
from distobs.diagnosis.analysis.idle_servers import Idleness, idle_servers
from distobs.diagnosis.analysis.unseen_waits import UnseenWaits, is_gpu_at_work
from distobs.diagnosis.analysis.view import LEAST_STALL_SECONDS, STALL_STEPS, Issued, View, group_by
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Facts, Rule
from distobs.diagnosis.rules.stopped.activities import (
    AT_WORK,
    AWAITING_GPU,
    BLOCKED,
    BUSY,
    COMPILE,
    DEVICE,
    GIL_HELD,
    IDLE,
    INPUT,
    KIND,
    NOT_ARRIVED,
    RUNNING_MODEL,
    SHARED_MEMORY,
    STEPPING,
    STOPPED,
    UNKNOWN,
    UNRECORDED,
    WRITING,
    Activity,
    activity_of,
    advice_for,
    relevant_stacks,
)
from distobs.diagnosis.wording import (
    Site,
    at,
    during_step,
    in_step,
    name_op,
    op_rows,
    own_frames,
    step_of,
    subject,
    table,
    verb,
    where,
)
from distobs.diagnosis.workers.errors import error_of
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState
from distobs.model.text import duration, plural, size

STOPPED_SECONDS = 2.0
BLOCKED_AT_START_SECONDS = 5.0
WORKING_SECONDS = 7.0
START_UP_SECONDS = 15.0
MAYBE_IDLE_SECONDS = 25.0  # a server that polls for its next request looks like a rank that hangs
_START_UP_OPERATIONS = 10
IMPORT_SECONDS = 120.0  # some launchers start the other ranks only when the first is ready to join
LONG_KERNEL_SECONDS = 20.0  # healthy GPU work between two of the probe's events may well take this long


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    stopped = {rank for rank, state in view.ranks.items() if state.stopped_for >= STOPPED_SECONDS}
    if len(stopped) == view.snapshot.world_size:  # the scheduler has suspended the job
        return []
    unseen = facts.unseen
    servers = idle_servers(view, graph)
    awaited = {rank for rank in graph.roots() if rank in view.ranks and servers.get(rank) != Idleness.SHOWN}
    # A rank that waits itself is the last to be blamed, and one that no operation points at the last but one.
    on_host = awaited - (graph.hung_devices if view.from_dumps else unseen.waiting.keys())
    # A rank that still moves may only be working until a stuck one needs it.
    still = {rank for rank in on_host if view.ranks[rank].idle >= 1}
    culprits = stopped or still or _single_out(view, graph, unseen) or on_host
    causes = {rank: activity_of(view, graph, rank) for rank in culprits}
    if not culprits and not unseen.suspects and not unseen.is_idle_server:
        causes = _held_by_gpus(view, graph, unseen, awaited)
    findings = []
    for ranks in group_by(causes, causes.__getitem__):
        may_be_idle = unseen.may_be_idle or all(servers.get(rank) == Idleness.POSSIBLE for rank in ranks)
        if finding := _stuck(view, graph, unseen, ranks, causes[ranks[0]], may_be_idle):
            findings.append(finding)
    return findings


def _single_out(view: View, graph: WaitGraph, unseen: UnseenWaits) -> set[int]:
    """The stacks decide. Ranks that all work are now and then in a sync or a wait, so one look proves little."""
    is_overdue = unseen.seconds >= view.thresholds.hang_after
    if unseen.measured or is_overdue or not unseen.waiting.keys().isdisjoint(graph.waits):
        return unseen.suspects
    return {rank for rank in unseen.suspects if activity_of(view, graph, rank) not in (BUSY, UNKNOWN)}


def _held_by_gpus(view: View, graph: WaitGraph, unseen: UnseenWaits, awaited: set[int]) -> dict[int, Activity]:
    """No host explains the stall. A GPU is blamed only if it is the only one left that could."""
    if view.from_dumps:
        return dict.fromkeys((rank for rank in graph.hung_devices if graph.waiting_for([rank])), DEVICE)
    held = set(unseen.on_device)
    if view.snapshot.lost:  # they may wait for a rank of that node
        return {}
    if failed := [rank for rank in held if view.ranks[rank].sticky_error]:
        return dict.fromkeys(failed, DEVICE)
    if held >= {state.rank for state in view.living} and not held & awaited:  # no rank differs
        return {}
    if not held:
        return dict.fromkeys(awaited, UNRECORDED)
    is_alone = len(held) == 1 and held <= unseen.measured & awaited and unseen.is_complete
    return dict.fromkeys(held if unseen.measured or held & awaited else (), DEVICE if is_alone else AWAITING_GPU)


def _stuck(
    view: View, graph: WaitGraph, unseen: UnseenWaits, ranks: list[int], cause: Activity, may_be_idle: bool
) -> Finding | None:
    """The finding for ranks that are all doing the same, once it has lasted long enough."""
    state = view.ranks[ranks[0]]
    is_on_gpu = cause in (DEVICE, AWAITING_GPU)
    behind = [] if is_on_gpu else sorted(unseen.waiting.keys() - set(ranks))  # their waits name nobody
    waiting = sorted({*graph.waiting_for([*ranks, *behind]), *behind} - set(ranks))
    direct = [rank for rank in waiting if rank in graph.waits and not graph.waits[rank].blockers.isdisjoint(ranks)]
    waited = view.longest_idle(direct) if direct else unseen.seconds
    if is_on_gpu and not view.from_dumps:
        waited = min(waited, *(unseen.on_device.get(rank, state.idle) for rank in ranks))
    gave_up = [rank for rank in waiting if graph.is_victim(rank)]
    awaited = graph.awaited_by(direct)
    if not is_on_gpu and cause is not IDLE:
        cause = _work_of(view, ranks, awaited, waited) or cause
    timeout = timeout_of(view, awaited)
    nears_timeout = timeout is not None and waited >= max(NEAR_TIMEOUT * timeout, LEAST_STALL_SECONDS)
    usual = _usual_seconds(view, ranks, waiting, awaited, waited)
    if cause is STOPPED:
        if state.stopped_for < STOPPED_SECONDS:
            return None
    elif not gave_up and not nears_timeout:
        patience = _patience(view, state.rank, cause, is_awaited=bool(waiting))
        if may_be_idle and not is_on_gpu and view.thresholds.stall_after is None:
            patience = max(patience, MAYBE_IDLE_SECONDS)
        if waited < patience or usual.is_kept or any(view.ranks[rank].inspected for rank in ranks):
            return None
    if cause is DEVICE and not gave_up and _may_work_through_its_queue(view, state, waited):
        cause = AWAITING_GPU
    if view.from_dumps:
        return _without_stacks(view, graph, ranks, cause, waiting, direct)
    sites = relevant_stacks(view, state.rank, cause)
    if cause is IDLE:  # it is at no line of the job's, so the one at which it is missed is shown
        sites = [(issued.rank, issued.call.frames) for issued in awaited[:1]]
    step = during_step(view, state.rank)
    if is_on_gpu and (unfinished := graph.oldest_unfinished(state.rank)):  # the host may be many steps further
        sites.insert(0, (state.rank, unfinished[0].call.frames))
        step = step_of(unfinished[0])
    rows = _stack_rows(view, ranks, "waits for its GPU" if cause is AWAITING_GPU else cause.name or "unknown")
    rows += _stack_rows(view, [rank for rank in behind if rank in unseen.on_device], "waits for its GPU")
    rows += _stack_rows(view, [rank for rank in behind if rank not in {*unseen.on_device, *graph.waits}], "waits")
    evidence = table(rows + op_rows(view, graph.awaited_by(waiting)))
    if unasked := [rank for rank in waiting if rank not in graph.waits and rank not in unseen.waiting]:
        evidence.append(f"Operation counts show that {plural(len(unasked), 'more rank')} cannot go on either.")
    evidence += _remarks(view, ranks, cause, sites, by_stacks=bool(behind) and not direct)
    if usual.seconds and not usual.is_kept:
        evidence.append(f"Earlier waits here ended within about {duration(usual.seconds)}.")
    if timeout and nears_timeout and not gave_up:
        evidence.append(f"The wait has lasted {duration(waited)}, and the group's timeout is {duration(timeout)}.")
    if gave_up:
        evidence.append(f"{subject(gave_up)} gave up waiting and ended; that is not the cause.")
    if cause in AT_WORK or (usual.is_kept and not gave_up):
        hung = False
    elif may_be_idle and not is_on_gpu:
        hung = False
        evidence.append("These ranks do not train, so this may be a server that waits for its next request.")
    elif is_on_gpu or not direct:
        is_proven = direct or unseen.measured or (behind and cause is not BUSY)
        hung = waited >= view.thresholds.hang_after and bool(is_proven)
    else:
        hung = graph.has_hung(ranks)
    doing = cause.doing if cause in (STEPPING, IDLE) else cause.doing + in_step(step)
    held = ""
    if direct and not unasked:
        held = f"; {_who_waits(graph, waiting, direct)}"
    elif direct:
        held = f"; {verb(waiting, 'waits', 'wait')} in {name_op(graph.waits[direct[0]].issued)}"
    elif behind:
        held = f"; {verb(waiting, 'waits', 'wait')}"
    finding = cause.finding(
        critical=cause is STOPPED or bool(gave_up) or hung,
        ranks=ranks,
        waiting_ranks=waiting,
        step=step,
        summary=f"{subject(ranks, 'is', 'are')} {doing}{held}.",
        evidence=evidence,
        where=where(*sites, *((rank, view.stack(rank)) for rank in ranks[1:3] if cause is not IDLE)),
        lost_share=len(waiting) / view.snapshot.world_size if cause is STEPPING and not gave_up else 1.0,
        seconds=max(waited, state.stopped_for),
    )
    finding.advice = advice_for(view, state.rank, cause)
    return finding


def _work_of(view: View, ranks: list[int], awaited: list[Issued], waited: float) -> Activity | None:
    if all(_is_stepping(view, rank, waited) for rank in ranks):
        return STEPPING
    if all(runs_its_model(view, rank, awaited) for rank in ranks):
        return RUNNING_MODEL
    return WRITING if all(is_writing(view, rank) for rank in ranks) else None


class _Usual(NamedTuple):
    seconds: float  # for which such a wait has lasted before; 0 if this is the first
    is_kept: bool


def _usual_seconds(view: View, ranks: list[int], waiting: list[int], awaited: list[Issued], waited: float) -> _Usual:
    if not view.habits:
        return _Usual(0.0, is_kept=False)
    wait = usual_wait(view, awaited)
    stops = {rank: usual_stop(view, rank, waiting, awaited) for rank in ranks}
    is_kept = is_within(waited, wait) or all(is_within(view.ranks[rank].idle, stops[rank]) for rank in ranks)
    return _Usual(max(wait, *stops.values()), is_kept)


def _may_work_through_its_queue(view: View, state: RankState, waited: float) -> bool:
    """Between two of the probe's events, many kernels look like one that hangs."""
    return not view.from_dumps and not state.sticky_error and waited < view.patience(LONG_KERNEL_SECONDS)


def _stack_rows(view: View, ranks: list[int], doing: str) -> list[tuple[str, str, str]]:
    parts = group_by(ranks, lambda rank: at(view.stack(rank)))
    return [(name_ranks(part), doing, _place(view, part[0])) for part in parts]


def _place(view: View, rank: int) -> str:
    idle = view.ranks[rank].idle
    place = "between calls" if view.ranks[rank].between_calls else at(view.stack(rank))
    return place + (f", for {duration(idle)}" if idle >= 1 else "")


def _remarks(view: View, ranks: list[int], cause: Activity, sites: list[Site], by_stacks: bool) -> list[str]:
    remarks = []
    if cause is INPUT:
        places = dict.fromkeys(at(frames) for _, frames in sites[:-1] if own_frames(frames))
        remarks += [f"Its DataLoader worker is at {place}." for place in list(places)[:3]]
    elif cause is SHARED_MEMORY:
        remarks.append("Its workers have nothing left to do, so the batch was lost on its way from one of them.")
        stacks = view.detail(ranks[0]).stacks
        if stacks and stacks.shared_memory_free is not None:
            remarks.append(f"/dev/shm has {size(stacks.shared_memory_free)} free now.")
    elif cause is IDLE and (raised := error_of(view.ranks[ranks[0]])):
        remarks.append(f"Its last call has just raised {raised}.")
    if error := view.ranks[ranks[0]].sticky_error:
        remarks.append(f"Its GPU has failed with {error}.")
    if by_stacks:
        remarks.append(
            f"No recorded operation shows which rank the others wait for, "
            f"but only {verb(ranks, 'is', 'are')} not waiting for a peer."
        )
    return remarks


def _is_stepping(view: View, rank: int, waited: float) -> bool:
    """It has ended a step well after the others began to wait, and the next one is not overdue."""
    state = view.ranks[rank]
    if state.step_age is None or state.ending or state.stopped_for:
        return False
    return state.step_age < min(waited / 2, view.stall_seconds(state.step_seconds))


def _patience(view: View, rank: int, cause: Activity, is_awaited: bool) -> float:
    """How long the others must have waited. Start-up has no pace yet, and is uneven by nature."""
    pace = view.pace_of(rank)
    has_no_pace_yet = not view.ranks[rank].steps and not view.history(rank)[_START_UP_OPERATIONS:]
    if has_no_pace_yet and any(state.steps > STALL_STEPS for state in view.living):  # the others' is not its role's
        pace = None
    if cause in AT_WORK:
        least = view.thresholds.hang_after
    elif view.thresholds.stall_after is not None:
        least = 0.0
    elif cause is not IDLE and may_be_saving(view, rank):
        least = SAVING_SECONDS
    elif cause is AWAITING_GPU and not is_awaited:
        least = LONG_KERNEL_SECONDS
    elif pace is not None:
        is_working = view.ranks[rank].idle < 1 or is_gpu_at_work(view.ranks[rank])
        least = WORKING_SECONDS if cause in (COMPILE, AWAITING_GPU) or is_working else 0.0
    elif any(frame.file.startswith("<frozen importlib") for frame in view.stack(rank)):
        least = IMPORT_SECONDS
    elif cause in (BLOCKED, GIL_HELD) and not view.is_asleep(rank):  # a sleep ends by itself, unlike a wait for a lock
        least = BLOCKED_AT_START_SECONDS
    else:
        least = START_UP_SECONDS
    return min(max(least, view.stall_seconds(pace)), view.thresholds.hang_after)


def _who_waits(graph: WaitGraph, waiting: list[int], direct: list[int]) -> str:
    """It names an operation only together with the ranks that are in it."""
    commonest = group_by(direct, lambda rank: name_op(graph.waits[rank].issued))[0]
    op = name_op(graph.waits[commonest[0]].issued)
    in_it = [rank for rank in waiting if rank in graph.waits and name_op(graph.waits[rank].issued) == op]
    others = len(waiting) - len(in_it)
    rest = f", and {plural(others, 'more rank')} elsewhere" if others else ""
    return f"{verb(in_it, 'waits', 'wait')} in {op}{rest}"


def _without_stacks(
    view: View, graph: WaitGraph, ranks: list[int], cause: Activity, waiting: list[int], direct: list[int]
) -> Finding:
    """The finding from flight-recorder dumps, which show only where such a rank last was."""
    last = [issued for rank in ranks for issued in graph.oldest_unfinished(rank)[:1] or view.history(rank)[-1:]]
    if cause is UNKNOWN:
        label = "last issued"
        doing = f"{subject(ranks, 'has', 'have')} not arrived"
    else:
        label = "stands at"
        doing = f"{subject(ranks, 'is', 'are')} {cause.doing}"
    rows = [(who, f"{label} {what}", place) for who, what, place in op_rows(view, last)]
    if without_entries := [rank for rank in ranks if not view.history(rank)]:
        rows.append((name_ranks(without_entries), "no operation in flight", ""))
    evidence = table(rows + op_rows(view, graph.awaited_by(direct)))
    if further := sorted(set(waiting) - set(direct)):
        evidence.append(f"{subject(further, 'waits', 'wait')} for those waiting ranks.")
    awaited = graph.waits[direct[0]].issued
    return (NOT_ARRIVED if cause is UNKNOWN else cause).finding(
        critical=False,
        ranks=ranks,
        waiting_ranks=waiting,
        summary=f"{doing}; {_who_waits(graph, waiting, direct)}.",
        evidence=evidence,
        where=where(*((issued.rank, issued.call.frames) for issued in (*last[:1], awaited))),
        lost_share=1.0,
    )


RULE = Rule(KIND, _find)
