"""The hub: one process beside a Ray driver, which is to the job's agents on all nodes what `distobs run` is on one.

Ray forwards a worker's output only while the job lasts, and drops lines that resemble another worker's. So findings and
summaries come here, and go to the driver's own output.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from distobs.config import Settings
from distobs.host import storage, tasks
from distobs.host.log import log, tolerating
from distobs.protocol.wire import RunNews
from distobs.runs import address, store
from distobs.runs.soundness import check_record
from distobs.service.output.console import Console
from distobs.service.ray import messages
from distobs.service.ray.groups import JobGroup, JobGroups, name_in
from distobs.service.ray.messages import Assignment, Greeting, GroupClaim, JobNews, RecordCopy, Sibling, Withdrawal

GREETING_SECONDS = 5.0
HANDOVER_SECONDS = 5.0  # that an attempt waits for the last record of the one before it
STORAGE_SECONDS = 5.0
MAX_STRANGERS = 256  # connections that have not shown the token yet
MAX_NODES = 65536
MAX_SIBLINGS = 32


@dataclass(eq=False)
class AgentLine:
    """The connection of one agent."""

    writer: asyncio.StreamWriter
    group: JobGroup | None = None  # if it has that group's rank 0
    generation: str = ""
    url: str | None = None
    is_done: bool = False
    linger: float = 0.0

    def send(self, message: RunNews | dict[str, messages.FromHub]) -> None:
        if not self.writer.is_closing():
            self.writer.write(msgspec.json.encode(message) + b"\n")


class Hub:
    """Owns the job's groups and the agents' connections. Used on the event loop."""

    def __init__(self, settings: Settings, job: str, token: str, console: Console) -> None:
        self.groups = JobGroups(job)
        self.lines: list[AgentLine] = []
        self._settings = settings
        self._token = token
        self._console = console
        self._news: RunNews = {}  # what an agent is told when it connects
        self._expected: set[str] = set()  # nodes whose agents have not connected yet
        self._strangers = 0
        self._has_aborted = False
        self._other_summary: list[str] | None = None  # of an agent that leads no group, as under `distobs serve`
        self._unsaved: dict[JobGroup, RecordCopy | Withdrawal] = {}
        self._saving: asyncio.Task[None] | None = None
        self._met: dict[str, int] = {}  # how many agents of each node are connected

    @property
    def is_done(self) -> bool:
        is_saving = self._saving is not None and not self._saving.done()
        return not self._expected and not is_saving and all(line.is_done for line in self.lines)

    @property
    def was_told_to_end(self) -> bool:
        return self._has_aborted or "cancelled" in self._news

    def expect(self, node: str) -> None:
        if node not in self._met and len(self._expected) < MAX_NODES:
            self._expected.add(node)

    def tell(self, news: RunNews) -> None:
        self._news |= news
        for line in self.lines:
            line.send(news)

    def summary(self) -> list[str] | None:
        return self.groups.summary() if self.groups.by_key else self._other_summary

    @property
    def has_unheard_agents(self) -> bool:
        return bool(self._expected)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), tolerating("an agent's connection has broken", OSError, ValueError):
            node = await self._greeted(reader)
            if node is None:
                return
            line = AgentLine(writer)
            self.lines.append(line)
            self._met[node] = self._met.get(node, 0) + 1
            self._expected.discard(node)
            try:
                line.send(self._news)
                line.send({"ray": self._job_news()})
                async for text in reader:
                    await self._receive(line, json.loads(text))
            finally:
                self.lines.remove(line)
                self._met[node] -= 1
                if not self._met[node]:
                    del self._met[node]
                self._end(line)

    async def _greeted(self, reader: asyncio.StreamReader) -> str | None:
        """The agent's node, if it has the token. A stranger is read no further than a greeting can be long."""
        if self._strangers >= MAX_STRANGERS:
            return None
        self._strangers += 1
        try:
            text = await asyncio.wait_for(reader.readexactly(messages.GREETING_BYTES), GREETING_SECONDS)
            greeting = msgspec.json.decode(text, type=Greeting)
        except (asyncio.TimeoutError, asyncio.IncompleteReadError, msgspec.DecodeError) as error:
            log.info("a connection is not an agent's", exc_info=error)
            return None
        finally:
            self._strangers -= 1
        return greeting.node if hmac.compare_digest(greeting.token.encode(), self._token.encode()) else None

    async def _receive(self, line: AgentLine, message: dict[str, Any]) -> None:
        if "ray" in message:
            said = msgspec.convert(message["ray"], messages.ToHub)
            if isinstance(said, GroupClaim):
                await self._assign(line, said)
            elif self._leads(line):
                self._keep(line, said)
        if "say" in message:
            self._console.write(message["say"])
        if summary := message.get("summary"):
            if line.group and self._leads(line):
                line.group.summary = summary
            elif not line.group and not message.get("quiet"):
                self._other_summary = summary
                self.groups.note_survivor(summary)
        if "abort" in message:
            self._has_aborted = True
            for run in self._console.runs.values():
                run.send({"abort": True})
        if "done" in message:
            line.linger = message.get("linger", 0.0)
            self._end(line)

    @staticmethod
    def _leads(line: AgentLine) -> bool:
        return line.group is not None and line.group.generation == line.generation

    async def _assign(self, line: AgentLine, claim: GroupClaim) -> None:
        earlier = self.groups.by_key.get(claim.key)
        deadline = time.monotonic() + HANDOVER_SECONDS
        while earlier and time.monotonic() < deadline and any(e.group is earlier and not e.is_done for e in self.lines):
            await asyncio.sleep(0.05)
        group = self.groups.admit(claim)
        line.group = group
        line.generation = claim.generation
        line.url = claim.url
        line.send({"ray": Assignment(self.groups.job, group.run_id, group.restarts, group.record)})
        self._spread_job_news()

    def _end(self, line: AgentLine) -> None:
        was_live = line.group is not None and not line.is_done
        line.is_done = True
        if was_live:
            self._spread_job_news()

    def _job_news(self) -> JobNews:
        live = [
            Sibling(line.group.run_id, name_in(line.group.run_id), line.url)
            for line in self.lines
            if line.group and line.url and not line.is_done and self._leads(line)
        ]
        return JobNews(live[:MAX_SIBLINGS], can_abort=bool(self._console.runs))

    def _spread_job_news(self) -> None:
        news = self._job_news()
        for line in self.lines:
            if line.group:
                line.send({"ray": news})

    def _keep(self, line: AgentLine, said: RecordCopy | Withdrawal) -> None:
        """Also on the driver's node, which may not share DISTOBS_DIR with the group's."""
        assert line.group is not None
        group = line.group
        if isinstance(said, Withdrawal):
            self.groups.withdraw(group)
            line.group = None
            self._spread_job_news()
        else:
            check_record(said.record)
            group.record = said.record
        self._unsaved[group] = said
        if self._saving is None or self._saving.done():
            self._saving = tasks.spawn(self._save())

    async def _save(self) -> None:
        while self._unsaved:
            group = next(iter(self._unsaved))
            folder = store.run_folder(self._settings.state_dir, group.run_id)
            writing = partial(_write, group, self._unsaved.pop(group), folder)
            with tolerating("a group's record cannot be saved", OSError, asyncio.TimeoutError):
                await storage.call(folder, writing, STORAGE_SECONDS)


def _write(group: JobGroup, copy: RecordCopy | Withdrawal, folder: Path) -> None:
    """On a thread."""
    if isinstance(copy, Withdrawal):
        store.discard(folder)
        return
    store.write(copy.record, folder)
    if copy.address and copy.address != group.address:
        is_shared = address.read(folder) == copy.address
        group.other_host = None if is_shared else copy.address.host
        if not is_shared:
            address.write(copy.address, folder)
    elif group.address and not copy.address:
        address.remove(group.address, folder)
    group.address = copy.address
