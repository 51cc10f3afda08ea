"""Passes calls on to the ranks' worker handlers."""

from __future__ import annotations

import re

from aiohttp import web

from distobs.protocol import control
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint
from distobs.web.query import Query, bad, rank_in_path
from distobs.web.responses import as_json

_ACTING_HANDLERS = ("torch_profile", "distobs_profile", "fr_dump_file", "torchcomms_fr_dump_file")


def acts_on_ranks(request: web.Request) -> bool:
    """Profiling slows a rank, native stacks pause it and a dump writes files, by whichever route they are asked for."""
    name = request.match_info.get("name") or request.path.rpartition("/")[2]
    if name == "pyspy_dump":
        return any(value not in ("0", "false", "") for value in request.query.getall("native", ()))
    return name in _ACTING_HANDLERS


async def _call(request: web.Request, ranks: list[int], with_body: bool) -> dict[int, Answer]:
    context = request.app[CONTEXT]
    name = request.match_info["name"]
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise bad("name", "a handler's name has up to 100 letters, digits, dots, dashes and underscores")
    if name == control.HANDLER:
        raise web.HTTPForbidden(text="distobs: this handler cannot be called by name; see /api/v1/knobs\n")
    default = max(60.0, context.frontend.fetch_timeout)
    text = request.headers.get("X-Distobs-Timeout")
    header = Query({"X-Distobs-Timeout": text} if text else {}, ("X-Distobs-Timeout",))
    timeout = header.seconds("X-Distobs-Timeout", default, 3600)
    query = request.rel_url.without_query_params("token").raw_query_string
    return await context.job.fan_out.handler(name, ranks, timeout, query, await request.read() if with_body else b"")


async def one_handler(request: web.Request) -> web.Response:
    context = request.app[CONTEXT]
    rank = rank_in_path(request, context.job)
    if rank is None:
        port = (request.get_extra_info("sockname") or (None, 0))[1]
        rank = context.frontend.worker_ports.get(port)
    if rank is None:
        raise web.HTTPNotFound(text="distobs: name a rank, as in /ranks/0/handler/ping\n")
    answer = (await _call(request, [rank], with_body=True))[rank]
    # The handler's output is the script's, and must not act as one of our pages.
    headers = {"Content-Type": answer.content_type, "Content-Security-Policy": "sandbox"}
    return web.Response(status=answer.status, body=answer.body, headers=headers)


async def all_handlers(request: web.Request) -> web.Response:
    answers = await _call(request, list(range(request.app[CONTEXT].job.roster.world_size)), with_body=False)
    return as_json([{"rank": rank, "status": answer.status, "text": answer.text} for rank, answer in answers.items()])


ROUTES = [
    Endpoint("/handler/{name}", one_handler, Level.CALL, methods=("GET", "POST"), per_rank=True, acts=acts_on_ranks),
    Endpoint("/api/v1/handler/{name}", all_handlers, Level.CALL, methods=("GET", "POST"), acts=acts_on_ranks),
]
