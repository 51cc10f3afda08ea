"""One node's agent. It is the aggregator too for as long as rank 0 is on its node."""

from __future__ import annotations

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from distobs.agent import tcp_store
from distobs.agent.node import Node
from distobs.aggregator import roles
from distobs.aggregator.cluster.links import LocalLink
from distobs.config import Settings
from distobs.diagnosis import job_state
from distobs.diagnosis.analysis import endings
from distobs.export.otlp import exporter
from distobs.host import runtime, source_text
from distobs.host.log import tolerating
from distobs.model import secrets
from distobs.model.findings import Diagnosis
from distobs.model.text import plural
from distobs.protocol import layout
from distobs.protocol.wire import Digest, Notice, Welcome
from distobs.service import discovery, uplink
from distobs.service.base import TICK_SECONDS, Service
from distobs.service.console import Console
from distobs.service.frontend import FrontendKeeper
from distobs.service.pauses import Pauses
from distobs.service.run_names import new_run_id
from distobs.service.state_file import StateFile

SCAN_SECONDS = 0.25
READING_SECONDS = 0.25  # that a digest waits for source files
SLOW_START_SECONDS = 5.0
SURVIVED_SECONDS = 30.0


class Agent(Service):
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.changed = asyncio.Event()
        super().__init__(settings, Console(str(folder), self._cancel, self.changed.set), folder.name.rpartition("-")[2])
        self.node = Node(folder, self.changed.set, self.console.warn)
        self.uplink: uplink.Uplink | None = None
        self.over: Notice | None = None
        self.frontend_keeper = FrontendKeeper(self, self.node, self.server, self.console.warn)
        self._link = LocalLink(self.node)
        self._state_file = StateFile(folder, self.console.warn)
        saved = self._state_file.saved
        self._replaces_one = bool(saved)
        self.control_token = saved.get("control_token", self.control_token)
        self.read_token = saved.get("read_token", self.read_token)
        self.node.epoch = saved.get("epoch", "")
        self._announced: int = saved.get("announced", 0)
        self._given: list[Any] | None = saved.get("given")  # the aggregator's run id and attempt, and our epoch
        self._pauses = Pauses()
        self._reported: object = None
        self._observed_at = self._led_at = self._cancelled_at = 0.0

    async def start(self) -> None:
        self.node.scan()
        await self._connect_runs()
        await self.server.start(self.node.folder / runtime.AGENT_SOCKET)
        await self._listen(self._state_file.saved.get("port", self.settings.port))
        self.start_export()
        await self.guarded(self.report)
        self.spawn(self.repeat(self._pauses.tick, TICK_SECONDS))
        self.loops = [
            self.spawn(self.repeat(self.report, SCAN_SECONDS, self.changed)),
            self.spawn(self.repeat(self._look_if_in_charge, TICK_SECONDS + 0.5, self.stirred)),
            self.spawn(self.repeat(self._publish, TICK_SECONDS / 2)),
        ]

    async def _listen(self, port: int) -> None:
        try:
            self.node.port = await self.server.listen(port)
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else error.strerror
            with tolerating("no free port can be used either", OSError):
                self.node.port = await self.server.listen(0)
            instead = (
                f"Using port {self.node.port} instead."
                if self.node.port
                else "Pages and metrics are off; findings are not."
            )
            self.console.warn(f"port {port} cannot be used: {reason}. {instead}")

    async def _connect_runs(self) -> None:
        for rank in self.node.processes:
            await self.console.connect(rank.identity["run_socket"])

    def _cancel(self) -> None:
        self.node.cancelled, self._cancelled_at = True, time.monotonic()
        self.changed.set()

    def _digest(self) -> Digest:
        failed = any(endings.failed(rank.ending()) for rank in self.node.ranks.values())
        digest = self.node.digest(self.settings.run_id, with_evidence=failed and self.job.partial)
        digest.supervised = bool(self.console.runs)
        if self._given:
            run_id, attempt, epoch = self._given
            digest.resumes = run_id, attempt + (epoch != self.node.epoch)
        return digest

    async def report(self) -> None:
        """Sends a digest once a second, and at once if ranks have come or gone."""
        node, now = self.node, time.monotonic()
        node.scan()
        await self._connect_runs()
        shape = ([(rank.path, rank.gone, rank.identity["world_size"]) for rank in node.ranks.values()], node.cancelled)
        if now - self._observed_at >= TICK_SECONDS - SCAN_SECONDS / 2:
            self._observed_at, self._reported = now, None
            node.observe()
            # A script may take a signal as a request for a checkpoint, and train on.
            survived_at = self._cancelled_at + SURVIVED_SECONDS
            node.cancelled &= not any(not r.gone and r.cells[layout.STEP_AT] > survived_at for r in node.ranks.values())
        if node.ranks:
            self._take_role()
            await self.frontend_keeper.update()
        if node.ranks and shape != self._reported:
            self._reported = shape
            await self.send_digest()
            self._announce()
            self._state_file.save(self, node, self._given, self._announced)

    async def send_digest(self) -> None:
        digest = await source_text.with_sources(self._digest, READING_SECONDS)
        self.job.roster.accept(digest, self._link)
        self.stirred.set()
        if self.uplink is not None:
            if self.uplink.welcome is not None:
                self.job.roster.renumber(self.uplink.welcome.attempt)
                if self.uplink.url is not None:
                    self._given = [self.job.run_id, self.job.roster.attempt, self.node.epoch]
            self.aggregator_url = self.uplink.url
            sending = self.spawn(self.uplink.send(digest))
            await asyncio.wait([sending], timeout=0.2)
        self.node.connected = self.uplink is None or self.uplink.url is not None

    async def export_metrics(self) -> None:
        if exporter.sends("metrics") and self.job.run_id != "unknown":
            await self.node.export_metrics()
        await super().export_metrics()

    def _take_role(self) -> None:
        leads, saved = 0 in self.node.ranks and not self.settings.aggregator, self._state_file.saved
        self._led_at = time.monotonic() if leads else self._led_at
        run_id = self.job.run_id if self.job.run_id != "unknown" else saved.get("run_id")
        if leads and self.job.partial:
            # After an elastic restart, rank 0 may have moved here. The restart may have come while no agent ran.
            attempt = saved.get("attempt", 0) + (saved.get("epoch", self.node.epoch) != self.node.epoch)
            if self.uplink and self.uplink.welcome:
                attempt = self.job.roster.attempt + 1
            if self.uplink is not None:
                self.uplink.close()
            self.uplink = self.aggregator_url = None
            self.begin_job(
                self.settings.run_id or run_id or self.node.fact("job") or new_run_id(), attempt, roles.AGGREGATOR
            )
            self.watch.tracer.takes_over = self._replaces_one
        elif not leads and self.uplink is None and (self.job.partial or self._rank_0_has_moved()):
            self.begin_job(self.settings.run_id or self.node.fact("job") or run_id or "unknown", 0, roles.NODE)
            self.uplink = uplink.Uplink(self.node, self.settings, self._digest, self._welcomed, self._noticed)
        self.node.run_id = self.job.run_id

    def _rank_0_has_moved(self) -> bool:
        """After a restart, it may merely be slower to start than the node's other ranks."""
        first_is_here = any(rank.identity["local_rank"] == 0 for rank in self.node.ranks.values())
        return first_is_here or time.monotonic() - self._led_at > SLOW_START_SECONDS

    def _welcomed(self, welcome: Welcome) -> None:
        self.job.run_id = self.node.run_id = welcome.run_id
        self.read_token, self.over = welcome.read_token, None
        secrets.remember([self.read_token])
        if self.job.lost_aggregator is not None:
            self.console.say(["connected to the aggregator again"])
            self.job.episodes.clear([])  # or a second loss would be no news, and leave no evidence
        self.job.lost_aggregator = None

    def _noticed(self, notice: Notice) -> None:
        if notice.what == "over":
            # The aggregator may end before this node does. Its summary then says nothing of what happens here.
            self.over = notice if all(rank.gone for rank in self.node.ranks.values()) else Notice("over")
        elif notice.what == "abort":
            self.watch.aborted = True
            self.abort(notice.lines)
        else:
            self.console.say(notice.lines)

    def note_lost_aggregator(self) -> None:
        if self.uplink is not None and self.over is None and (lost := self.uplink.lost_node()):
            self.job.lost_aggregator = lost

    async def _look_if_in_charge(self) -> None:
        link = self.uplink
        if self._pauses.is_catching_up() and not (link.url if link else self.job.roster.is_complete):
            return
        if link is not None and link.url is not None:
            link.connected_at = time.monotonic()
        if link is not None and link.is_orphan and self.over is None:
            what = "lost the aggregator" if link.welcome else "cannot reach the aggregator"
            self.console.warn(f"{what}: {link.trouble}. This node keeps its own evidence, and training goes on.")
            self.note_lost_aggregator()
        if link is None or link.is_orphan:
            await self.look()
        else:
            snapshot = self.job.snapshot()
            self.job.verdict = Diagnosis(
                run_id=snapshot.run_id, world_size=snapshot.world_size, status="unknown", state=job_state(snapshot)
            )

    async def _publish(self) -> None:
        """Only while ranks are missing: a job on one node never needs to show its token to the store."""
        job, address = self.job, self.node.fact("store") or ""
        awaited = not job.partial and not job.roster.is_complete
        ranks = self.node.ranks.values()
        if (
            awaited
            and self.node.port
            and tcp_store.is_tcp(address)
            and any(not rank.gone and not rank.identity["all_local"] for rank in ranks)
        ):
            with tolerating("the aggregator's address cannot be published", tcp_store.StoreError, asyncio.TimeoutError):
                publishing = discovery.publish(address, self.settings.bind, self.node.port, self.read_token)
                await asyncio.wait_for(publishing, 3)

    def _announce(self) -> None:
        size, port = self.job.roster.world_size, self.node.port
        if self.job.partial or size == self._announced or not port:
            return
        lines = [f"watching {plural(size, 'rank')} at {self.url(port)}"]
        local_only = (self.settings.bind or "").startswith(("127.", "::1")) and self.settings.auth == "auto"
        if not self._announced and not self.settings.token and self.settings.auth != "none" and not local_only:
            lines.append(
                f"  From another machine, add /?token= and the content of {self.node.folder / runtime.TOKEN_FILE}"
            )
        self._announced = size
        self.console.say(lines)
