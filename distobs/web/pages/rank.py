"""/ranks/N/: one rank's state, findings, stack, last collectives and environment."""

from __future__ import annotations

import asyncio
import shlex

from aiohttp import web

from distobs.aggregator.overview import phase_shares
from distobs.model.frames.last_stacks import shown_stacks
from distobs.protocol.requests import RankEnvironment, ReadEnvironment
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint
from distobs.web.query import Query, fetch_timeout, rank_in_path
from distobs.web.responses import as_json, render
from distobs.web.views import rank_view


async def rank_page(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    query = Query(request.query, ("format", "ranks", "timeout"))
    rank = rank_in_path(request, job)
    timeout = fetch_timeout(request, query)
    assert rank is not None
    if query.choice("format", ("html", "json")) == "json":
        return as_json(job.verdict)
    snapshot, gathered = await asyncio.gather(
        job.detailed_snapshot(timeout, ranks=[rank]), job.fan_out.ask(ReadEnvironment(), [rank], timeout)
    )
    command, variables = gathered.result.get(rank, RankEnvironment([], {}))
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
        stacks=shown_stacks(snapshot, [rank]).get(rank),
        failure=gathered.failures.get(rank),
        command=shlex.join(command),
        variables=variables,
        rank_view=rank_view,
    )


ROUTES = [Endpoint(path, rank_page, Level.READ, replaceable=True) for path in ("/ranks/{rank}", "/ranks/{rank}/")]
