"""What a worker's cells say of its calls. The probe looks only twice a second, so its hooks may know better."""

from __future__ import annotations

from collections.abc import Sequence

from distobs.protocol import layout

# The probe cannot look while a call keeps the GIL, so its last look must be recent.
FRESH_SECONDS = 2.5
FRESH_AT_END_SECONDS = 15.0  # a large process takes that long to be gone


class Calls:
    """A view of one rank's cells, which are all 0 unless it is a worker."""

    def __init__(self, cells: Sequence[float]) -> None:
        self._cells = cells

    def is_idle(self, now: float, has_ended: bool = False) -> bool:
        cells = self._cells
        seen_at = cells[layout.IDLE_SEEN_AT]
        is_fresh = bool(cells[layout.EXITING]) or now - seen_at < (FRESH_AT_END_SECONDS if has_ended else FRESH_SECONDS)
        return is_fresh and cells[layout.IDLE_SINCE] > 0 and seen_at >= cells[layout.PROGRESS_AT]

    def moved_at(self, now: float) -> float:
        """When the rank last got on. A call has not stood still for the time in which the worker waited for it."""
        cells = self._cells
        return max(cells[layout.PROGRESS_AT], cells[layout.IDLE_SINCE if self.is_idle(now) else layout.IDLE_SEEN_AT])

    @property
    def raised_at(self) -> float | None:
        """When an exception left a call, unless the rank has trained since."""
        raised_at = self._cells[layout.RAISED_AT]
        return raised_at if raised_at > self._cells[layout.PROGRESS_AT] else None
