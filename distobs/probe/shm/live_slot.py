"""A slot that several threads keep up to date, none of which may wait for another."""

from __future__ import annotations

import threading
from collections.abc import Callable

from distobs.probe.attachment import attachment


class LiveSlot:
    """Calls `write`, which publishes the slot, on one thread at a time and again for each new file."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write
        self._stale = False
        self._writing = threading.Lock()
        attachment.on_attach.append(self._attached)

    def refresh(self) -> None:
        """Whoever is writing at this moment writes once more."""
        self._stale = True
        while self._stale and attachment.folder and self._writing.acquire(blocking=False):
            try:
                self._stale = False
                self._write()
            finally:
                self._writing.release()

    def _attached(self) -> None:
        self._writing = threading.Lock()  # after a fork, its holder may be gone
        self.refresh()
