"""The overview, and the page of one rank."""

from __future__ import annotations

import asyncio
import shlex

from aiohttp import web

from distobs.aggregator.overview import live_overview, phase_shares
from distobs.web.context import CONTEXT
from distobs.web.query import Query, rank_in_path
from distobs.web.routes.script_pages import as_json, fetch_timeout, render
from distobs.web.views import rank_view
from distobs.web.views.charts import charts
from distobs.web.views.figures import FIGURES
from distobs.web.views.rank_map import rank_map

REFRESH_SECONDS = 2
RANKS_PER_SECOND = 1024  # the page of a larger job refreshes less often: the aggregator shares a node with rank 0


async def home(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    job, query = context.job, Query(request.query, ("format", "ranks", "figure"))
    figure, only = query.choice("figure", ("state", *FIGURES)), query.ranks(job)
    if query.choice("format", ("html", "json")) == "json":
        return as_json(job.verdict)
    snapshot = job.snapshot()
    overview = live_overview(job, snapshot)
    return render(
        request,
        "home.html",
        page="",
        refresh=min(30, max(REFRESH_SECONDS, len(snapshot.ranks) // RANKS_PER_SECOND)),
        verdict=job.verdict,
        overview=overview,
        snapshot=snapshot,
        map=rank_map(overview, snapshot, figure, only),
        only=only,
        figures=FIGURES,
        charts=charts(overview, snapshot),
        incidents=list(reversed(context.watch.saved)),
        rank_view=rank_view,
    )


async def rank_page(request: web.Request) -> web.Response:
    job, query = request.app[CONTEXT].job, Query(request.query, ("format", "ranks", "timeout"))
    rank, timeout = rank_in_path(request, job), fetch_timeout(request, query)
    assert rank is not None
    if query.choice("format", ("html", "json")) == "json":
        return as_json(job.verdict)
    snapshot, fetched = await asyncio.gather(
        job.detailed_snapshot(timeout, ranks=[rank]), job.fan_out.fetch("environment", [rank], timeout)
    )
    command, variables = next((result[rank] for result in fetched.results if rank in result), ([], {}))
    return render(
        request,
        "rank.html",
        page="",
        rank=rank,
        verdict=job.verdict,
        findings=[each for each in job.verdict.findings if rank in each.ranks or rank in each.waiting_ranks],
        state=snapshot.ranks.get(rank),
        shares=phase_shares([snapshot.ranks[rank]]) if rank in snapshot.ranks else {},
        detail=snapshot.details.get(rank),
        failure=fetched.failures.get(rank),
        command=shlex.join(command),
        variables=variables,
        rank_view=rank_view,
    )
