"""Every path that no other route has, and the pages of the script's DebugHandlers, which run in a process apart."""

from __future__ import annotations

import json
from typing import NamedTuple

import aiohttp
from aiohttp import web

from distobs.web import rendering
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import NAVIGATION, Endpoint, Navigation
from distobs.web.routes.handlers import acts_on_ranks


class ScriptReply(NamedTuple):
    status: int
    content_type: str
    body: bytes


async def ask_host(socket: str, target: str, seconds: float, navigation: Navigation | None = None) -> ScriptReply:
    timeout = aiohttp.ClientTimeout(sock_read=3 * seconds + 10)
    headers = {rendering.NAVIGATION_HEADER: json.dumps(navigation or {})}
    async with (
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket), timeout=timeout) as client,
        client.get(f"http://localhost{target}", headers=headers) as reply,
    ):
        return ScriptReply(reply.status, reply.headers.get("Content-Type", "text/html"), await reply.read())


def serves(request: web.Request) -> bool:
    """Whether the script has a page at this path. The API's paths are not its to take."""
    return request.path in request.app[CONTEXT].frontend.routes and not request.path.startswith("/api/v1/")


async def _forward(request: web.Request) -> web.Response:
    frontend = request.app[CONTEXT].frontend
    target = request.rel_url.without_query_params("token").raw_path_qs
    try:
        reply = await ask_host(str(frontend.socket), target, frontend.fetch_timeout, request.app[NAVIGATION])
    except (aiohttp.ClientError, OSError, TimeoutError) as error:
        text = f"distobs: the script's own handlers do not answer ({type(error).__name__})\n"
        raise web.HTTPBadGateway(text=text) from None
    return web.Response(status=reply.status, body=reply.body, headers={"Content-Type": reply.content_type})


async def _no_icon(request: web.Request) -> web.Response:
    """A browser asks for an icon when it shows JSON or metrics, and would log a 404 as an error."""
    return web.Response(status=204)


async def _not_found(request: web.Request) -> web.Response:
    raise web.HTTPNotFound(text="distobs: there is no such page; / lists them\n")


# It stands in for a replaceable route at whose path the script has a page.
PAGE = Endpoint("/{rest:.*}", _forward, Level.READ, acts=acts_on_ranks)
ROUTES = [
    Endpoint("/favicon.ico", _no_icon, Level.READ, replaceable=True),
    Endpoint("/{rest:.*}", _not_found, Level.READ, replaceable=True),
]
