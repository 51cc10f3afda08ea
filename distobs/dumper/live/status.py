"""What this rank's dumpers are doing, kept in its file so that it can be read while the rank is frozen."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from distobs.probe.attachment import attachment
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.recorder import recorder
from distobs.protocol import slots

KEPT_CAPTURES = 10


class DumperSlot:
    """Owns the rank's `dumper` slot. The heartbeat's thread refreshes it, and any other may."""

    def __init__(self) -> None:
        self.port: int | None = None
        self.own: Callable[[], slots.DumperStatus | None] = lambda: None
        self.captures: deque[Callable[[], slots.CaptureStatus]] = deque(maxlen=KEPT_CAPTURES)
        self.refresh = LiveSlot(self._publish).refresh
        attachment.periodic_tasks.append(self.refresh)

    def _publish(self) -> None:
        captures = [status() for status in list(self.captures)]
        document = slots.DumpersReport(port=self.port, own=self.own(), captures=captures)
        while not recorder.publish(slots.DUMPER, document) and captures:
            del captures[0]


dumper_slot = DumperSlot()
