"""The aggregator's way to ask a node: a call for its own, a WebSocket for the others."""

from __future__ import annotations

import asyncio
import itertools
from typing import TypeVar

import msgspec
from aiohttp import web

from distobs.agent.node import Node
from distobs.export.request_spans import traceparent
from distobs.host.log import tolerating
from distobs.protocol.requests import NodeRequest
from distobs.protocol.wire import Downward, Reply, Request

R = TypeVar("R")


class LinkError(Exception):
    """A node gave no reply. `reason` is one of Answer's."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LocalLink:
    """To the node of this very process, which cannot fall out of sight and whose reports need no check."""

    is_remote = False
    address = ""
    closed = False

    def __init__(self, node: Node) -> None:
        self._node = node

    async def ask(self, request: NodeRequest[R], ranks: list[int], timeout: float) -> R:
        return await self._node.reply_to(request, ranks, timeout)

    async def send(self, message: Downward) -> None:
        """The aggregator's own node hears everything first-hand."""

    def stop_waiting(self) -> None:
        """Its replies are always waited for."""


class RemoteLink:
    """To another node's agent, on the event loop. Owns the requests that wait for a reply over its socket."""

    is_remote = True

    def __init__(self, socket: web.WebSocketResponse, address: str) -> None:
        self.address = address
        self.closed = False
        self._socket = socket
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply | None]] = {}

    async def ask(self, request: NodeRequest[R], ranks: list[int], timeout: float) -> R:
        number = next(self._numbers)
        waiting = asyncio.get_running_loop().create_future()
        self._waiting[number] = waiting
        try:
            await self.send(Request(number, request.method, ranks, request, timeout, traceparent()))
            reply = None if self.closed else await waiting
        finally:
            del self._waiting[number]
        if reply is None:
            raise LinkError("unreachable", f"its node's agent {'is not connected' if self.closed else 'is silent'}")
        if reply.error:
            raise LinkError("error", reply.error)
        return request.read_reply(reply.result, ranks)

    async def send(self, message: Downward) -> None:
        with tolerating("a message cannot be sent to an agent", OSError):
            await self._socket.send_bytes(msgspec.msgpack.encode(message))

    def deliver(self, reply: Reply) -> None:
        waiting = self._waiting.get(reply.id)
        if waiting and not waiting.done():
            waiting.set_result(reply)

    def close(self) -> None:
        self.closed = True
        self.stop_waiting()

    def stop_waiting(self) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(None)


Link = LocalLink | RemoteLink
