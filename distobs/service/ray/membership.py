"""An agent's part in a Ray job: its connection to the hub, and its group's name, run id and attempt."""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
from functools import partial

import msgspec

from distobs.agent.node import Node
from distobs.agent.rank.rank import Rank
from distobs.aggregator.watch.driver import DriverState
from distobs.config import SettingError, Settings
from distobs.host import launchers, storage, tls
from distobs.host.addresses import host_and_port, own_url
from distobs.host.log import log, tolerating
from distobs.model.runs.record import RunRecord
from distobs.protocol.slots import RayGroup
from distobs.runs.address import RunAddress
from distobs.service.output.console import Console, RunConnection
from distobs.service.ray import messages
from distobs.service.ray.groups import MAX_JOB_NAME, run_id_of
from distobs.service.ray.messages import Assignment, Greeting, GroupClaim, JobNews, RecordCopy, Withdrawal

CONNECT_SECONDS = 5.0
NAMING_SECONDS = 45.0  # for Ray to tell rank 0 what it is part of
ASSIGNING_SECONDS = 20.0
MOST_PORTS = 16
_POLL_SECONDS = 0.05
_HUB = "hub"  # among the console's runs


class RayMembership:
    """Owns the connection to the hub, and what has come over it. Outside Ray it does nothing. On the event loop."""

    def __init__(self, settings: Settings, node: Node, console: Console) -> None:
        self.assignment: Assignment | None = None  # once this node has had rank 0
        self.news = JobNews([], can_abort=True)
        self._settings = settings
        self._node = node
        self._console = console
        self._first: Rank | None = None  # was rank 0 when the group was claimed

    @property
    def group(self) -> RayGroup | None:
        """As the node's first rank knows it."""
        return next((rank.identity.get("ray") for rank in self._node.ranks.values()), None)

    @property
    def restarts(self) -> int:
        return self.assignment.restarts if self.assignment else 0

    def ports_from(self, first: int) -> list[int]:
        """The groups on one node take the ports that follow the first one's, and then any."""
        return [*range(first, min(first + MOST_PORTS, 65536)), 0] if self.group and first else []

    @property
    def _hub(self) -> RunConnection | None:
        return self._console.runs.get(_HUB)

    def driver_state(self) -> DriverState:
        """Train and Tune catch every exception, so the driver's status says nothing of their workers'."""
        hub = self._hub
        group = self.group
        if not hub or not group or not group["is_final"] or group["key"].startswith(("train ", "trial ")):
            return "unknown"
        if hub.ended_at is None:
            return "running"
        return "succeeded" if hub.status == 0 else "unknown"

    async def connect(self) -> None:
        address = launchers.hub_address(os.environ)
        if address is None:
            return
        try:
            trust = None
            if path := self._settings.tls_cert:
                loading = partial(tls.client_context, path, self._settings.tls_ca)
                trust = await storage.call(path, loading, CONNECT_SECONDS)
            opening = asyncio.open_connection(address.host, address.port, ssl=trust, limit=messages.MAX_LINE_BYTES)
            reader, writer = await asyncio.wait_for(opening, CONNECT_SECONDS)
        except (OSError, SettingError, asyncio.TimeoutError) as error:
            log.info("the hub cannot be reached", exc_info=error)
            place = host_and_port(address.host, address.port)
            self._console.warn(f"the Ray job's driver cannot be reached: {place}. This group is watched by itself.")
            return
        greeting = Greeting(os.environ.get(launchers.HUB_TOKEN, ""), self._node.name)
        writer.write(msgspec.json.encode(greeting).ljust(messages.GREETING_BYTES))
        self._console.adopt(_HUB, reader, RunConnection(writer, on_ray_news=self._receive))

    def _receive(self, said: object) -> None:
        message = msgspec.convert(said, messages.FromHub)
        if isinstance(message, Assignment):
            self.assignment = message
        else:
            self.news = message

    async def claim(self) -> None:
        """Settles the run's id, once this node has rank 0. Nothing is reported before that."""
        if self.assignment or not self.group or 0 not in self._node.ranks or self._settings.aggregator:
            return
        self._first = self._node.ranks[0]
        group = await self._named_group(self._first)
        if hub := self._hub:
            url = own_url(self._settings, self._node.port) if self._node.port else None
            generation = f"{self._node.name}/{self._node.generation}"
            hub.send({"ray": msgspec.to_builtins(GroupClaim(group["key"], group["name"], generation, url))})
        deadline = time.monotonic() + ASSIGNING_SECONDS
        while self._hub and not self.assignment and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self.assignment = self.assignment or self._own_assignment(group)

    @property
    def has_joined_another(self) -> bool:
        """A worker that has run a model or called `distobs.start()` is rank 0 of 1, until it joins a group."""
        return self._first is not None and self._first.number != 0

    def withdraw(self) -> None:
        self._first = None
        self.assignment = None
        if hub := self._hub:
            hub.send({"ray": msgspec.to_builtins(Withdrawal())})

    async def _named_group(self, first: Rank) -> RayGroup:
        deadline = time.monotonic() + NAMING_SECONDS
        while not first.identity["ray"]["is_final"] and not first.gone and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            self._node.scan()
        return first.identity["ray"]

    def _own_assignment(self, group: RayGroup) -> Assignment:
        """With no hub to number the groups. A retry gets the same id, and so finds a record that is shared."""
        job = (self._settings.run_id or group["job"])[:MAX_JOB_NAME]
        mark = hashlib.sha256(group["key"].encode(errors="replace")).hexdigest()[:6]
        return Assignment(job, run_id_of(job, f"{group['name']}-{mark}"), 0, None)

    def copy_record(self, record: RunRecord, address: RunAddress | None) -> None:
        hub = self._hub
        if hub and hub.writer.transport.get_write_buffer_size() < messages.MAX_LINE_BYTES:
            with tolerating("the record cannot be sent to the hub", ValueError):
                hub.send({"ray": msgspec.to_builtins(RecordCopy(record, address))})
