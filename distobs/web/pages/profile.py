"""/profile: runs torch's profiler on each rank, and keeps the traces for download."""

from __future__ import annotations

import math

from aiohttp import web

from distobs.aggregator.overview import stands_still
from distobs.model.snapshot import RankState
from distobs.model.text import duration
from distobs.protocol.requests import CallHandler, States
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.query import rank_in_path
from distobs.web.responses import download

MAX_RANKS = 32
MAX_SECONDS = 60.0
_EXPORT_SECONDS = 60.0
_STATE_SECONDS = 2.0


async def profile(request: PageRequest) -> PageResult:
    job = request.job
    seconds = request.query.seconds("duration", 1.0, MAX_SECONDS)
    if job.profiles.is_profiling:
        raise web.HTTPTooManyRequests(text="distobs: a profile is being taken; try again when it is done.\n")
    job.profiles.is_profiling = True
    try:
        timeout = seconds * 1.2 + max(request.timeout, _EXPORT_SECONDS)
        before = await _states(request)
        gathered = await job.fan_out.ask(CallHandler("torch_profile", f"duration={seconds}"), request.ranks, timeout)
        after = await _states(request)
    finally:
        job.profiles.is_profiling = False
    taken = {rank: answer.body for rank, answer in sorted(gathered.result.items())}
    kept = job.profiles.keep(taken)
    too_large = Answer.failure("error", "the traces are too large to keep; ask for fewer ranks or seconds")
    failures = gathered.failures | {rank: too_large for rank in taken if rank not in kept}
    fresh = {}
    earlier = {}
    for rank, trace in sorted(job.profiles.traces.items()):
        listed = {"bytes": len(trace.content), "download": f"/ranks/{rank}/profile.json"}
        if rank in kept:
            fresh[rank] = listed | {"note": shortfall(trace.content, seconds, before.get(rank), after.get(rank))}
        else:
            earlier[rank] = listed | {"age": trace.age}
    data = {"duration": seconds, "ranks": fresh, "earlier": earlier}
    return PageResult("profile.html", data, request.ranks, failures)


async def _states(request: PageRequest) -> dict[int, RankState]:
    """Those of the last reports may be a second old, which is as long as a profile."""
    gathered = await request.job.fan_out.ask(States(), request.ranks, _STATE_SECONDS)
    return {state.rank: state for state in gathered.result}


def shortfall(trace: bytes, seconds: float, before: RankState | None, after: RankState | None) -> str:
    """Why the trace holds no whole step, and what to do. Empty if it may hold one."""
    ended = after.steps - before.steps if before and after and "steps" not in after.blind else None
    pace = after.step_seconds if after else None
    if b'"cpu_op"' not in trace:
        caught = "It caught no step: the rank called none of torch's operators."
    elif ended == 0:
        caught = "It caught no step: none ended in this time."
    elif ended == 1 or (pace and pace > seconds):
        caught = "It caught no whole step."
    else:
        return ""
    if after and after.steps and stands_still(after):
        return f"{caught} The rank has not moved for {duration(after.idle)}; its stack shows where it is."
    if not pace:
        return caught
    enough = max(math.ceil(2 * pace), math.ceil(seconds) + 1)  # two steps' time holds a whole one, wherever it begins
    if enough > MAX_SECONDS:
        return f"{caught} A step takes about {duration(pace)}, and a profile {MAX_SECONDS:g} s at the most."
    return f"{caught} A step takes about {duration(pace)}, so try {enough} seconds."


async def _download_trace(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    rank = rank_in_path(request, job)
    if rank not in job.profiles.traces:
        raise web.HTTPNotFound(text=f"distobs: no trace of rank {rank} is kept; take one at /profile\n")
    return download(job.profiles.traces[rank].content, "application/json", f"rank{rank}.pt.trace.json", job.run_id)


_MENU = MenuEntry(Heading.CONTROL, "Profile", "torch.profiler traces")
_PAGE = Page(
    "/profile", "Profile", profile, Level.PROFILE, _MENU, arguments=("duration",), most_ranks=MAX_RANKS, json_link=False
)
ROUTES = [_PAGE, Endpoint("/ranks/{rank}/profile.json", _download_trace, Level.READ, replaceable=True)]
