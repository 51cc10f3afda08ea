"""The aggregator's way to ask a node: a call for its own, a WebSocket for the others."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, Protocol

import msgspec
from aiohttp import web

from distobs.agent.node import RESULT_TYPES, Node
from distobs.export.request_spans import traceparent
from distobs.host.log import tolerating
from distobs.protocol import validation
from distobs.protocol.wire import Downward, Reply, Request


class LinkError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Link(Protocol):
    address: str
    closed: bool

    async def ask(self, method: str, ranks: list[int], arguments: dict[str, Any], timeout: float) -> Any: ...

    async def send(self, message: Downward) -> None: ...


class LocalLink:
    address = ""
    closed = False

    def __init__(self, node: Node) -> None:
        self._node = node

    async def ask(self, method: str, ranks: list[int], arguments: dict[str, Any], timeout: float) -> Any:
        return await self._node.answer(method, ranks, arguments, timeout)

    async def send(self, message: Downward) -> None:
        """The aggregator's own node hears everything first-hand."""


class RemoteLink:
    def __init__(self, socket: web.WebSocketResponse, address: str) -> None:
        self.address, self.closed = address, False
        self._socket = socket
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply | None]] = {}

    async def ask(self, method: str, ranks: list[int], arguments: dict[str, Any], timeout: float) -> Any:
        number = next(self._numbers)
        waiting = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self.send(Request(number, method, ranks, arguments, timeout, traceparent()))
            reply = None if self.closed else await waiting
        finally:
            del self._waiting[number]
        if reply is None:
            raise LinkError("unreachable", f"its node's agent {'is not connected' if self.closed else 'is silent'}")
        if reply.error:
            raise LinkError("error", reply.error)
        result = msgspec.msgpack.decode(reply.result, type=RESULT_TYPES[method])
        validation.check_reply(method, ranks, result)
        return result

    async def send(self, message: Downward) -> None:
        with tolerating("a message cannot be sent to an agent", OSError):
            await self._socket.send_bytes(msgspec.msgpack.encode(message))

    def deliver(self, reply: Reply) -> None:
        if (waiting := self._waiting.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)

    def close(self) -> None:
        self.closed = True
        self.stop_waiting()

    def stop_waiting(self) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(None)
