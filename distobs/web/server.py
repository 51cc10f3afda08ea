"""The HTTP server, and the sockets that it listens on."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
from functools import partial
from itertools import product
from pathlib import Path

from aiohttp import web

from distobs.config import SettingError
from distobs.host import storage, tls
from distobs.web import error_pages, middlewares, registry
from distobs.web.client_limits import CLIENTS, ClientConnection, Clients
from distobs.web.context import CONTEXT, ServerContext
from distobs.web.endpoint import NAVIGATION
from distobs.web.routes.open_pages import CLOSING, Closing

TLS_READ_SECONDS = 10.0
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "Cache-Control": "no-store"}
_QUIET = logging.NullHandler()


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _application(context: ServerContext, clients: Clients) -> web.Application:
    chain = [
        clients.pause_deadline,
        error_pages.explain,
        middlewares.admit,
        middlewares.report_faults,
        middlewares.trace,
    ]
    app = web.Application(middlewares=chain, client_max_size=middlewares.MAX_BODY_BYTES)
    app.on_response_prepare.append(_add_headers)
    app[CONTEXT] = context
    app[CLIENTS] = clients
    app[CLOSING] = Closing()
    app[NAVIGATION] = registry.navigation()
    app[middlewares.ENDPOINTS] = {}
    for endpoint in registry.endpoints():
        methods = (*endpoint.methods, "HEAD") if "GET" in endpoint.methods else endpoint.methods
        for path, method in product(endpoint.paths, methods):
            route = app.router.add_route(method, path, middlewares.dispatch)
            app[middlewares.ENDPOINTS][route] = endpoint
    return app


class Server:
    """Serves the registry's routes. It owns the listening sockets and their clients, on the event loop."""

    def __init__(self, context: ServerContext) -> None:
        # A stranger's malformed request is no reason to write to the job's stderr.
        logging.getLogger("aiohttp").addHandler(_QUIET)
        self._clients = Clients()
        self._runner = web.AppRunner(_application(context, self._clients), shutdown_timeout=0.5)
        self._settings = context.settings
        self._private: asyncio.Server | None = None
        self.sites: dict[int, asyncio.Server] = {}  # by port

    def _accept(self) -> asyncio.Protocol:
        assert self._runner.server is not None
        return ClientConnection(self._runner.server, self._clients)

    async def start(self, private_socket: Path | None) -> None:
        await self._runner.setup()
        self._clients.start()
        if private_socket is not None:
            private_socket.unlink(missing_ok=True)
            self._private = await asyncio.get_running_loop().create_unix_server(
                self._accept, private_socket, backlog=128
            )

    @property
    def port(self) -> int:
        """The first that it took; 0 if it has none."""
        return next(iter(self.sites), 0)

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
        loop = asyncio.get_running_loop()
        self.sites[port] = await loop.create_server(self._accept, sock=listener, backlog=1024, ssl=secure)
        return port

    async def close_port(self, port: int) -> None:
        self.sites.pop(port).close()

    def tell_open_pages(self) -> None:
        """That the job is as it will stay. It does not wait for them."""
        self._runner.app[CLOSING].announced.set()

    async def stop(self) -> None:
        self.tell_open_pages()
        self._clients.close()
        for site in filter(None, [self._private, *self.sites.values()]):
            site.close()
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
