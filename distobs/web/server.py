"""The routes with their access levels, and the sockets that they are served on."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
from functools import partial
from pathlib import Path

from aiohttp import web

from distobs.config import SettingError
from distobs.export import request_spans
from distobs.export.otlp import exporter
from distobs.host import storage, tls
from distobs.host.log import hint, log
from distobs.model.secrets import mask_text
from distobs.protocol.wire import LINK_ROUTE
from distobs.web import access
from distobs.web.access import Level
from distobs.web.client_limits import Clients
from distobs.web.context import CONTEXT, Context, Handler
from distobs.web.pages import PAGES, incidents, overview, timeline
from distobs.web.routes import api, handlers, link, metrics
from distobs.web.routes import knobs as control
from distobs.web.routes import script_pages as pages

MAX_BODY_BYTES = 1 << 20
TLS_READ_SECONDS = 10.0
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "Cache-Control": "no-store"}
_QUIET = logging.NullHandler()
_POLLED = ("/api/v1/overview", "/api/v1/status")
_KINDS = {Level.METRICS: "scrapes", Level.CONTROL: "commands", Level.LINK: "links"}
_ACTING_HANDLERS = ("torch_profile", "distobs_profile", "fr_dump_file", "torchcomms_fr_dump_file")
_BUNDLES = (api.incident, incidents.one)

ROUTES: dict[str, tuple[Level, Handler]] = {
    "/healthz": (Level.PROBE, api.healthz),
    "/readyz": (Level.PROBE, api.readyz),
    "/metrics": (Level.METRICS, metrics.metrics),
    "/node/metrics": (Level.METRICS, metrics.node_metrics),
    "/ranks/{rank}/metrics": (Level.METRICS, metrics.metrics),
    "/sd": (Level.METRICS, metrics.service_discovery),
    "/": (Level.READ, overview.home),
    "/ranks/{rank}": (Level.READ, overview.rank_page),
    "/ranks/{rank}/": (Level.READ, overview.rank_page),
    "/favicon.ico": (Level.READ, pages.no_icon),
    "/incidents": (Level.READ, incidents.listing),
    "/incidents/{name}": (Level.READ, incidents.one),
    "/timeline": (Level.READ, timeline.timeline),
    "/ranks/{rank}/timeline": (Level.READ, timeline.timeline),
    "/ranks/{rank}/profile.json": (Level.READ, pages.trace_download),
    "/ranks/{rank}/handler/{name}": (Level.CALL, handlers.one_handler),
    "/handler/{name}": (Level.CALL, handlers.one_handler),
    "/api/v1/handler/{name}": (Level.CALL, handlers.all_handlers),
    "/api/v1/diagnosis": (Level.READ, api.diagnosis),
    "/api/v1/overview": (Level.READ, api.overview),
    "/api/v1/status": (Level.READ, api.status),
    "/api/v1/ranks": (Level.READ, api.ranks),
    "/api/v1/stacks": (Level.READ, partial(pages.page, "stacks", always_json=True)),
    "/api/v1/incident": (Level.READ, api.incident),
    LINK_ROUTE: (Level.LINK, link.link),
    **control.GET_ROUTES,
    **{
        f"{prefix}/{name}": (
            Level.PROFILE if name in ("profile", "flame", "fr_dump_file") else Level.READ,
            partial(pages.page, name),
        )
        for name in PAGES
        for prefix in ("", "/ranks/{rank}")
    },
}


def _level(request: web.Request, declared: Level) -> Level:
    """Profiling slows a rank, native stacks pause it and a dump writes files, by whichever route they are asked for."""
    handler = request.match_info.get("name") or request.path.rpartition("/")[2]
    pauses = handler == "pyspy_dump" and any(
        value not in ("0", "false", "") for value in request.query.getall("native", ())
    )
    return Level.PROFILE if pauses or handler in _ACTING_HANDLERS else declared


async def _admit(clients: Clients, declared: Level, handler: Handler, request: web.Request) -> web.StreamResponse:
    replaceable = declared in (Level.READ, Level.PROFILE) and not request.path.startswith("/api/v1/")
    if replaceable and request.path in request.app[CONTEXT].frontend.routes:
        declared, handler = Level.READ, pages.own_page
    access.check(request, _level(request, declared))
    if (request.content_length or 0) > MAX_BODY_BYTES:
        text = f"distobs: a request's body may have {MAX_BODY_BYTES >> 20} MiB at most\n"
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0, text=text)
    if declared is Level.PROBE:
        return await _serve(declared, handler, request)
    with clients.room(request, "bundles" if handler in _BUNDLES else _KINDS.get(declared, "pages")):
        return await _serve(declared, handler, request)


async def _serve(declared: Level, handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        # A scrape or a refresh every few seconds would crowd out the traces that people asked for.
        repeats = declared is Level.METRICS or request.path in _POLLED or "X-Distobs-Refresh" in request.headers
        traced = "traceparent" in request.headers if repeats else declared not in (Level.PROBE, Level.LINK)
        return await (_traced(handler, request) if traced and exporter.sends("traces") else handler(request))
    except (web.HTTPException, ConnectionError):
        raise
    except Exception as error:
        log.error("internal error in a request for %s", request.path, exc_info=error)
        fault = mask_text(f"{type(error).__name__}: {error}")
        text = f"distobs: internal error: {fault}\n{hint(request.app[CONTEXT].settings.log)}\n"
        raise web.HTTPInternalServerError(text=text) from None


async def _traced(handler: Handler, request: web.Request) -> web.StreamResponse:
    resource = request.match_info.route.resource
    route, job = resource.canonical if resource else "", request.app[CONTEXT].job
    with request_spans.root(
        f"{request.method} {route}", job.resource, request.headers.get("traceparent"), "server"
    ) as span:
        span.attributes |= {"http.request.method": request.method, "http.route": route}
        span.attributes |= {"url.scheme": request.scheme, "url.path": request.path[:200]}
        try:
            response = await handler(request)
        except web.HTTPException as refusal:
            response = refusal
        except Exception as error:
            span.attributes["error.type"] = type(error).__name__
            raise
        span.attributes["http.response.status_code"] = response.status
        if response.status >= 500:
            span.error, span.attributes["error.type"] = response.reason, str(response.status)
    if isinstance(response, web.HTTPException):
        raise response
    return response


async def _not_found(request: web.Request) -> web.Response:
    raise web.HTTPNotFound(text="distobs: there is no such page; / lists them\n")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _bound(clients: Clients, level: Level, handler: Handler) -> Handler:
    async def serve(request: web.Request) -> web.StreamResponse:
        with clients.turn(request):
            return await _admit(clients, level, handler, request)

    return serve


class Server:
    def __init__(self, context: Context) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app[CONTEXT], self._clients = context, Clients()
        app.on_response_prepare.append(_add_headers)
        for path, (level, handler) in control.POST_ROUTES.items():
            app.router.add_post(path, _bound(self._clients, level, handler))
        for path, (level, handler) in {**ROUTES, "/{rest:.*}": (Level.READ, _not_found)}.items():
            app.router.add_get(path, _bound(self._clients, level, handler))
            if level is Level.CALL:
                app.router.add_post(path, _bound(self._clients, level, handler))
        # A stranger's malformed request is no reason to write to the job's stderr.
        logging.getLogger("aiohttp").addHandler(_QUIET)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        self._settings = context.settings
        self.sites: dict[int, web.BaseSite] = {}

    async def start(self, private_socket: Path | None) -> None:
        await self._runner.setup()
        assert self._runner.server is not None
        self._clients.watch(self._runner.server)
        if private_socket is not None:
            private_socket.unlink(missing_ok=True)
            await web.UnixSite(self._runner, private_socket).start()

    async def listen(self, port: int) -> int:
        """Returns the port, which matters if it was 0. Raises OSError."""
        secure = None
        try:
            if cert := self._settings.tls_cert:
                secure = await storage.call(cert, partial(tls.server_context, self._settings), TLS_READ_SECONDS)
        except SettingError as error:  # never fall back to plain text
            raise OSError(0, str(error)) from None
        except asyncio.TimeoutError:
            raise OSError(0, f"{cert} gives no answer") from None
        listener = _listener(self._settings.bind, port)
        port = int(listener.getsockname()[1])
        self.sites[port] = web.SockSite(self._runner, listener, backlog=1024, ssl_context=secure)
        await self.sites[port].start()
        return port

    async def close_port(self, port: int) -> None:
        await self.sites.pop(port).stop()

    async def stop(self) -> None:
        self._clients.close()
        await self._runner.cleanup()


def _listener(bind: str | None, port: int) -> socket.socket:
    if bind is not None:
        return socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET)
    try:
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise
        return socket.create_server(("0.0.0.0", port))
