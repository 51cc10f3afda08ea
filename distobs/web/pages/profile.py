"""/profile: runs torch's profiler on each rank, and keeps the traces for download."""

from __future__ import annotations

from aiohttp import web

from distobs.protocol.wire import Answer
from distobs.web.pages.page import Asking, Result, split

MAX_RANKS = 32
MAX_SECONDS = 60.0
MAX_KEPT_BYTES = 256 << 20
_EXPORT_SECONDS = 60.0


async def profile(asking: Asking) -> Result:
    seconds, job = asking.query.seconds("duration", 1.0, MAX_SECONDS), asking.job
    if job.profiles.is_profiling:
        raise web.HTTPTooManyRequests(text="distobs: a profile is being taken; try again when it is done.\n")
    job.profiles.is_profiling = True
    try:
        timeout = seconds * 1.2 + max(asking.timeout, _EXPORT_SECONDS)
        good, failures = split(await job.fan_out.handler("torch_profile", asking.ranks, timeout, f"duration={seconds}"))
    finally:
        job.profiles.is_profiling = False
    job.profiles.make_room()
    traces = job.profiles.traces
    for rank, answer in good.items():
        if sum(map(len, traces.values())) + len(answer.body) > MAX_KEPT_BYTES:
            failures[rank] = Answer.failure("error", "the traces are too large to keep; ask for fewer ranks or seconds")
        else:
            traces[rank] = answer.body
    listed = {rank: {"bytes": len(trace), "download": f"/ranks/{rank}/profile.json"} for rank, trace in traces.items()}
    return Result("profile.html", {"duration": seconds, "ranks": listed}, str, asking.ranks, failures)
