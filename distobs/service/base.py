"""What an agent and a lone aggregator have in common: a job, its watch loop and a server."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from distobs.aggregator import roles
from distobs.aggregator.cluster.links import Link
from distobs.aggregator.cluster.roster import RefusedError
from distobs.aggregator.job import Job
from distobs.aggregator.metrics import federation
from distobs.aggregator.watch.loop import Watch
from distobs.config import Settings
from distobs.export.otlp import exporter
from distobs.host import tasks
from distobs.host.addresses import own_url
from distobs.host.log import hint, log
from distobs.model.secrets import mask_text, remember
from distobs.protocol.wire import Digest, Notice, Welcome
from distobs.service import log_file
from distobs.service.console import Console
from distobs.web.context import Frontend
from distobs.web.server import Server

TICK_SECONDS = 1.0
FLUSH_SECONDS = 1.7  # all that a collector can add to the end of a job
SCRAPED_LATELY_SECONDS = 300.0


class Service:
    def __init__(self, settings: Settings, console: Console, node_name: str) -> None:
        self.settings, self.console, self.node_name = settings, console, node_name
        self.control_token = settings.token or secrets.token_urlsafe(24)
        self.read_token = secrets.token_urlsafe(24)
        self.aggregator_url: str | None = None
        self.frontend = Frontend()
        self.scraped_at: float | None = None
        self.on_scrape: Callable[[], None] = self._note_scrape
        self.server = Server(self)
        self.stirred = asyncio.Event()  # something has happened that the watch loop should not sleep through
        self._metrics_due_at = 0.0
        self._watch(Job(settings, "unknown", 0, roles.NODE, self.say))

    def _note_scrape(self) -> None:
        self.scraped_at = time.monotonic()

    @property
    def is_scraped(self) -> bool:
        return self.scraped_at is not None and time.monotonic() - self.scraped_at < SCRAPED_LATELY_SECONDS

    def begin_job(self, run_id: str, attempt: int, role: roles.Role | None = None, partial: bool = False) -> None:
        role = role or roles.STANDALONE  # SHIM, as are the default and `partial`
        self.job.roster.is_abandoned = True
        self._watch(Job(self.settings, run_id, attempt, role, self.say))

    def _watch(self, job: Job) -> None:
        self.job = job
        self.watch = Watch(job, self.say, self.console.warn, self.node_name)

    def url(self, port: int, anywhere: str = "") -> str:
        return own_url(self.settings, port, anywhere)

    def admit(self, digest: Digest, link: Link) -> Welcome:
        job = self.job
        if not job.role.sees_whole_job:
            raise RefusedError("this agent is not the aggregator")
        job.roster.accept(digest, link)
        if any(state.ending for state in digest.ranks):
            self.stirred.set()
        return Welcome(job.run_id, job.roster.attempt, self.read_token, socket.gethostname(), job.roster.own_ranks)

    def say(self, lines: list[str], ranks: list[int]) -> None:
        self.console.say(lines)
        self.notify(Notice("say", lines), ranks[:64])

    def notify(self, notice: Notice, ranks: Iterable[int] | None = None) -> Awaitable[object]:
        """Tell those ranks' nodes, or all nodes."""
        roster = self.job.roster
        members = roster.members if ranks is None else [member for rank in ranks if (member := roster.holder(rank))]
        links = {member.digest.node: member.link for member in members}
        return asyncio.gather(*(self.spawn(link.send(notice)) for link in links.values()))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        return tasks.spawn(work)

    async def repeat(
        self, work: Callable[[], Awaitable[None]], seconds: float, early: asyncio.Event | None = None
    ) -> None:
        """A fault of ours is one warning, and the next round still runs."""
        early = early or asyncio.Event()
        while True:
            early.clear()
            await self._run_round(work)
            await asyncio.sleep(min(0.05, seconds))
            # Not `wait_for`, which before Python 3.12 loses a cancellation that comes together with the event.
            timer = asyncio.get_running_loop().call_later(seconds - 0.05, early.set)
            try:
                await early.wait()
            finally:
                timer.cancel()

    async def _run_round(self, work: Callable[[], Awaitable[None]]) -> None:
        """In a task of its own, or a round that awaits something cancelled would end all rounds in silence."""
        running = asyncio.create_task(self.guarded(work))
        try:
            await asyncio.wait([running])
        finally:
            running.cancel()
        try:
            running.result()
        except asyncio.CancelledError as error:
            self._note_internal_error(error)

    async def guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self._note_internal_error(error)

    def _note_internal_error(self, error: BaseException) -> None:
        log.error(tasks.INTERNAL_ERROR, exc_info=error)
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)] or ["the agent"]
        reason = mask_text(str(error)).partition("\n")[0][:300]
        fault = f"internal error in {functions[-1]}: {type(error).__name__}: {reason}"
        self.console.warn(f"{fault}. Training goes on. {hint(self.settings.log)}")

    def report_faults(self, file: log_file.LogFile | None) -> None:
        """From now on, what fails in a task or a callback of this loop is logged, and so is a failure of the log."""
        remember([self.control_token, self.read_token])
        asyncio.get_running_loop().set_exception_handler(self._handle_exception)

        async def check_log() -> None:
            if file is not None and file.trouble:
                self.console.warn(f"the log cannot be written to {file.path}: {file.trouble}. Training goes on.")

        if file is not None:
            self.spawn(self.repeat(check_log, TICK_SECONDS))

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, trouble: dict[str, Any]) -> None:
        """The libraries report a client's broken connection here too, and that is no reason for a warning."""
        error = trouble.get("exception")
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        is_in_our_code = any(frame.f_globals.get("__name__", "").startswith("distobs.") for frame, _ in frames)
        if error and (trouble["message"] == tasks.INTERNAL_ERROR or ("handle" in trouble and is_in_our_code)):
            self._note_internal_error(error)
        else:
            log.warning("%s", trouble["message"], exc_info=error)

    async def look(self) -> None:
        await self.watch.look()
        if finding := self.watch.abort_is_due():
            lines = [f"ending the job, which has been critical for {self.settings.abort_after:g} s: {finding.summary}"]
            self.notify(Notice("abort", lines))
            self.abort(lines)

    def start_export(self) -> None:
        exporter.start(os.environ, self.console.warn)
        loops = {
            "traces": (lambda: self.watch.tracer.export(), TICK_SECONDS / 2),
            "metrics": (self._export_metrics_if_due, min(TICK_SECONDS, exporter.settings.metric_interval)),
        }
        for signal, loop in loops.items():
            if exporter.sends(signal):
                self.spawn(self.repeat(*loop))

    async def _export_metrics_if_due(self) -> None:
        if self.is_exportable and time.monotonic() >= self._metrics_due_at:
            self._metrics_due_at = time.monotonic() + exporter.settings.metric_interval - 0.05
            await self.export_metrics()

    @property
    def is_exportable(self) -> bool:
        """Series need their run's id, and a job that is over must not be sent for ever."""
        return self.job.run_id != "unknown" and any(not member.has_ended for member in self.job.roster.members)

    async def export_metrics(self) -> None:
        if exporter.sends("metrics") and self.job.role.sees_whole_job:
            federation.export_job_series(self.job)

    def abort(self, lines: list[str]) -> None:
        self.console.say(lines)
        for run in self.console.runs.values():
            run.send(abort=True)
