"""A bounded queue with a thread that sends it, so that a collector's troubles stay out of the event loop."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from distobs.host.log import log, tolerating

Send = Callable[[list[Any]], None]  # raises if the batch was not accepted
Receipt = Callable[[], None]
LONGEST_PAUSE_SECONDS = 300.0


class RetryableError(ConnectionError):
    """The collector may take the same request later, and may have said in how many seconds."""

    def __init__(self, reason: str, pause: float | None = None) -> None:
        super().__init__(reason)
        self.pause = pause and min(pause, LONGEST_PAUSE_SECONDS)


class Outbox:
    """One signal's queue and counters. Any thread may `put`; its own calls `connect`, `on_failure` and receipts."""

    def __init__(self, connect: Callable[[], Send], on_failure: Callable[[str], None], size: int, batch: int) -> None:
        self.exported = 0
        self.dropped = Counter({"queue_full": 0, "not_accepted": 0})
        self.pending = 0  # queued, or being sent
        self._connect = connect
        self._on_failure = on_failure
        self._size = size
        self._batch = batch
        self._queue: deque[tuple[Any, Receipt | None]] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._send_forever, name="otlp", daemon=True).start()

    def put(self, items: Sequence[Any], receipt: Receipt | None = None, overdraw: bool = False) -> bool:
        """Queues all or nothing, so that no span is parted from its parent. The receipt is for the first item."""
        with self._changed:
            if self.pending + len(items) > self._size * (2 if overdraw else 1):
                self.dropped["queue_full"] += len(items)
                return False
            self._queue.extend((item, receipt if at == 0 else None) for at, item in enumerate(items))
            self.pending += len(items)
            self._changed.notify()
        return True

    def _send_forever(self) -> None:
        send: Send | None = None
        while True:
            batch = []
            pause = 0.0
            try:
                # At once, since loading protobuf would take much of the time that the end of a job allows.
                send = send or self._connect()
                batch = self._take()
                send([item for item, _ in batch])
            except Exception as error:
                log.warning("an OTLP batch has failed", exc_info=error)
                self._on_failure(str(error) or type(error).__name__)
                batch = batch or self._take()
                self.dropped["not_accepted"] += len(batch)
                if isinstance(error, RetryableError) and error.pause:
                    pause = error.pause
            else:
                self.exported += len(batch)
                for _, receipt in batch:
                    if receipt is not None:
                        with tolerating("an exemplar is lost", Exception):
                            receipt()
            with self._changed:
                self.pending -= len(batch)
            time.sleep(pause)  # it was too long for that batch, and holds for the next

    def _take(self) -> list[tuple[Any, Receipt | None]]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            return [self._queue.popleft() for _ in range(min(self._batch, len(self._queue)))]
