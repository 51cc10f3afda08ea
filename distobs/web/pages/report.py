"""/report: where the run's time has gone so far."""

from __future__ import annotations

from aiohttp import web

from distobs.model.runs.record import RunRecord
from distobs.runs.reporting import report_of
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.query import Query
from distobs.web.responses import as_json, download, render
from distobs.web.views.report_page import report_page, report_values


async def _record(request: web.Request) -> RunRecord:
    context = request.app[CONTEXT]
    if context.job.role.sees_whole_job:
        return await context.job.books.record()
    where = f"ask {context.aggregator_url}" if context.aggregator_url else "this agent is not connected to it"
    raise web.HTTPNotFound(text=f"distobs: only the aggregator has the run's report; {where}\n")


async def page(request: web.Request) -> web.Response:
    form = Query(request.query, ("format",)).choice("format", ("html", "json", "file"))
    if form == "html" and not request.app[CONTEXT].job.role.sees_whole_job:
        return render(request, "report_elsewhere.html", page="report")
    record = await _record(request)
    report = report_of(record, record.updated)
    if form == "json":
        return as_json(report)
    if form == "file":
        return download(report_page(record, report).encode(), "text/html", "report.html", record.run_id)
    return render(request, "report.html", page="report", **report_values(record, report))


async def document(request: web.Request) -> web.Response:
    form = Query(request.query, ("format",)).choice("format", ("json", "record"))
    record = await _record(request)
    return as_json(record if form == "record" else report_of(record, record.updated))


# The report has rank 0's masked command line and variables, as its own page does, and so that page's level.
ROUTES = [
    Endpoint(
        "/report",
        page,
        Level.READ,
        menu=MenuEntry(Heading.CAUSE, "Report", "where the run's time has gone"),
        replaceable=True,
    ),
    Endpoint("/api/v1/report", document, Level.READ),
]
