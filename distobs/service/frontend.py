"""Carries out what ranks have asked for through `start_debug_server`: more ports, own pages, periodic dumps.

The dumper's `server_port` is one more such port.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path

import aiohttp

from distobs.agent.node import Node
from distobs.host import runtime, tasks
from distobs.host.log import log
from distobs.protocol import layout, slots
from distobs.protocol.slots import FrontendRequest
from distobs.service.output import periodic_dumps
from distobs.web.context import Frontend, ServerContext
from distobs.web.server import Server

_HOST_START_SECONDS = 30  # a spawned process imports the script again


class FrontendKeeper:
    """Owns the further ports and the task that dumps periodically. It runs on the agent's event loop."""

    def __init__(self, context: ServerContext, node: Node, server: Server, warn: Callable[[str], None]) -> None:
        self._context = context
        self._node = node
        self._server = server
        self._warn = warn
        self._requests: dict[int, FrontendRequest] = {}
        self._ports: set[int] = set()
        self._dumper_port: int | None = None
        self._dumping: asyncio.Task[None] | None = None

    async def update(self) -> None:
        written = {number: rank.file.slot(slots.FRONTEND) for number, rank in self._node.ranks.items()}
        requests = {number: request for number, request in written.items() if request}
        dumper = self._node.ranks[0].file.slot(slots.DUMPER) if 0 in self._node.ranks else None
        dumper_port = dumper["port"] if dumper else None
        if requests == self._requests and dumper_port == self._dumper_port:
            return
        first = requests.get(0)
        changed = first != self._requests.get(0)
        self._requests = requests
        frontend = Frontend()
        self._context.frontend = frontend
        frontend.worker_ports = {
            request["worker_port"]: rank for rank, request in reversed(requests.items()) if request["worker_port"]
        }
        ports = {*frontend.worker_ports, dumper_port}
        if first:
            frontend.fetch_timeout = first["fetch_timeout"]
            frontend.routes = first["routes"]
            frontend.socket = Path(first["socket"]) if first["socket"] else None
            frontend.links = first["links"]
            ports.add(first["port"])
        await self.keep_ports({port for port in ports if port})
        if dumper_port is not None and dumper_port != self._dumper_port:
            self._announce_dumper(dumper_port if dumper_port in self._server.sites else self._node.port)
        self._dumper_port = dumper_port
        if changed:
            self.close()
            if first and first["dump_dir"]:
                self._dumping = tasks.spawn(self._dump_forever(first, Path(first["dump_dir"])))

    def _announce_dumper(self, port: int) -> None:
        settings = self._context.settings
        token = "DISTOBS_TOKEN" if settings.token else f"the content of {self._node.folder / runtime.TOKEN_FILE}"
        where = f"at {settings.aggregator}" if settings.aggregator else f"on port {port}"
        lines = [f"the dumper takes POST /dumper/configure, reset and get_state {where}"]
        self._context.say([*lines, f"  Send the header `Authorization: Bearer TOKEN`, where TOKEN is {token}"], [0])

    async def keep_ports(self, wanted: set[int]) -> None:
        for port in (self._ports - wanted - {self._node.port}) & self._server.sites.keys():
            await self._server.close_port(port)
        for port in wanted - self._ports - self._server.sites.keys():
            try:
                await self._server.listen(port)
            except OSError as error:
                self._warn(f"port {port} cannot be used: {error.strerror}. The pages are on port {self._node.port}.")
        self._ports = wanted

    def close(self) -> None:
        if self._dumping:
            self._dumping.cancel()

    async def _dump_forever(self, request: FrontendRequest, folder: Path) -> None:
        self._context.job.expect_dumps(request["dumps"])
        await asyncio.sleep(min(1.0, request["dump_interval"]))  # the other ranks are starting too
        for _ in range(_HOST_START_SECONDS * 10):
            if not request["socket"] or Path(request["socket"]).exists():
                break
            await asyncio.sleep(0.1)
        failed_before: set[str] = set()
        while True:
            failed = set()
            for name in request["dumps"]:
                try:
                    await periodic_dumps.dump(self._context, folder, name, own=name in request["own_dumps"])
                except Exception as error:
                    log.info("the periodic dump %s has failed", name, exc_info=error)
                    failed.add(name)
                    # A script that stops the server, or exits, ends its handlers' process just before it says so.
                    may_be_stopping = isinstance(error, aiohttp.ClientError) and name not in failed_before
                    if not may_be_stopping and self._is_wanted(request):
                        self._warn(f"a periodic dump failed: {name} in {folder}: {error}. Training goes on.")
            failed_before = failed
            await asyncio.sleep(request["dump_interval"])

    def _is_wanted(self, request: FrontendRequest) -> bool:
        """By rank 0's file as it is now, which may be ahead of `update`."""
        rank = self._node.ranks.get(0)
        if rank is None or rank.cells[layout.EXITING] or rank.has_left():
            return False
        return rank.file.slot(slots.FRONTEND) == request
