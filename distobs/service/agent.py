"""One node's agent. It is the aggregator too for as long as rank 0 is on its node."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from pathlib import Path

from distobs.agent import tcp_store
from distobs.agent.node import Node
from distobs.aggregator import roles
from distobs.aggregator.cluster.links import LocalLink
from distobs.config import Settings
from distobs.diagnosis.analysis import endings
from distobs.export.otlp import exporter
from distobs.host import launchers, runtime, source_text, tasks
from distobs.host.addresses import pages_url
from distobs.host.log import tolerating
from distobs.model.text import plural
from distobs.protocol import layout
from distobs.protocol.wire import Digest
from distobs.service import discovery
from distobs.service.base import TICK_SECONDS, Service
from distobs.service.cancellation import SignalListener
from distobs.service.follower import Follower
from distobs.service.frontend import FrontendKeeper
from distobs.service.output.console import Console
from distobs.service.output.pod_message import PodMessage
from distobs.service.output.state_file import GivenRun, StateFile
from distobs.service.ray.groups import name_in
from distobs.service.ray.membership import RayMembership
from distobs.service.run_names import new_run_id

SCAN_SECONDS = 0.25
READING_SECONDS = 0.25  # that a digest waits for source files
SLOW_START_SECONDS = 5.0
SURVIVED_SECONDS = 30.0


class Agent(Service):
    """Owns the node and its state file, reports on it, and chooses the role. Used on the event loop."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._changed = asyncio.Event()
        console = Console(str(folder), self._cancel, self._changed.set)
        self.node = Node(folder, self._changed.set, console.warn)
        self.node.with_extra_metrics = settings.extra_metrics
        super().__init__(settings, console, self.node.name)
        self.token_file = folder / runtime.TOKEN_FILE
        self.follower: Follower | None = None  # while the aggregator is elsewhere
        self.frontend_keeper = FrontendKeeper(self, self.node, self.server, console.warn)
        self.pod_message = PodMessage(self)
        self.ray = RayMembership(settings, self.node, console)
        self._link = LocalLink(self.node)
        self._port = settings.port
        self._announced = 0
        self._given: GivenRun | None = None
        self._state_file = StateFile(folder, console.warn)
        self._replaces_one = self._state_file.saved is not None
        if saved := self._state_file.saved:
            self.control_token = saved["control_token"]
            self.read_token = saved["read_token"]
            self.node.generation = saved["epoch"]
            self._port = saved["port"]
            self._announced = saved["announced"]
            self._given = saved["given"]
        self._reported: object = None
        self._observed_at = 0.0
        self._led_at = 0.0
        self._cancelled_at = 0.0
        self._signals = SignalListener()

    async def start(self) -> None:
        if "cuda" not in self.settings.disable:
            self.node.gpus.start()
        self.node.scan()
        await self._connect_runs()
        await self.ray.connect()
        await self.server.start(self.node.folder / runtime.AGENT_SOCKET)
        await self._listen(self._port)
        self.start_periodic_tasks()
        await self.guard.run(self.report)
        if self.ray.group and self.settings.port:
            self.guard.repeat(self._inherit_port, TICK_SECONDS)
        self._reporting = self.guard.repeat(self.report, SCAN_SECONDS, self._changed)
        self.guard.repeat(self.look, TICK_SECONDS + 0.5, self.has_news)
        self.guard.repeat(self._publish, TICK_SECONDS / 2)
        if self.settings.termination_log and not self.console.runs:
            self.guard.repeat(self.pod_message.refresh, SCAN_SECONDS)

    def stop_reporting(self) -> None:
        """From now on the node's ranks and the agent's role stay as they are."""
        self._reporting.cancel()
        self.frontend_keeper.close()

    async def _listen(self, port: int) -> None:
        for candidate in self.ray.ports_from(port):
            with tolerating("a port is taken", OSError):
                self.node.port = await self.server.listen(candidate)
                return
        try:
            self.node.port = await self.server.listen(port)
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else error.strerror
            with tolerating("no free port can be used either", OSError):
                self.node.port = await self.server.listen(0)
            instead = "Pages and metrics are off; findings are not."
            if self.node.port:
                instead = f"Using port {self.node.port} instead."
            self.console.warn(f"port {port} cannot be used: {reason}. {instead}")

    async def _inherit_port(self) -> None:
        """Prometheus may know only the first port, which the attempt before this one kept for its last scrape."""
        if self.ray.restarts and self.settings.port not in self.server.sites:
            with contextlib.suppress(OSError):
                await self.server.listen(self.settings.port)

    async def _connect_runs(self) -> None:
        for rank in self.node.processes:
            await self.console.connect(rank.identity["run_socket"])
            run = self.console.runs.get(rank.identity["run_socket"])
            if run and run.launched_at:
                rank.accountant.note_launch(run.launched_at)

    def _cancel(self) -> None:
        self.node.cancelled = True
        self._cancelled_at = time.monotonic()
        self._changed.set()

    def say(self, lines: list[str], ranks: list[int]) -> None:
        self.choose_stream()
        super().say(lines, ranks)

    def choose_stream(self) -> None:
        self.console.is_cancelled = endings.is_cancelled(self.job.snapshot())

    def _listen_for_signals(self) -> None:
        if self._signals.has_heard_all(self.node.ranks.values()):
            self._cancel()

    @property
    def sibling_links(self) -> list[tuple[str, str]]:
        return [(each.name, each.url) for each in self.ray.news.live_groups if each.run_id != self.job.run_id]

    @property
    def has_failed_rank(self) -> bool:
        return any(endings.failed(rank.ending()) for rank in self.node.ranks.values())

    def _digest(self) -> Digest:
        self._listen_for_signals()  # no ending may be reported before the signal that caused it
        with_evidence = self.follower is not None and self.has_failed_rank
        digest = self.node.digest(self.settings.run_id, with_evidence)
        digest.supervised = bool(self.console.runs) and self.ray.news.can_abort
        if self.follower:
            digest.log = "shared" if self.console.is_shared else "own"
        attempt = self.settings.attempt
        restarts = launchers.requeue_count(os.environ) if attempt is None else attempt
        if restarts := restarts + self.ray.restarts:
            digest.restarts = restarts
        if given := self._given:
            digest.resumes = given.run_id, self._attempt_since(given.attempt, given.generation)
        return digest

    def _attempt_since(self, attempt: int, generation: str) -> int:
        """That attempt, or the next if the ranks are no longer of that generation."""
        return attempt if generation == self.node.generation else attempt + 1

    async def report(self) -> None:
        """Sends a digest once a second, and at once if ranks have come or gone."""
        node = self.node
        now = time.monotonic()
        node.scan()
        await self._connect_runs()
        self._listen_for_signals()
        shape = ([(rank.path, rank.gone, rank.identity["world_size"]) for rank in node.ranks.values()], node.cancelled)
        if now - self._observed_at >= TICK_SECONDS - SCAN_SECONDS / 2:
            self._observed_at = now
            self._reported = None
            node.observe()
            # A script may take a signal as a request for a checkpoint, and train on.
            survived_at = self._cancelled_at + SURVIVED_SECONDS
            if any(not rank.gone and rank.cells[layout.STEP_AT] > survived_at for rank in node.ranks.values()):
                node.cancelled = False
        if node.ranks:
            await self.ray.claim()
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
        self.has_news.set()
        if self.follower is None:
            self.node.connected = True
            return
        uplink = self.follower.uplink
        if uplink.welcome:
            self.job.roster.renumber(uplink.welcome.attempt)
        if uplink.url:
            self._given = GivenRun(self.job.run_id, self.job.roster.attempt, self.node.generation)
        self.aggregator_url = uplink.url
        await asyncio.wait([tasks.spawn(uplink.send(digest))], timeout=0.2)
        self.node.connected = uplink.url is not None

    async def look(self) -> None:
        if self.follower:
            await self.follower.look()
        elif not self.is_catching_up:
            await self.judge()

    async def export_metrics(self) -> None:
        if exporter.sends("metrics") and self.job.run_id != "unknown":
            await self.node.export_metrics()
        await super().export_metrics()

    def begin_job(self, run_id: str, attempt: int, role: roles.Role) -> None:
        """The job goes on with this agent in another role, so nothing else would resolve the alerts of the last."""
        if self.watch.webhook:
            self.watch.webhook.resolve_all_but([])
        super().begin_job(run_id, attempt, role)

    def _take_role(self) -> None:
        """Rank 0's agent leads, unless the user has named an aggregator. An elastic restart may move rank 0."""
        is_leading = self.job.role is roles.AGGREGATOR
        if self.ray.has_joined_another:
            self.ray.withdraw()
            if is_leading:
                self.record_keeper.discard()
            is_leading = False
        if 0 in self.node.ranks and not self.settings.aggregator:
            self._led_at = time.monotonic()
            if not is_leading:
                self._lead()
        elif self.follower is None and (not is_leading or self._rank_0_has_moved()):
            run_id = self.settings.run_id or self.node.fact("job") or self._known_run_id or "unknown"
            self.begin_job(run_id, 0, roles.NODE)
            self.follower = Follower(self, self.node, self._digest)
        self.node.run_id = self.job.run_id
        self.job.driver.state = self.ray.driver_state
        if group := self.ray.group:
            is_assigned = self.ray.assignment or (self.follower and self.follower.uplink.welcome)
            is_named = is_assigned and not self.settings.aggregator
            self.console.group = name_in(self.job.run_id) if is_named else group["name"]

    def _lead(self) -> None:
        attempt = 0
        if self.follower and self.follower.uplink.welcome:  # a restart has brought rank 0 here
            attempt = self.job.roster.attempt + 1
        elif saved := self._state_file.saved:  # a restart may have come while no agent ran
            attempt = self._attempt_since(saved["attempt"], saved["epoch"])
        if self.follower:
            self.follower.uplink.close()
        self.follower = None
        self.aggregator_url = None
        run_id = self.settings.run_id or self._known_run_id or self.node.fact("job") or new_run_id()
        assigned = self.ray.assignment
        self.begin_job(assigned.run_id if assigned else run_id, attempt, roles.AGGREGATOR)
        if assigned:
            self.job.books.ray_job = assigned.job
            self.record_keeper.handed_over = assigned.record
            self.record_keeper.on_save = self.ray.copy_record
        self.watch.tracer.takes_over = self._replaces_one

    @property
    def _known_run_id(self) -> str | None:
        if self.job.run_id != "unknown":
            return self.job.run_id
        return self._state_file.saved["run_id"] if self._state_file.saved else None

    def _rank_0_has_moved(self) -> bool:
        """After a restart, it may merely be slower to start than the node's other ranks."""
        first_is_here = any(rank.identity["local_rank"] == 0 for rank in self.node.ranks.values())
        return first_is_here or time.monotonic() - self._led_at > SLOW_START_SECONDS

    async def _publish(self) -> None:
        """Only while ranks are missing: a job on one node never needs to show its token to the store."""
        if self.job.role is not roles.AGGREGATOR or self.job.roster.is_complete or not self.node.port:
            return
        address = self.node.fact("store") or ""
        has_peers = any(not rank.gone and not rank.identity["all_local"] for rank in self.node.ranks.values())
        if has_peers and tcp_store.is_tcp(address):
            with tolerating("the aggregator's address cannot be published", tcp_store.StoreError, asyncio.TimeoutError):
                publishing = discovery.publish(address, self.settings.bind, self.node.port, self.read_token)
                await asyncio.wait_for(publishing, 3)

    def _announce(self) -> None:
        size = self.job.roster.world_size
        if self.follower or size == self._announced or not self.node.port:
            return
        lines = [f"watching {plural(size, 'rank')} at {pages_url(self.settings, self.node.port)}"]
        if not self._announced:
            place = f"DISTOBS_TOKEN, and also in {self.token_file}" if self.settings.token else f"in {self.token_file}"
            lines.append(f"  If a page asks for the control token, it is {place}")
        self._announced = size
        self.console.say(lines)
