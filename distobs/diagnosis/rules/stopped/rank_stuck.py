"""rank_stuck: others wait for it. The cause is what it is doing, by its stack and the kernel's view of it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from distobs.diagnosis.analysis.idle_servers import Idleness, idle_servers
from distobs.diagnosis.analysis.view import Issued, View, group_by
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import (
    Site,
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
from distobs.model.findings import Finding
from distobs.model.frames.origin import library_path
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frame, Stacks
from distobs.model.text import duration, plural


@dataclass(frozen=True, eq=False)
class Activity(Cause):
    """What a rank that makes no progress is doing."""

    doing: str  # follows "Rank 2 is "


KIND = Kind("rank_stuck", "a rank is stuck", Category.STOPPED, order=50)
STOPPED = Activity(
    KIND,
    "stopped",
    "Resume it with `kill -CONT PID`, and find out what sent the signal.",
    doing="stopped by a signal or a debugger",
)
GIL_HELD = Activity(
    KIND,
    "gil_held",
    "Look at the native code that this line calls; /pyspy_dump?native=1 shows its stack.",
    doing="in a call that keeps the GIL",
)
BUSY = Activity(
    KIND,
    "busy",
    "If this is evaluation or a checkpoint, it will pass. If not, look for a loop that never ends.",
    doing="busy with other work",
)
STEPPING = Activity(
    KIND,
    "busy",
    "If the others are meant to wait for it, it will pass. If not, find out why its loop is longer.",
    doing="still taking steps",
)
INPUT = Activity(
    KIND,
    "input",
    "Look at the data source. Forked workers inherit held locks: try multiprocessing_context='spawn'.",
    doing="waiting for input",
)
IO = Activity(
    KIND,
    "io",
    "If this is a checkpoint, it will pass. If not, check the file system or the server, and set a timeout.",
    doing="waiting for a file or the network",
)
BLOCKED = Activity(
    KIND,
    "blocked",
    "Find out what should wake it: another thread or process may have died, or may wait for this one.",
    doing="asleep or blocked on a lock",
)
COMPILE = Activity(
    KIND,
    "compile",
    "It will pass. To share the work, give the ranks the same shapes and a common compile cache.",
    doing="compiling",
)
DEVICE = Activity(
    KIND,
    "device",
    "Check that GPU (nvidia-smi, Xid errors in dmesg), and the kernels launched just before this operation.",
    doing="held up by the GPU",
)
UNKNOWN = Activity(KIND, None, "Its stack could not be read; see /stacks for the reason.", doing="making no progress")
NOT_ARRIVED = Cause(KIND, None, "Look at its log, and at what the script does after its last operation.")

STOPPED_SECONDS = 2.0
BLOCKED_AT_START_SECONDS = 5.0
WORKING_SECONDS = 7.0
START_UP_SECONDS = 15.0
IMPORT_SECONDS = 120.0  # some launchers start the other ranks only when the first is ready to join
BUSY_CPU_SHARE = 0.15
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|output_graph|symbolic_convert)|_inductor/(compile_fx|codecache|async_compile)"
    r"|_functorch/_aot_autograd/(graph_compile|graph_capture))|/triton/(compiler|runtime/autotuner)"
)
_CHECKPOINTING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)")
# Top-level names of libraries. A folder of the user's may be called the same.
_STORAGE = set("boto boto3 botocore fsspec http s3fs safetensors shutil socket ssl urllib urllib3".split())
_COORDINATION = set("asyncio concurrent multiprocessing queue subprocess threading".split())


def activity(stacks: Stacks | None, *, moving: bool = False, loading: bool = False, gil_held: bool = False) -> Activity:
    """What the training thread is doing. `moving`: the probe sees it work. `loading`: it is in its DataLoader."""
    frames = stacks.training_frames if stacks else ()
    if any(_COMPILER.search(frame.file) and frame.function != "<module>" for frame in frames):
        return COMPILE
    if moving:
        return BUSY
    if loading:
        return INPUT
    if stacks is None or stacks.source == "crash":
        return UNKNOWN
    if gil_held:
        return GIL_HELD
    if any(_library_of(frame) in _STORAGE or _CHECKPOINTING.search(frame.file) for frame in frames[:8]):
        return IO
    if (stacks.cpu or 0) >= BUSY_CPU_SHARE:
        return BUSY
    if stacks.in_io and not any(_library_of(frame) in _COORDINATION for frame in frames[:3]):
        return IO
    return BLOCKED if frames or stacks.cpu is not None else UNKNOWN


def activity_of(view: View, rank: int) -> Activity:
    state = view.ranks[rank]
    if state.stopped_for:
        return STOPPED
    moving = state.idle < 1 and state.ending is None
    loading = state.phase == "input"
    return activity(view.detail(rank).stacks, moving=moving, loading=loading, gil_held=view.is_gil_held(rank))


def _library_of(frame: Frame) -> str:
    return library_path(frame.file).partition("/")[0].removesuffix(".py")


def relevant_stacks(view: View, rank: int, cause: Activity) -> list[Site]:
    """The training thread's stack, after those of whatever holds it up."""
    helpers = []
    if cause is INPUT:
        helpers = view.threads(rank, "loader")
    elif cause is GIL_HELD:
        helpers = [thread for thread in view.threads(rank, "other") if thread.holds_gil]
    return [*((rank, thread.frames) for thread in helpers), (rank, view.stack(rank))]


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    stopped = {rank for rank, state in view.ranks.items() if state.stopped_for >= STOPPED_SECONDS}
    if len(stopped) == view.snapshot.world_size:  # the scheduler has suspended the job
        return []
    devices = {rank for rank in graph.hung_devices if graph.waiting_for([rank])}
    servers = idle_servers(view, graph)
    awaited = {rank for rank in graph.roots() if rank in view.ranks and servers.get(rank) != Idleness.SHOWN}
    suspects = devices | awaited
    # A rank that still moves may only be working until a stuck one needs it.
    culprits = stopped or {rank for rank in suspects if view.ranks[rank].idle >= 1} or suspects
    causes = {rank: DEVICE if rank in devices and not stopped else activity_of(view, rank) for rank in culprits}
    findings = []
    for ranks in group_by(culprits, causes.__getitem__):
        may_be_idle = all(servers.get(rank) == Idleness.POSSIBLE for rank in ranks)
        if finding := _stuck(view, graph, ranks, causes[ranks[0]], may_be_idle):
            findings.append(finding)
    return findings


