"""Posts findings to the operator's webhook, in order, without ever holding the watch loop up."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

import aiohttp
import msgspec

from distobs.host import tasks
from distobs.host.log import log
from distobs.model.findings import Finding

MAX_QUEUED = 100
TRIES = 3
TIMEOUT_SECONDS = 5.0


class Webhook:
    """Owns a queue of posts, and a task on the event loop that sends them."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        self._url = url
        self._warn = warn
        self._queue: deque[bytes] = deque()
        # It ends with the queue, so a job that `distobs serve` has moved on from leaves no task behind.
        self._sender: asyncio.Task[None] | None = None

    def post(self, event: str, run_id: str, finding: Finding, incident: str | None) -> None:
        # Chat services show `text`, and take these three characters for markup.
        text = f"distobs {run_id}: {finding.severity.upper() if event == 'found' else 'cleared:'} {finding.summary}"
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        document = {"event": event, "run_id": run_id, "text": text, "finding": finding, "incident": incident}
        if len(self._queue) >= MAX_QUEUED:
            self._warn(f"the webhook is {MAX_QUEUED} findings behind, and misses further ones until it catches up.")
            return
        self._queue.append(msgspec.json.encode(document))
        if self._sender is None or self._sender.done():
            self._sender = tasks.spawn(self._send_all())

    async def flush(self, timeout: float) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender], timeout=timeout)

    async def _send_all(self) -> None:
        while self._queue:
            body = self._queue.popleft()
            for attempt in range(TRIES):
                await asyncio.sleep(attempt)
                trouble = await self._send(body)
                if not trouble:
                    break
            else:
                self._warn(f"the webhook did not take a finding: {trouble}")

    async def _send(self, body: bytes) -> str:
        """Returns what went wrong, if anything: only the kind of failure, since the URL is a secret."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as client,
                client.post(
                    self._url, data=body, headers={"Content-Type": "application/json"}, allow_redirects=False
                ) as reply,
            ):
                return "" if reply.status < 300 else f"HTTP {reply.status}"
        except Exception as error:
            log.warning("the webhook has failed", exc_info=error)
            return type(error).__name__
