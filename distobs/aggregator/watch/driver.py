"""An exception in a worker's last call fails its run, unless the driver has dealt with it and ended well."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal

from distobs.diagnosis.workers import errors
from distobs.model.snapshot import Snapshot

PATIENCE_SECONDS = 8.0  # Ray ends the workers first, and then the driver may have its own cluster to shut down
DriverState = Literal["unknown", "running", "succeeded"]


class DriverEnd:
    """Knows since when the verdict has waited for the driver. Used on the event loop."""

    def __init__(self) -> None:
        self.state: Callable[[], DriverState] = lambda: "unknown"
        self._awaited_since: float | None = None
        self._has_given_up = False

    def is_awaited(self, snapshot: Snapshot) -> bool:
        if self.state() != "running" or not errors.only_calls_have_failed(snapshot):
            return False
        self._awaited_since = self._awaited_since or time.monotonic()
        self._has_given_up = time.monotonic() - self._awaited_since >= PATIENCE_SECONDS
        return not self._has_given_up

    def applied_to(self, snapshot: Snapshot) -> Snapshot:
        """A failure that has been announced stays one."""
        is_caught = self.state() == "succeeded" and not self._has_given_up and errors.only_calls_have_failed(snapshot)
        return errors.as_caught(snapshot) if is_caught else snapshot
