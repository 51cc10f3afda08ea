"""Notices that this process has stood still, so that it does not take its own silence for that of others."""

from __future__ import annotations

import time

PAUSE_SECONDS = 2.0
CATCH_UP_SECONDS = 5.0  # for broken connections to be made again, and for a report over each


class Pauses:
    """Keeps the time that the process has spent not computing, and sees it jump. Used on the event loop."""

    def __init__(self) -> None:
        self._idle_clock = time.monotonic() - time.process_time()
        self._caught_up_at = 0.0

    async def tick(self) -> None:
        """To be called at least once a second."""
        self.is_catching_up()

    def is_catching_up(self) -> bool:
        """Time spent computing is no pause, or a busy aggregator would never judge."""
        now = time.monotonic()
        before = self._idle_clock
        self._idle_clock = now - time.process_time()
        if self._idle_clock - before > PAUSE_SECONDS:
            self._caught_up_at = now + CATCH_UP_SECONDS
        return now < self._caught_up_at
