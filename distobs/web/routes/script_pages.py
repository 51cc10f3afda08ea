"""Serves the pages, for the job or for one rank: our own, and those of the script's DebugHandlers."""

from __future__ import annotations

from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from distobs.aggregator.overview import caveats
from distobs.web import access, rendering
from distobs.web.context import CONTEXT
from distobs.web.pages import PAGES
from distobs.web.pages.page import Asking, Page
from distobs.web.query import Query, bad, rank_in_path

MAX_TIMEOUT_SECONDS = 300.0
_POLICY = (
    f"default-src 'none'; script-src {rendering.SCRIPT_SOURCE}; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_COMMON = ("format", "ranks", "timeout")


def as_json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


def render(request: web.Request, template: str, **values: Any) -> web.Response:
    context = request.app[CONTEXT]
    # Links are relative, so that the pages work under a path prefix.
    root = "../" * (request.path.count("/") - 1) or "./"
    frame = {
        "root": root,
        "href": lambda rank: f"{root}ranks/{rank}/",
        "url": request.rel_url.without_query_params("token"),
        "job": context.job,
        "caveats": caveats(context.job),
        "own_links": context.frontend.links,
        "aggregator": context.aggregator_url,
    }
    text = rendering.own_templates().get_template(template).render(frame | values)
    return web.Response(text=text, content_type="text/html", headers={"Content-Security-Policy": _POLICY})


def fetch_timeout(request: web.Request, query: Query) -> float:
    return query.seconds("timeout", request.app[CONTEXT].frontend.fetch_timeout, MAX_TIMEOUT_SECONDS)


async def no_icon(request: web.Request) -> web.Response:
    """A browser asks for one when it shows JSON or metrics, and would log a 404 as an error."""
    return web.Response(status=204)


async def page(name: str, request: web.Request, always_json: bool = False) -> web.Response:
    return await show(name, PAGES[name], request, always_json)


async def show(name: str, shown: Page, request: web.Request, always_json: bool = False) -> web.Response:
    job, query = request.app[CONTEXT].job, Query(request.query, (*_COMMON, *shown.arguments))
    wants_json = query.choice("format", ("html", "json")) == "json" or always_json
    rank, chosen = rank_in_path(request, job), query.ranks(job)
    if chosen and (shown.most_ranks or 1) > 1 and len(chosen) > (shown.most_ranks or 0):
        raise bad("ranks", f"this page shows at most {shown.most_ranks} ranks at a time")
    ranks = [rank] if rank is not None else chosen or job.all_ranks
    may_act = shown.may_dump and access.allows(request, access.Level.PROFILE)
    result = await shown.build(Asking(job, ranks[: shown.most_ranks], query, fetch_timeout(request, query), may_act))
    left_out = len(ranks) - len(result.asked) if shown.most_ranks != 1 else 0
    if wants_json:
        return as_json({"run_id": job.run_id, "left_out": left_out, **result.document()})
    values = {"page": name, "title": shown.title, "rank": rank, "result": result, "data": result.data}
    return render(request, result.template, left_out=left_out, **values, **result.shown)


async def trace_download(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    rank = rank_in_path(request, job)
    if rank not in job.profiles.traces:
        raise web.HTTPNotFound(text=f"distobs: no trace of rank {rank} is kept; take one at /profile\n")
    headers = {"Content-Disposition": f'attachment; filename="rank{rank}.pt.trace.json"'}
    return web.Response(body=job.profiles.traces[rank], content_type="application/json", headers=headers)


async def own_page(request: web.Request) -> web.Response:
    """A page of one of the script's own DebugHandlers, which run in a process of their own."""
    frontend = request.app[CONTEXT].frontend
    target = request.rel_url.without_query_params("token")
    try:
        status, content_type, body = await ask_host(str(frontend.socket), target.raw_path_qs, frontend.fetch_timeout)
    except (aiohttp.ClientError, OSError, TimeoutError) as error:
        raise web.HTTPBadGateway(
            text=f"distobs: the script's own handlers do not answer ({type(error).__name__})\n"
        ) from None
    return web.Response(status=status, body=body, headers={"Content-Type": content_type})


async def ask_host(socket: str, target: str, seconds: float) -> tuple[int, str, bytes]:
    timeout = aiohttp.ClientTimeout(sock_read=3 * seconds + 10)
    async with (
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket), timeout=timeout) as client,
        client.get(f"http://localhost{target}") as reply,
    ):
        return reply.status, reply.headers.get("Content-Type", "text/html"), await reply.read()
