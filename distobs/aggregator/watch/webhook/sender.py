"""Sends the posts in order, without ever holding the watch loop up."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from distobs.aggregator.job import Job
from distobs.aggregator.watch.webhook import request
from distobs.aggregator.watch.webhook.formats import Document, format_for
from distobs.aggregator.watch.webhook.message import Message
from distobs.config import Settings, webhook_format
from distobs.host import tasks
from distobs.host.log import log
from distobs.model.findings import Finding
from distobs.model.text import plural

MAX_QUEUED = 100
PAUSES_SECONDS = (1.0, 2.0, 4.0, 8.0)  # between the tries of one post


class Webhook:
    """Owns a queue of posts, and a task on the event loop that sends them."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._format = format_for(settings)
        self._url = self._format.address(settings.webhook or "")
        self._warn = warn
        self._queue: deque[bytes] = deque()  # the first is being sent
        self._failure: request.Failure | None = None  # of the last try
        self._not_before = 0.0
        # It ends with the queue, so a job that `distobs serve` has moved on from leaves no task behind.
        self._sender: asyncio.Task[None] | None = None

    def post(self, message: Message) -> None:
        if len(self._queue) >= MAX_QUEUED:
            self._warn(f"the webhook is {MAX_QUEUED} findings behind, and misses further ones until it catches up.")
        elif document := self._format.write(message):
            self._enqueue(document)

    def resolve_all_but(self, standing: Iterable[Finding]) -> None:
        """These posts are queued beyond the limit, or an alert would stay open. There is one for each alert at most."""
        for document in self._format.resolve_all_but(standing):
            self._enqueue(document)

    async def flush(self, timeout: float) -> None:
        """For the end of a job. Warns of what is left."""
        if self._sender is not None:
            await asyncio.wait([self._sender], timeout=timeout)
        if self._queue:
            why = self._failure or "it has not answered yet"
            self._warn(f"{plural(len(self._queue), 'post')} to the webhook could not be sent before the end: {why}")

    def _enqueue(self, document: Document) -> None:
        self._queue.append(msgspec.json.encode(document))
        if self._sender is None or self._sender.done():
            self._sender = tasks.spawn(self._send_all())

    async def _send_all(self) -> None:
        while self._queue:
            try:
                await self._deliver(self._queue[0])
            finally:
                self._queue.popleft()

    async def _deliver(self, body: bytes) -> None:
        for pause in (0.0, *PAUSES_SECONDS):
            await asyncio.sleep(max(pause, self._not_before - time.monotonic()))
            failure = await request.post(self._url, body, self._settings)
            self._failure = failure
            if failure is None:
                return
            log.warning("the webhook has failed: %s", failure)
            self._not_before = time.monotonic() + failure.pause
            if not failure.may_pass:
                self._warn(f"the webhook refused a finding: {failure}")
                return
        self._warn(f"the webhook did not take a finding in {len(PAUSES_SECONDS) + 1} tries: {self._failure}")


def webhook_of(job: Job, warn: Callable[[str], None]) -> Webhook | None:
    settings = job.settings
    if not settings.webhook:
        return None
    if settings.webhook_key or webhook_format(settings) != "pagerduty":
        return Webhook(settings, warn)
    if job.role.sees_whole_job:  # or every node would say it
        warn("nothing is sent to PagerDuty: set DISTOBS_WEBHOOK_KEY to the service's integration key.")
    return None
