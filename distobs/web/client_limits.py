"""Limits on clients, so that many or slow ones cannot fill the node's memory or shut others out.

aiohttp limits neither the number of connections, nor the time to send a request, nor unread replies.
"""

from __future__ import annotations

import asyncio
import contextlib
import resource
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from aiohttp import web

from distobs.aggregator.cluster import process_limits
from distobs.web.context import Handler

MAX_CONNECTIONS = 4096  # that are not being served; agents' links always are
MAX_UNSENT_BYTES = 256 << 20
REQUEST_SECONDS = 10.0  # for a connection's first request to arrive, and for any body
IDLE_SECONDS = 120.0
UNREAD_SECONDS = 30.0
SWEEP_SECONDS = 1.0
# Each kind of request has its own quota, so that a crowd on the pages keeps out no scrape, command or agent.
Quota = Literal["scrapes", "pages", "open pages", "bundles", "commands", "links"]
MAX_AT_ONCE: dict[Quota, int] = {
    "scrapes": 512,
    "pages": 512,
    "open pages": 256,
    "bundles": 4,
    "commands": 64,
    "links": 32_768,
}
MAX_PER_ADDRESS: dict[Quota, int] = {"scrapes": 256, "pages": 256}


class ClientConnection(web.RequestHandler):
    """aiohttp's asyncio protocol for one connection, which also tells `Clients` when that opens and closes."""

    def __init__(self, server: web.Server, clients: Clients) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._clients = clients

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.wait_for(self, REQUEST_SECONDS)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._clients.forget(self)


@dataclass
class _Waiting:
    """A connection on which it is the client's turn, to ask or to read."""

    transport: asyncio.Transport  # aiohttp lets go of it while the last reply is still unread
    deadline: float
    unsent: int = 0


class Clients:
    """One server's connections, with their deadlines, and its requests by quota. Used on the event loop."""

    def __init__(self) -> None:
        self._waiting: dict[web.RequestHandler, _Waiting] = {}  # the longest wait comes first
        self._reading: dict[web.RequestHandler, _Waiting] = {}  # those of them that may not have taken their reply yet
        self._serving: Counter[Quota] = Counter()
        self._by_address: Counter[tuple[Quota, str | None]] = Counter()
        self._most = MAX_CONNECTIONS
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        process_limits.raise_descriptor_limit()
        self._most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._sweep()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    @web.middleware
    async def pause_deadline(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """While a request is handled, whether or not it is refused, only its body has a deadline."""
        connection = request.protocol
        self.forget(connection)
        body_timer = asyncio.get_running_loop().call_later(REQUEST_SECONDS, _abort_if_incomplete, request)
        try:
            return await handler(request)
        finally:
            body_timer.cancel()
            if connection.transport is not None:
                self._shed_unsent()
                self._reading[connection] = self.wait_for(connection, IDLE_SECONDS)

    @contextlib.contextmanager
    def within_quota(self, request: web.Request, quota: Quota) -> Iterator[None]:
        """Raises the refusal if too many requests of this kind are being served."""
        own = (quota, request.remote)
        most = MAX_AT_ONCE[quota]
        if self._serving[quota] >= most:
            raise _busy(f"{most} {quota} at once")
        if self._by_address[own] >= MAX_PER_ADDRESS.get(quota, most):
            raise _busy(f"{MAX_PER_ADDRESS[quota]} {quota} at once for one address")
        self._serving[quota] += 1
        self._by_address[own] += 1
        try:
            yield
        finally:
            self._serving[quota] -= 1
            self._by_address[own] -= 1
            if not self._by_address[own]:
                del self._by_address[own]

    def wait_for(self, connection: web.RequestHandler, seconds: float) -> _Waiting:
        assert connection.transport is not None
        # Refusing the newcomer instead would let idle connections shut out probes and agents.
        if len(self._waiting) >= self._most:
            self._drop(next(iter(self._waiting)))
        self._waiting[connection] = _Waiting(connection.transport, time.monotonic() + seconds)
        return self._waiting[connection]

    def forget(self, connection: web.RequestHandler) -> None:
        self._waiting.pop(connection, None)
        self._reading.pop(connection, None)

    def _drop(self, connection: web.RequestHandler) -> None:
        self._waiting[connection].transport.abort()  # closing would wait for the client to read
        self.forget(connection)

    def _unsent(self) -> dict[web.RequestHandler, int]:
        """The bytes that each client has still to read. One that has read them all is idle from now on."""
        unsent = {}
        for connection, waiting in list(self._reading.items()):
            if size := waiting.transport.get_write_buffer_size():
                unsent[connection] = size
            else:
                self._reading.pop(connection).deadline = time.monotonic() + IDLE_SECONDS
        return unsent

    def _shed_unsent(self) -> None:
        """Drops the oldest unread replies beyond the limit. One always stays, however large it is."""
        total = 0
        for connection, unsent in reversed(self._unsent().items()):
            if total and total + unsent > MAX_UNSENT_BYTES:
                self._drop(connection)
            else:
                total += unsent

    def _sweep(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        now = time.monotonic()
        for connection, unsent in self._unsent().items():
            waiting = self._reading[connection]
            if unsent != waiting.unsent:
                waiting.unsent = unsent
                waiting.deadline = now + UNREAD_SECONDS
        for connection in [each for each, waiting in self._waiting.items() if now > waiting.deadline]:
            self._drop(connection)


CLIENTS = web.AppKey("clients", Clients)


def _abort_if_incomplete(request: web.Request) -> None:
    if not request.content.is_eof() and request.transport is not None:
        request.transport.abort()


def _busy(limit: str) -> web.HTTPException:
    text = f"distobs: too many requests; the limit is {limit}. Try again shortly.\n"
    return web.HTTPTooManyRequests(text=text, headers={"Retry-After": "1"})
