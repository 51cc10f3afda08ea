"""The job's recent step time, throughput and loss, in a fixed amount of memory."""

from __future__ import annotations

import statistics
import time
from collections import deque

import msgspec

from distobs.model.overview import ProgressPoint
from distobs.model.snapshot import Snapshot

KEPT_POINTS = 120
SPACING_SECONDS = 0.9
RANKS_PER_SECOND = 4096  # a larger job is sampled less often
# A rank may have drawn the next step's batch already, so the samples per step are taken over several points.
_BATCH_POINTS = 10


class Progress:
    """Owns the recent points, and where each rank stood at the last one. Used on the event loop."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, ProgressPoint]] = deque(maxlen=KEPT_POINTS)
        self._batches: deque[tuple[float, int]] = deque(maxlen=_BATCH_POINTS)  # steps and samples
        # Each rank's steps, when the last one ended, and samples. Plain tuples, for speed: a large job has many.
        self._counts: dict[int, tuple[int, float, int]] = {}
        self._attempt = 0
        self._due_at = 0.0

    def recent(self) -> list[ProgressPoint]:
        now = time.monotonic()
        return [msgspec.structs.replace(point, age=round(now - at, 2)) for at, point in self._points]

    def note(self, snapshot: Snapshot, now: float) -> None:
        if now < self._due_at:
            return
        self._due_at = now + max(SPACING_SECONDS, len(snapshot.ranks) / RANKS_PER_SECOND)
        states = snapshot.ranks.values()
        counts = {s.rank: (s.steps, s.uptime - s.step_age, s.samples) for s in states if s.step_age is not None}
        if snapshot.attempt != self._attempt:
            self._attempt = snapshot.attempt
            self._counts = {}
            self._batches.clear()
        pairs = [(self._counts[rank], mark) for rank, mark in counts.items() if rank in self._counts]
        moved = [(old, new) for old, new in pairs if new[0] > old[0] and new[1] > old[1]]
        # Nodes report at different moments, so a step counts once most ranks have shown it.
        if 2 * len(moved) < len(pairs) and all(new[0] >= old[0] for old, new in pairs):
            return
        self._counts = counts
        if not moved:
            return
        seconds = statistics.median((new[1] - old[1]) / (new[0] - old[0]) for old, new in moved)
        steps = sum(new[0] - old[0] for old, new in moved) / len(counts)
        self._batches.append((steps, sum(new[2] - old[2] for old, new in moved)))
        per_step = sum(samples for _, samples in self._batches) / sum(steps for steps, _ in self._batches)
        losses = [float(state.loss) for state in states if state.loss is not None]
        loss = f"{sum(losses) / len(losses):.6g}" if losses else None
        rate = per_step / seconds if per_step > 0 else None
        self._points.append((now, ProgressPoint(0.0, max(new[0] for _, new in moved), seconds, rate, loss)))
