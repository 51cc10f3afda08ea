"""Passes calls on to the ranks' worker handlers."""

from __future__ import annotations

import re

from aiohttp import web

from distobs.agent import control
from distobs.web.context import CONTEXT
from distobs.web.query import Query, bad, rank_in_path
from distobs.web.routes.script_pages import as_json


def _handler_call(request: web.Request) -> tuple[str, str, float]:
    name = request.match_info["name"]
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise bad("name", "a handler's name has up to 100 letters, digits, dots, dashes and underscores")
    if name == control.HANDLER:
        raise web.HTTPForbidden(text="distobs: this handler cannot be called by name; see /api/v1/knobs\n")
    default = max(60.0, request.app[CONTEXT].frontend.fetch_timeout)
    header = {"X-Distobs-Timeout": text} if (text := request.headers.get("X-Distobs-Timeout")) else {}
    timeout = Query(header, ("X-Distobs-Timeout",)).seconds("X-Distobs-Timeout", default, 3600)
    return name, request.rel_url.without_query_params("token").raw_query_string, timeout


async def one_handler(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    port = (request.get_extra_info("sockname") or (None, 0))[1]
    rank = (
        rank_in_path(request, context.job) if "rank" in request.match_info else context.frontend.worker_ports.get(port)
    )
    if rank is None:
        raise web.HTTPNotFound(text="distobs: name a rank, as in /ranks/0/handler/ping\n")
    name, query, timeout = _handler_call(request)
    answer = (await context.job.fan_out.handler(name, [rank], timeout, query, await request.read()))[rank]
    # The handler's output is the script's, and must not act as one of our pages.
    headers = {"Content-Type": answer.content_type, "Content-Security-Policy": "sandbox"}
    return web.Response(status=answer.status, body=answer.body, headers=headers)


async def all_handlers(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    name, query, timeout = _handler_call(request)
    answers = await job.fan_out.handler(name, list(range(job.roster.world_size)), timeout, query)
    return as_json([{"rank": rank, "status": answer.status, "text": answer.text} for rank, answer in answers.items()])
