"""What /profile and /flame keep of one job."""

from __future__ import annotations

import asyncio

KEPT_SECONDS = 600.0


class Profiles:
    """The last profile's traces, for a while, and whether one is being taken. Used on the event loop."""

    def __init__(self) -> None:
        self.traces: dict[int, bytes] = {}  # each rank's latest
        self.is_profiling = False
        self.is_sampling = False
        self._expiry: asyncio.TimerHandle | None = None

    def clear_traces(self) -> None:
        """Drops the last profile's traces, and its timer, which would take the new ones before their time."""
        self.traces.clear()
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self.traces.clear)
