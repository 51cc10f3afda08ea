"""Failures of the dumper become a counter and one warning each, never an exception in the script."""

from __future__ import annotations

from dataclasses import dataclass

from distobs.dumper import metrics
from distobs.probe.hooks import interrupts
from distobs.probe.log import warn


@dataclass
class Counts:
    """One dumper's totals. The script's threads and the writer's both add to them."""

    dumps: int = 0
    bytes: int = 0
    errors: int = 0
    dropped: int = 0

    def fail(self, reason: str, message: str, topic: str = "") -> None:
        self.errors += 1
        metrics.ERRORS.add(reason=reason)
        warn(f"dumper {reason} {topic}", f"{message}. Training goes on.")

    def fail_with(self, reason: str, what: str, error: Exception) -> None:
        interrupts.pass_on(error)
        kind = type(error).__name__
        self.fail(reason, f"{what[:300]}: {kind}: {str(error)[:300]}", kind)

    def drop(self) -> None:
        self.dropped += 1
        metrics.DROPPED.add()
