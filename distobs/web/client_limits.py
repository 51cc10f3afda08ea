"""Limits on clients, so that many or slow ones cannot fill the node's memory or shut others out."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web

from distobs.aggregator.cluster import process_limits

MAX_CONNECTIONS = 4096  # that are not being served; agents' links always are
MAX_UNSENT_BYTES = 256 << 20
REQUEST_SECONDS = 10.0  # for a connection's first request to arrive, and for any body
IDLE_SECONDS = 120.0
UNREAD_SECONDS = 30.0
SWEEP_SECONDS = 1.0
# Each kind has room of its own, so that a crowd on the pages keeps out no scrape, command or agent.
MAX_AT_ONCE = {"scrapes": 512, "pages": 512, "bundles": 4, "commands": 64, "links": 32_768}
MAX_PER_ADDRESS = {"scrapes": 256, "pages": 256}


@dataclass
class _Waiting:
    """A connection on which it is the client's turn, to ask or to read."""

    transport: asyncio.Transport
    deadline: float
    unsent: int = 0


class Clients:
    def __init__(self) -> None:
        self._waiting: dict[object, _Waiting] = {}  # by aiohttp's protocol; the longest wait comes first
        self._reading: dict[object, _Waiting] = {}  # those of them that may not have taken their reply yet
        self._bodies: dict[object, tuple[web.Request, float]] = {}
        self._serving: Counter[str] = Counter()
        self._by_address: Counter[tuple[str, str | None]] = Counter()
        self._most = MAX_CONNECTIONS
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, server: web.Server) -> None:
        """aiohttp has no signal for connections, so this stands in for the two methods that hear of them."""
        made, lost = server.connection_made, server.connection_lost
        process_limits.make_room()
        self._most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

        def connection_made(handler: web.RequestHandler, transport: asyncio.Transport) -> None:
            made(handler, transport)
            self._wait_for(handler, transport, REQUEST_SECONDS)

        def connection_lost(handler: web.RequestHandler, exc: BaseException | None = None) -> None:
            lost(handler, exc)
            self._forget(handler)

        vars(server).update(connection_made=connection_made, connection_lost=connection_lost)
        self._sweep()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    @contextlib.contextmanager
    def turn(self, request: web.Request) -> Iterator[None]:
        """While a request is handled, whether or not it is refused."""
        connection = request.protocol
        self._forget(connection)
        if not request.content.is_eof():
            self._bodies[connection] = (request, time.monotonic() + REQUEST_SECONDS)
        try:
            yield
        finally:
            self._bodies.pop(connection, None)
            if request.transport is not None:
                self._shed_unsent()
                self._reading[connection] = self._wait_for(connection, request.transport, IDLE_SECONDS)

    @contextlib.contextmanager
    def room(self, request: web.Request, kind: str) -> Iterator[None]:
        """Raises the refusal if too many requests of this kind are being served."""
        own, most = (kind, request.remote), MAX_AT_ONCE[kind]
        if self._serving[kind] >= most:
            raise _busy(f"{most} {kind} at once")
        if self._by_address[own] >= MAX_PER_ADDRESS.get(kind, most):
            raise _busy(f"{MAX_PER_ADDRESS[kind]} {kind} at once for one address")
        self._serving[kind] += 1
        self._by_address[own] += 1
        try:
            yield
        finally:
            self._serving[kind] -= 1
            self._by_address[own] -= 1
            if not self._by_address[own]:
                del self._by_address[own]

    def _wait_for(self, connection: object, transport: asyncio.Transport, seconds: float) -> _Waiting:
        # Refusing the newcomer instead would let idle connections shut out probes and agents.
        if len(self._waiting) >= self._most:
            self._drop(next(iter(self._waiting)))
        self._waiting[connection] = _Waiting(transport, time.monotonic() + seconds)
        return self._waiting[connection]

    def _forget(self, connection: object) -> None:
        self._waiting.pop(connection, None)
        self._reading.pop(connection, None)

    def _has_read(self, connection: object) -> None:
        self._reading.pop(connection).deadline = time.monotonic() + IDLE_SECONDS

    def _drop(self, connection: object) -> None:
        self._waiting[connection].transport.abort()  # closing would wait for the client to read
        self._forget(connection)

    def _shed_unsent(self) -> None:
        """The newest replies stay, and one always does, however large it is."""
        total = 0
        for connection, waiting in reversed(list(self._reading.items())):
            unsent = waiting.transport.get_write_buffer_size()
            if not unsent:
                self._has_read(connection)
            elif total and total + unsent > MAX_UNSENT_BYTES:
                self._drop(connection)
            else:
                total += unsent

    def _sweep(self) -> None:
        self._timer, now = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep), time.monotonic()
        for connection, waiting in list(self._reading.items()):
            unsent = waiting.transport.get_write_buffer_size()
            if not unsent:
                self._has_read(connection)
            elif unsent != waiting.unsent:
                waiting.unsent, waiting.deadline = unsent, now + UNREAD_SECONDS
        for connection in [each for each, waiting in self._waiting.items() if now > waiting.deadline]:
            self._drop(connection)
        for request, deadline in self._bodies.values():
            if now > deadline and not request.content.is_eof() and request.transport is not None:
                request.transport.abort()


def _busy(limit: str) -> web.HTTPException:
    text = f"distobs: too many requests; the limit is {limit}. Try again shortly.\n"
    return web.HTTPTooManyRequests(text=text, headers={"Retry-After": "1"})
