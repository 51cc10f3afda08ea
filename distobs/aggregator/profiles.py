"""What /profile and /flame keep of one job."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass

KEPT_SECONDS = 600.0
MAX_KEPT_BYTES = 256 << 20


@dataclass
class KeptTrace:
    content: bytes
    taken_at: float
    expiry: asyncio.TimerHandle

    @property
    def age(self) -> float:
        return time.monotonic() - self.taken_at


class Profiles:
    """Each rank's latest trace, for a while, and whether a profile is being taken. Used on the event loop."""

    def __init__(self) -> None:
        self.traces: dict[int, KeptTrace] = {}  # the oldest first
        self.is_profiling = False
        self.is_sampling = False

    def keep(self, taken: dict[int, bytes]) -> list[int]:
        """Returns the ranks whose new traces fit. Other ranks' earlier ones go only to make room, the oldest first."""
        kept = []
        size = 0
        for rank, content in taken.items():
            if size + len(content) > MAX_KEPT_BYTES:
                continue
            size += len(content)
            kept.append(rank)
            self._drop(rank)
            expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._drop, rank)
            self.traces[rank] = KeptTrace(content, time.monotonic(), expiry)
        while sum(len(trace.content) for trace in self.traces.values()) > MAX_KEPT_BYTES:
            self._drop(next(iter(self.traces)))
        return kept

    def _drop(self, rank: int) -> None:
        """With its timer, which would take the rank's next trace before its time."""
        if trace := self.traces.pop(rank, None):
            trace.expiry.cancel()
