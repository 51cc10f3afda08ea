"""What the probe costs, and recording less where a job's operations are too many and too small."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time
from typing import Any

from distobs.probe.attachment import attachment
from distobs.probe.hooks.patching import opaque
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.source import collectives
from distobs.probe.sources.steps.backward import Backwards
from distobs.probe.sources.steps.forward import Forwards
from distobs.probe.sources.steps.loaders import Loaders
from distobs.probe.sources.steps.optimizers import Optimizers

BEATS_PER_WINDOW = 8  # hooks are timed during one heartbeat in this many
WINDOWS = 8
LEAST_OPERATIONS_PER_SECOND = 100
LIGHT_SHARE = 0.01
OFF_SHARE = 0.05
_HOOKS = [(kind, name) for kind in (Loaders, Forwards, Backwards, Optimizers) for name in ("begin", "end")]
_KEEP = "DISTOBS_DISABLE=overhead keeps everything on"
OVERHEAD = RankMetric(
    "probe_overhead_ratio", "Share of the time that the probe's hooks took in the last 30 s; an estimate."
)
LIGHT = RankMetric("probe_light", "1 if the probe records less because it cost too much.")


class Overhead(Source):
    """Runs on the heartbeat thread. Between windows the step hooks are the plain ones, and cost nothing more."""

    name = "overhead"
    records = "What the probe costs. Without it, a [flood of collectives](running.md#overhead) turns no source off"
    metrics = (OVERHEAD, LIGHT)

    def install(self) -> None:
        self._plain = {hook: getattr(*hook) for hook in _HOOKS}
        self._timed = {hook: self._time(function) for hook, function in self._plain.items()}
        self._windows: deque[tuple[float, float, float]] = deque(maxlen=WINDOWS)  # all, collectives, their rate
        self._beats = 0
        self._began = 0.0
        self._seconds = 0.0
        attachment.periodic_tasks.append(self._beat)

    def suspend(self) -> None:
        if self.installed and not self.failed:
            self._use(self._plain)

    after_fork = suspend

    def _time(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @opaque
        def timed(*args: Any) -> Any:
            began = thread_time()
            result = hook(*args)
            self._seconds += thread_time() - began
            return result

        return timed

    def _use(self, hooks: dict[tuple[Any, str], Any]) -> None:
        for (kind, name), function in hooks.items():
            setattr(kind, name, function)
        collectives.metering = hooks is self._timed

    def _beat(self) -> None:
        if not self.on:
            return
        self._beats += 1
        if collectives.metering:
            self._use(self._plain)
            passed = monotonic() - self._began
            theirs = collectives.metered_seconds / passed
            self._windows.append((self._seconds / passed + theirs, theirs, collectives.metered_calls / passed))
            OVERHEAD.set(sum(share for share, _, _ in self._windows) / len(self._windows))
            self._lighten()
            LIGHT.set(1 if collectives.light else 0)
        elif self._beats % BEATS_PER_WINDOW == 0:
            self._began = monotonic()
            self._seconds = 0.0
            collectives.metered_seconds = 0.0
            collectives.metered_calls = 0
            self._use(self._timed)

    def _lighten(self) -> None:
        """Only if every recent window was over the limit: a burst of operations at a checkpoint is no reason."""
        share, theirs, rate = map(min, zip(*self._windows, strict=True))
        if len(self._windows) < WINDOWS or rate < LEAST_OPERATIONS_PER_SECOND or not collectives.on:
            return
        cause = f"this job issues over {rate:,.0f} collectives a second, and watching it costs {share:.1%} of its time"
        if not collectives.light and share > LIGHT_SHARE:
            collectives.lighten(f"{cause}. Their lines are no longer recorded; stacks still show them. {_KEEP}.")
        elif theirs > OFF_SHARE:
            collectives.leave(f"{cause}. They are no longer recorded; in a hang, use doctor --pid. {_KEEP}.")
        else:
            return
        self._windows.clear()


overhead = Overhead()
