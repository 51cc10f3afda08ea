"""What this rank's dumpers are doing, kept in its file so that it can be read while the rank is frozen."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from distobs.probe.session import session
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.recorder import recorder

KEPT_CAPTURES = 10
Status = Callable[[], dict[str, Any]]


class Board:
    def __init__(self) -> None:
        self.port: int | None = None  # 0: the script wants the routes, on no port of its own
        self.own: Callable[[], dict[str, Any] | None] | None = None
        self.captures: deque[Status] = deque(maxlen=KEPT_CAPTURES)
        self.refresh = LiveSlot(self._publish).refresh
        session.chores.append(self.refresh)

    def _publish(self) -> None:
        captures = [status() for status in list(self.captures)]
        document = {"port": self.port, "own": self.own() if self.own else None, "captures": captures}
        while not recorder.publish("dumper", document) and captures:
            del captures[0]


board = Board()
