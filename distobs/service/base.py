"""What an agent and a lone aggregator have in common: a job, its watch loop and a server."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Iterable
from pathlib import Path

from distobs.aggregator import roles
from distobs.aggregator.books.keeper import RecordKeeper
from distobs.aggregator.cluster.links import Link
from distobs.aggregator.cluster.roster import NodeRefusedError
from distobs.aggregator.job import Job
from distobs.aggregator.metrics import federation
from distobs.aggregator.watch.loop import Watch
from distobs.config import Settings
from distobs.export.otlp import exporter
from distobs.host import tasks
from distobs.host.addresses import numeric_address, own_host, own_url
from distobs.model.masking.secrets import remember
from distobs.model.scale import policy_for
from distobs.protocol.wire import Digest, Notice, Welcome
from distobs.runs.address import RunAddress
from distobs.service.guard import Guard
from distobs.service.output import log_file
from distobs.service.output.console import Console
from distobs.service.output.relay import Relay
from distobs.service.pauses import Pauses
from distobs.web.context import Frontend
from distobs.web.server import Server

TICK_SECONDS = 1.0
FLUSH_SECONDS = 1.7  # all that a collector can add to the end of a job
SCRAPED_LATELY_SECONDS = 300.0


class Service:
    """Owns the tokens, the server, and the current job with its watch loop. Used on the event loop."""

    def __init__(self, settings: Settings, console: Console, node_name: str) -> None:
        self.settings = settings
        self.console = console
        self.node_name = node_name
        self.control_token = settings.token or secrets.token_urlsafe(24)
        self.token_file: Path | None = None
        self.read_token = secrets.token_urlsafe(24)
        self.aggregator_url: str | None = None
        self.frontend = Frontend()
        self.scraped_at: float | None = None
        self.server = Server(self)
        self.guard = Guard(console.warn, settings.log)
        self.pauses = Pauses()
        self.has_news = asyncio.Event()  # something has happened that the watch loop should not sleep through
        self._relay = Relay()
        self._metrics_due_at = 0.0
        self._early_export_from = 0.0
        self._exported_facts: object = None
        self._watch(Job(settings, "unknown", 0, roles.NODE, self.say))

    def on_scrape(self) -> None:
        self.scraped_at = time.monotonic()

    @property
    def sibling_links(self) -> list[tuple[str, str]]:
        """The name and address of each other live group of the same Ray job."""
        return []

    @property
    def is_scraped(self) -> bool:
        return self.scraped_at is not None and time.monotonic() - self.scraped_at < SCRAPED_LATELY_SECONDS

    def begin_job(self, run_id: str, attempt: int, role: roles.Role) -> None:
        self.job.roster.is_abandoned = True
        self._watch(Job(self.settings, run_id, attempt, role, self.say))

    def _watch(self, job: Job) -> None:
        self.job = job
        self.watch = Watch(job, self.say, self.console.warn, self.node_name)
        self.record_keeper = RecordKeeper(job, self.console.warn, self._address)

    def _address(self) -> RunAddress | None:
        """It may wait for DNS, so it is called on a thread."""
        settings = self.settings
        if not self.server.port:
            return None
        host = socket.gethostname()
        urls = [own_url(settings, self.server.port, anywhere=name) for name in (own_host(), numeric_address(host))]
        return RunAddress(
            run_id=self.job.run_id,
            host=host,
            urls=list(dict.fromkeys(urls)),
            read_token=self.read_token,
            trust=(settings.tls_cert, settings.tls_ca),
        )

    def admit(self, digest: Digest, link: Link) -> Welcome:
        job = self.job
        if not job.role.sees_whole_job:
            raise NodeRefusedError("this agent is not the aggregator")
        job.roster.accept(digest, link)
        if digest.cancelled or any(state.ending for state in digest.ranks):
            self.has_news.set()
        return Welcome(job.run_id, job.roster.attempt, self.read_token, socket.gethostname(), job.roster.own_ranks)

    def say(self, lines: list[str], ranks: list[int]) -> None:
        self.console.say(lines)
        self.notify(Notice("say", lines), self._tellers(ranks[:64]))

    def _tellers(self, ranks: list[int]) -> list[int]:
        """Those whose nodes have logs of their own. A shared one has the lines from this process."""
        return [rank for rank in ranks if (member := self.job.roster.holder(rank)) and member.digest.log != "shared"]

    def notify(self, notice: Notice, ranks: Iterable[int] | None = None) -> Awaitable[object]:
        """Tell those ranks' nodes, or all nodes."""
        roster = self.job.roster
        members = roster.members if ranks is None else dict.fromkeys(filter(None, map(roster.holder, ranks)))
        return asyncio.gather(*(tasks.spawn(member.link.send(notice)) for member in members))

    def report_faults(self, file: log_file.LogFile | None) -> None:
        """From now on, what fails in a task or a callback of this loop is logged, and so is a failure of the log."""
        remember([self.control_token, self.read_token])
        asyncio.get_running_loop().set_exception_handler(self.guard.handle_exception)

        async def check_log() -> None:
            if file is not None and file.trouble:
                self.console.warn(f"the log cannot be written to {file.path}: {file.trouble}. Training goes on.")

        if file is not None:
            self.guard.repeat(check_log, TICK_SECONDS)

    @property
    def is_catching_up(self) -> bool:
        """This process has stood still, so the nodes that seem silent may be well."""
        return self.pauses.is_catching_up() and not self.job.roster.is_complete

    async def judge(self) -> None:
        await self.watch.look()
        self.relay_verdict()
        if finding := self.watch.abort_is_due():
            lines = [f"ending the job, which has been critical for {self.settings.abort_after:g} s: {finding.summary}"]
            self.notify(Notice("abort", lines))
            self.abort(lines)

    def relay_verdict(self) -> None:
        if self.job.role.sees_whole_job:
            self._relay.send(self.job, self.watch)

    def start_periodic_tasks(self) -> None:
        self.guard.repeat(self.pauses.tick, TICK_SECONDS)
        self.guard.repeat(lambda: self.record_keeper.keep(), TICK_SECONDS / 2)
        exporter.start(os.environ, self.console.warn)
        if exporter.sends("traces"):
            self.guard.repeat(lambda: self.watch.tracer.export(), TICK_SECONDS / 2)
        if exporter.sends("metrics"):
            self.guard.repeat(self._export_metrics_if_due, min(TICK_SECONDS, exporter.settings.metric_interval))

    async def _export_metrics_if_due(self) -> None:
        # Series need their run's id, and a job that is over must not be sent for ever.
        is_running = self.job.run_id != "unknown" and any(not member.has_ended for member in self.job.roster.members)
        may_be_early = time.monotonic() >= self._early_export_from
        if is_running and time.monotonic() >= self._metrics_due_at:
            self._metrics_due_at = time.monotonic() + exporter.settings.metric_interval - 0.05
            await self.export_metrics()
        elif is_running and may_be_early and federation.alerting_facts(self.job) != self._exported_facts:
            # A verdict may flap, and the roll-ups of a large job take long to work out.
            self._early_export_from = time.monotonic() + policy_for(self.job.roster.world_size).grace_seconds
            self._export_job_series()

    async def export_metrics(self) -> None:
        self._export_job_series()

    def _export_job_series(self) -> None:
        if exporter.sends("metrics") and self.job.role.sees_whole_job:
            self._exported_facts = federation.alerting_facts(self.job)
            federation.export_job_series(self.job)

    def abort(self, lines: list[str]) -> None:
        if not self.job.has_spokesman:
            self.console.say(lines)
        for run in self.console.runs.values():
            run.send({"abort": True})
