"""The JSON API and the probes."""

from __future__ import annotations

from aiohttp import web

from distobs.aggregator.incidents import saving
from distobs.aggregator.overview import live_overview
from distobs.diagnosis import diagnose
from distobs.model.snapshot import RankState
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint
from distobs.web.query import Query
from distobs.web.responses import as_json, download


async def healthz(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def readyz(request: web.Request) -> web.Response:
    """Ready means that there is something to serve. A hung job is ready: that is when it is needed."""
    job = request.app[CONTEXT].job
    if not job.role.is_ready(job.roster):
        return web.Response(text="no rank has reported yet\n", status=503)
    return web.Response(text="ok\n")


async def diagnosis(request: web.Request) -> web.Response:
    Query(request.query, ("format",)).choice("format", ("json",))
    return as_json(request.app[CONTEXT].job.verdict)


async def overview(request: web.Request) -> web.Response:
    Query(request.query, ("format",)).choice("format", ("json",))
    job = request.app[CONTEXT].job
    return as_json(live_overview(job, job.snapshot()))


def _describe(state: RankState) -> dict[str, object]:
    ending = state.ending if not state.alive else None
    living = "stopped" if state.stopped_for else "running"
    return {
        "rank": state.rank,
        "up": state.alive,
        "state": "ended" if ending else living,
        "host": state.host,
        "pid": state.pid,
        "steps": state.steps,
        "step_seconds": state.step_seconds,
        "phase": state.phase,
        "idle_seconds": state.idle,
        "between_calls": state.between_calls,
        "loss": state.loss,
        "step_loss": state.work.loss if state.work else None,
        "resident_memory_bytes": state.rss,
        "exit_code": ending.code if ending else None,
        "signal": ending.signal if ending else None,
        "sources_off": {source: state.why_off(source) for source in state.blind},
    }


async def ranks(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    query = Query(request.query, ("format", "ranks"))
    query.choice("format", ("json",))
    snapshot = job.snapshot()
    lost = {rank for node in snapshot.lost for rank in node.ranks}
    listed = []
    for rank in query.ranks(job) or job.all_ranks:
        if rank in snapshot.ranks:
            listed.append(_describe(snapshot.ranks[rank]))
        else:
            listed.append({"rank": rank, "up": False, "state": "unreachable" if rank in lost else "missing"})
    return as_json(
        {"run_id": job.run_id, "world_size": snapshot.world_size, "attempt": snapshot.attempt, "ranks": listed}
    )


async def incident(request: web.Request) -> web.Response:
    Query(request.query, ())
    context = request.app[CONTEXT]
    snapshot = await context.job.detailed_snapshot(5.0)
    context.watch.add_memory(snapshot)
    content = await saving.gather(context.job, snapshot, diagnose(snapshot))
    context.job.count_dump("incident", len(content))
    return download(content, "application/zip", "incident.zip")


ROUTES = [
    Endpoint("/healthz", healthz, Level.PROBE, quota=None, traced=False),
    Endpoint("/readyz", readyz, Level.PROBE, quota=None, traced=False),
    Endpoint("/api/v1/diagnosis", diagnosis, Level.READ),
    Endpoint("/api/v1/overview", overview, Level.READ, polled=True),
    Endpoint("/api/v1/ranks", ranks, Level.READ),
    Endpoint("/api/v1/incident", incident, Level.READ, quota="bundles"),
]
