"""/profile: runs torch's profiler on each rank, and keeps the traces for download."""

from __future__ import annotations

from aiohttp import web

from distobs.protocol.requests import CallHandler
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.query import rank_in_path
from distobs.web.responses import download

MAX_RANKS = 32
MAX_SECONDS = 60.0
MAX_KEPT_BYTES = 256 << 20
_EXPORT_SECONDS = 60.0


async def profile(request: PageRequest) -> PageResult:
    job = request.job
    seconds = request.query.seconds("duration", 1.0, MAX_SECONDS)
    if job.profiles.is_profiling:
        raise web.HTTPTooManyRequests(text="distobs: a profile is being taken; try again when it is done.\n")
    job.profiles.is_profiling = True
    try:
        timeout = seconds * 1.2 + max(request.timeout, _EXPORT_SECONDS)
        gathered = await job.fan_out.ask(CallHandler("torch_profile", f"duration={seconds}"), request.ranks, timeout)
    finally:
        job.profiles.is_profiling = False
    job.profiles.clear_traces()
    traces = job.profiles.traces
    failures = dict(gathered.failures)
    for rank, answer in sorted(gathered.result.items()):
        if sum(map(len, traces.values())) + len(answer.body) > MAX_KEPT_BYTES:
            failures[rank] = Answer.failure("error", "the traces are too large to keep; ask for fewer ranks or seconds")
        else:
            traces[rank] = answer.body
    listed = {rank: {"bytes": len(trace), "download": f"/ranks/{rank}/profile.json"} for rank, trace in traces.items()}
    return PageResult("profile.html", {"duration": seconds, "ranks": listed}, request.ranks, failures)


async def _download_trace(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    rank = rank_in_path(request, job)
    if rank not in job.profiles.traces:
        raise web.HTTPNotFound(text=f"distobs: no trace of rank {rank} is kept; take one at /profile\n")
    return download(job.profiles.traces[rank], "application/json", f"rank{rank}.pt.trace.json", job.run_id)


_MENU = MenuEntry(Heading.CONTROL, "Profile", "torch.profiler traces")
_PAGE = Page(
    "/profile", "Profile", profile, Level.PROFILE, _MENU, arguments=("duration",), most_ranks=MAX_RANKS, json_link=False
)
ROUTES = [_PAGE, Endpoint("/ranks/{rank}/profile.json", _download_trace, Level.READ, replaceable=True)]
