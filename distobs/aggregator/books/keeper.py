"""Keeps a run's books up to date, and its record and address on disk."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from distobs.aggregator.books.books import ASKING_SECONDS
from distobs.aggregator.job import Job
from distobs.host import storage, tasks
from distobs.host.log import log, tolerating
from distobs.model.runs.record import WRITE_SECONDS, RunRecord
from distobs.model.scale import policy_for
from distobs.runs import address, store
from distobs.runs.address import RunAddress

NOTE_SECONDS = 0.9
FIRST_WRITE_SECONDS = 2.0  # a short run needs its lines soon, so the interval grows from this
_SLOWING = 1.5
STORAGE_SECONDS = 5.0  # the folder may be on the very file system that the job hangs on
LAST_WRITE_SECONDS = 1.5  # all that this can add to the end of a job
CLOSING_SECONDS = 5.0
_PRUNING_SECONDS = 600.0


class RecordKeeper:
    """Owns the schedule of one job's books and of its record. Used on the event loop."""

    def __init__(self, job: Job, warn: Callable[[str], None], own_address: Callable[[], RunAddress | None]) -> None:
        self.path: Path | None = None  # once a record has been written
        # Under Ray, whose nodes may not share a folder: the record from the last aggregator, and the way to the next.
        self.handed_over: RunRecord | None = None
        self.on_save: Callable[[RunRecord, RunAddress | None], None] | None = None
        self._job = job
        self._warn = warn
        self._own_address = own_address
        self._left_address: RunAddress | None = None
        self._noted_at = 0.0
        self._written_at = 0.0
        self._interval = FIRST_WRITE_SECONDS
        self._news: object = None  # as of the last write
        self._closed: object = None  # the news with which the books were closed
        self._has_read = False
        self._may_write = True
        self._is_discarded = False
        self._saving: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()

    def _what_is_new(self) -> object:
        job = self._job
        findings = [(finding.kind, finding.severity) for finding in job.verdict.findings]
        ended = all(member.has_ended for member in job.roster.members)
        return job.roster.attempt, job.verdict.state, ended, findings

    def _note(self, closing_seconds: float = 0.0) -> None:
        job = self._job
        job.books.note(job.state(job.snapshot()), closing_seconds)
        self._noted_at = time.monotonic()

    async def keep(self) -> None:
        """Called twice a second. It waits for no write, so that the books go on while a file system hangs."""
        job = self._job
        news = self._what_is_new()
        if not job.roster.members or news == self._closed:
            return
        now = time.monotonic()
        policy = policy_for(job.roster.world_size)
        is_idle = self._saving is None or self._saving.done()
        is_due = is_idle and (news != self._news or now - self._written_at >= self._interval)
        if is_due or now - self._noted_at >= max(NOTE_SECONDS, policy.refresh_seconds):
            self._note()
        if is_due:
            self._news = news
            self._written_at = now
            if policy.sends_deltas:
                self._interval = WRITE_SECONDS
            elif any(attempt.steps for attempt in job.books.attempts[-1:]):
                self._interval = min(WRITE_SECONDS, _SLOWING * self._interval)
            self._saving = tasks.spawn(self._save(ASKING_SECONDS))

    async def close(self) -> None:
        """All ranks have ended, and the rules have had their last word."""
        self._closed = self._what_is_new()
        self._note(CLOSING_SECONDS)
        await asyncio.wait([tasks.spawn(self._save(LAST_WRITE_SECONDS / 3))], timeout=LAST_WRITE_SECONDS)

    def discard(self) -> None:
        """Its rank has become part of another run."""
        self._is_discarded = True
        self.on_save = None
        tasks.spawn(self._delete())

    async def _delete(self) -> None:
        folder = store.run_folder(self._job.settings.state_dir, self._job.run_id)
        async with self._turn:
            with tolerating("a record cannot be deleted", OSError, asyncio.TimeoutError):
                await storage.call(folder, partial(store.discard, folder), STORAGE_SECONDS)

    async def _save(self, asking_seconds: float) -> None:
        job = self._job
        if not job.role.sees_whole_job or not job.books.attempts:
            return
        root = job.settings.state_dir
        folder = store.run_folder(root, job.run_id)
        await job.books.ask_ranks(asking_seconds)
        async with self._turn:
            if self._is_discarded:
                return
            try:
                if not self._has_read:
                    await self._go_on_from(folder / store.FILE_NAME)
                if self._may_write:
                    writing = partial(store.write, job.books.latest_record(), folder)
                    self.path = await storage.call(folder, writing, STORAGE_SECONDS)
                await self._keep_address(folder)
            except (OSError, asyncio.TimeoutError) as error:
                log.warning("the run's record cannot be saved", exc_info=error)
                reason = getattr(error, "strerror", None) or f"no answer within {STORAGE_SECONDS:g} s"
                # It begins as a bundle's does, so that one bad folder is one warning.
                self._warn(f"the evidence cannot be saved in {root}: {reason}. Nor can the run's record.")
            if self.on_save:
                self.on_save(job.books.latest_record(), self._left_address)

    async def _keep_address(self, folder: Path) -> None:
        """Without one, commands on other hosts make do with the record and the bundles."""
        with tolerating("the run's address cannot be kept", OSError, asyncio.TimeoutError):
            left = self._left_address
            if self._closed != self._what_is_new():
                if left is None:
                    self._left_address = await storage.call(
                        folder, partial(self._leave_address, folder), STORAGE_SECONDS
                    )
            elif left is not None:
                self._left_address = None
                await storage.call(folder, partial(address.remove, left, folder), STORAGE_SECONDS)

    def _leave_address(self, folder: Path) -> RunAddress | None:
        if own := self._own_address():
            address.write(own, folder)
        return own

    async def _go_on_from(self, path: Path) -> None:
        try:
            reading = partial(_read_earlier, path)
            if stored := self.handed_over or await storage.call(path.parent, reading, STORAGE_SECONDS):
                self._job.books.take_over(stored)
        except store.NewerRecordError as error:
            self._may_write = False
            self._warn(f"this attempt will not be recorded: {error}")
        except store.RecordError as error:
            self._warn(f"this run's record begins anew, and the old one is kept as {_aside(path).name}: {error}")
        self._has_read = True
        tasks.spawn(self._prune())

    async def _prune(self) -> None:
        root = Path(self._job.settings.state_dir)
        with tolerating("old records cannot be deleted", OSError, asyncio.TimeoutError):
            await storage.call(root / store.FILE_NAME, partial(store.prune, root), _PRUNING_SECONDS)


def _aside(path: Path) -> Path:
    return path.with_suffix(".damaged")


def _read_earlier(path: Path) -> RunRecord | None:
    if not path.exists():
        return None
    path.open("rb").close()  # an OSError may pass, and must not be taken for damage
    try:
        return store.read(path)
    except store.NewerRecordError:
        raise
    except store.RecordError:
        path.replace(_aside(path))
        raise
