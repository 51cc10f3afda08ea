"""/: the overview."""

from __future__ import annotations

from aiohttp import web

from distobs.aggregator.overview import live_overview
from distobs.diagnosis.rules import kind_of
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint
from distobs.web.pages.page import refresh_seconds
from distobs.web.query import Query
from distobs.web.responses import as_json, render
from distobs.web.views import rank_view
from distobs.web.views.charts import charts
from distobs.web.views.figures import FIGURES
from distobs.web.views.rank_map import rank_map


async def home(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    job = context.job
    query = Query(request.query, ("format", "ranks", "figure"))
    figure = query.choice("figure", ("state", *FIGURES))
    only = query.ranks(job)
    if query.choice("format", ("html", "json")) == "json":
        return as_json(job.verdict)
    snapshot = job.snapshot()
    overview = live_overview(job, snapshot)
    return render(
        request,
        "home.html",
        page="",
        refresh=refresh_seconds(len(snapshot.ranks)),
        verdict=job.verdict,
        overview=overview,
        snapshot=snapshot,
        map=rank_map(overview, snapshot, figure, only),
        only=only,
        figures=FIGURES,
        charts=charts(overview, snapshot),
        incidents=list(reversed(context.watch.saved)),
        rank_view=rank_view,
        kind_of=kind_of,
    )


ROUTES = [Endpoint("/", home, Level.READ, replaceable=True)]
