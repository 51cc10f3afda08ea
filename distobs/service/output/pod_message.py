"""The termination message of a job that has no `distobs run` to write it."""

from __future__ import annotations

import asyncio
import time
from functools import partial

from distobs.aggregator.watch.summary import summary
from distobs.host import storage
from distobs.service.base import Service
from distobs.service.output.termination_log import TerminationLog

REFRESH_SECONDS = 10.0
_WRITE_SECONDS = 1.0
_NOT_THE_END = f"  distobs did not see the end. This is from up to {REFRESH_SECONDS:g} s before the container stopped."


class PodMessage:
    """Keeps the summary so far in the file, since the agent dies unwarned with its container's first process.

    Used on the event loop.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._log: TerminationLog | None = None
        self._lock = asyncio.Lock()  # an earlier summary must not overtake the last one
        self._is_final = False
        self._news: object = None
        self._due_at = 0.0

    async def refresh(self) -> None:
        """Writes at once if the findings have changed."""
        job = self._service.job
        watch = self._service.watch
        if self._is_final or job.run_id == "unknown":
            return
        findings = [(each.finding.kind, each.finding.severity, each.cleared) for each in job.episodes.all]
        news = (findings, watch.last_incident, job.relayed)
        if news != self._news or time.monotonic() >= self._due_at:
            self._news = news
            self._due_at = time.monotonic() + REFRESH_SECONDS
            await self._write([*summary(job, watch), _NOT_THE_END])

    async def conclude(self, lines: list[str]) -> None:
        self._is_final = True
        await self._write(lines)

    async def _write(self, lines: list[str]) -> None:
        path = self._service.settings.termination_log
        console = self._service.console
        if path is None or console.runs:
            return
        async with self._lock:
            try:
                await storage.call(path, partial(self._replace, path, lines), _WRITE_SECONDS)
            except asyncio.TimeoutError:
                console.warn("DISTOBS_TERMINATION_LOG cannot be written: it does not answer.")
            except OSError as error:
                console.warn(f"DISTOBS_TERMINATION_LOG cannot be written: {error.strerror}.")

    def _replace(self, path: str, lines: list[str]) -> None:
        self._log = self._log or TerminationLog(path, command_runs=True)
        self._log.write("distobs: " + "\n".join(lines) + "\n")