def _stuck(view: View, graph: WaitGraph, ranks: list[int], cause: Activity, may_be_idle: bool) -> Finding | None:
    """The finding for ranks that are all doing the same, once it has lasted long enough."""
    state = view.ranks[ranks[0]]
    waiting = graph.waiting_for(ranks)
    direct = [rank for rank in waiting if rank in graph.waits and not graph.waits[rank].blockers.isdisjoint(ranks)]
    waited = view.longest_idle(direct)
    gave_up = [rank for rank in waiting if graph.is_victim(rank)]
    if cause is not DEVICE and all(_is_stepping(view, rank, waited) for rank in ranks):
        cause = STEPPING
    if cause is STOPPED:
        if state.stopped_for < STOPPED_SECONDS:
            return None
    elif not gave_up and waited < _patience(view, state.rank, cause):
        return None
    if view.from_dumps:
        return _without_stacks(view, graph, ranks, cause, waiting, graph.waits[direct[0]].issued)
    sites = relevant_stacks(view, state.rank, cause)
    if cause is DEVICE:
        sites = [(state.rank, issued.call.frames) for issued in graph.oldest_unfinished(state.rank)[:1]] + sites
    rows = []
    for part in group_by(ranks, lambda rank: at(view.stack(rank))):
        place = f"{at(view.stack(part[0]))}, for {duration(view.ranks[part[0]].idle)}"
        rows.append((name_ranks(part), cause.name or "unknown", place))
    evidence = table(rows + op_rows(view, graph.awaited_by(waiting)))
    if unasked := [rank for rank in waiting if rank not in graph.waits]:
        evidence.append(f"By their counts of operations, {plural(len(unasked), 'more rank')} cannot go on either.")
    if cause is INPUT:
        places = dict.fromkeys(at(frames) for _, frames in sites[:-1] if own_frames(frames))
        evidence += [f"Its DataLoader worker is at {place}." for place in list(places)[:3]]
    if gave_up:
        evidence.append(f"{subject(gave_up)} gave up waiting and ended; that is not the cause.")
    if cause is DEVICE:
        hung = waited >= view.thresholds.hang_after
    elif may_be_idle:
        hung = False
        evidence.append("These ranks do not train, so this may be a server that waits for its next request.")
    else:
        hung = graph.has_hung(ranks)
    step = during_step(view, state.rank)
    doing = cause.doing if cause is STEPPING else cause.doing + in_step(step)
    held = f"; {verb(waiting, 'waits', 'wait')} in {name_op(graph.waits[direct[0]].issued)}" if direct else ""
    finding = cause.finding(
        critical=cause is STOPPED or bool(gave_up) or hung,
        ranks=ranks,
        waiting_ranks=waiting,
        step=step,
        summary=f"{subject(ranks, 'is', 'are')} {doing}{held}.",
        evidence=evidence,
        where=where(*sites, *((rank, view.stack(rank)) for rank in ranks[1:3])),
        lost_share=len(waiting) / view.snapshot.world_size if cause is STEPPING and not gave_up else 1.0,
        seconds=max(waited, state.stopped_for),
    )
    finding.advice = finding.advice.replace("PID", str(state.pid))
    return finding


def _is_stepping(view: View, rank: int, waited: float) -> bool:
    """It has ended a step well after the others began to wait, and the next one is not overdue."""
    state = view.ranks[rank]
    if state.step_age is None or state.ending or state.stopped_for:
        return False
    return state.step_age < min(waited / 2, view.stall_seconds(state.step_seconds))


def _patience(view: View, rank: int, cause: Activity) -> float:
    """How long the others must have waited. Start-up has no pace yet, and is uneven by nature."""
    pace = view.pace_of(rank)
    if view.thresholds.stall_after is not None:
        least = 0.0
    elif pace is not None:
        least = WORKING_SECONDS if cause is COMPILE or view.ranks[rank].idle < 1 else 0.0
    elif any(frame.file.startswith("<frozen importlib") for frame in view.stack(rank)):
        least = IMPORT_SECONDS
    elif cause in (BLOCKED, GIL_HELD) and not view.is_asleep(rank):  # a sleep ends by itself, unlike a wait for a lock
        least = BLOCKED_AT_START_SECONDS
    else:
        least = START_UP_SECONDS
    return min(max(least, view.stall_seconds(pace)), view.thresholds.hang_after)


def _without_stacks(
    view: View, graph: WaitGraph, ranks: list[int], cause: Activity, waiting: list[int], awaited: Issued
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
    return (NOT_ARRIVED if cause is UNKNOWN else cause).finding(
        critical=False,
        ranks=ranks,
        waiting_ranks=waiting,
        summary=f"{doing}; {verb(waiting, 'waits', 'wait')} in {name_op(awaited)}.",
        evidence=table(rows + op_rows(view, graph.awaited_by(waiting))),
        where=where(*((issued.rank, issued.call.frames) for issued in (*last[:1], awaited))),
        lost_share=1.0,
    )


RULE = Rule(KIND, _find)
