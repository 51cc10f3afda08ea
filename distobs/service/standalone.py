"""An aggregator of its own, which outlives the job's nodes. It watches one job at a time."""

from __future__ import annotations

import asyncio
import heapq
import os
import signal
import time

from distobs.aggregator import roles
from distobs.aggregator.cluster.links import Link
from distobs.aggregator.cluster.roster import NodeRefusedError
from distobs.aggregator.job import AttemptEnd
from distobs.aggregator.watch.summary import summary
from distobs.config import Settings
from distobs.export.otlp import exporter
from distobs.host.addresses import pages_url
from distobs.protocol.wire import Digest, Notice, Welcome
from distobs.service.base import FLUSH_SECONDS, TICK_SECONDS, Service
from distobs.service.output import log_file
from distobs.service.output.console import Console
from distobs.service.run_names import new_run_id


class Standalone(Service):
    """`distobs serve`: begins a new Job for each job that it meets, and sums each up. Used on the event loop."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, Console("", lambda: None, lambda: None), "serve")
        self.begin_job(settings.run_id or "unknown", 0, roles.STANDALONE)
        self._started_at = time.monotonic()

    def admit(self, digest: Digest, link: Link) -> Welcome:
        if not self.job.roster.knows(digest.node):
            self._meet(digest)
        return super().admit(digest, link)

    def _meet(self, digest: Digest) -> None:
        key = digest.job, digest.run_id
        running = any(member.is_running for member in self.job.roster.members)
        if key != self.job.key and running:
            raise NodeRefusedError(f"it is watching another job, {self.job.run_id}")
        # The same command, run again after a clean end, is a new run rather than a restart.
        if key != self.job.key or (not running and self.job.verdict.state in ("finished", "cancelled")):
            # If this process replaces another, the agents still know what that one called the run.
            run_id, attempt = digest.resumes or (new_run_id(), 0)
            self.begin_job(digest.run_id or self.settings.run_id or run_id, max(0, attempt), roles.STANDALONE)
            self.job.key = key
            age = time.monotonic() - self._started_at
            self.watch.tracer.takes_over = any(state.uptime > age for state in digest.ranks)
            self.console.say([f"watching run {self.job.run_id} with {digest.world_size} ranks"])

    def _tellers(self, ranks: list[int]) -> list[int]:
        """The job's own log has every finding too: on the first node that can still be reached."""
        reachable = (member.ranks[0] for member in self.job.roster.members if member.is_fresh and member.ranks)
        return [*heapq.nsmallest(1, reachable), *super()._tellers(ranks)]

    async def look(self) -> None:
        if self.is_catching_up:
            return
        await self.judge()
        job = self.job
        members = job.roster.members
        ended = members and all(m.has_ended for m in members) and len(job.snapshot().ranks) == job.roster.world_size
        end = job.end if job.end and job.end.attempt == job.roster.attempt else None
        if ended and end is None:
            await self.watch.look(final=True)
            await self.record_keeper.close()
            await self.watch.tracer.export()
            await self.export_metrics()
            lines = summary(job, self.watch, self.record_keeper.path)
            job.end = AttemptEnd(job.roster.attempt, lines, time.monotonic(), awaits_scrape=self.is_scraped)
            self.console.say(lines)
            self.notify(Notice("over", lines, linger=self.is_scraped))
        elif end and end.awaits_scrape and (self.scraped_at or 0) > end.at:
            end.awaits_scrape = False
            self.notify(Notice("over", end.summary))


async def serve(settings: Settings) -> None:
    """Until SIGTERM or Ctrl-C. Raises OSError if the port cannot be had."""
    file = log_file.start(settings, "the aggregator")
    service = Standalone(settings)
    stop = asyncio.Event()
    service.report_faults(file)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await service.server.start(None)
    port = await service.server.listen(settings.port)
    service.console.say([f"aggregator at {pages_url(settings, port)}, process {os.getpid()}"])
    service.start_periodic_tasks()
    service.guard.repeat(service.look, TICK_SECONDS, service.has_news)
    await stop.wait()
    if service.watch.webhook:
        await service.watch.webhook.flush(FLUSH_SECONDS)
    await exporter.flush(time.monotonic() + FLUSH_SECONDS)
    await service.console.let_go()
    await service.server.stop()
    if file is not None:
        file.drain(FLUSH_SECONDS)
