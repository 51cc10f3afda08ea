"""The job's slowest steps, from what its nodes report."""

from __future__ import annotations

import time
from collections.abc import Iterable

from distobs.model.spans import SLOWEST_STEPS, SlowStep
from distobs.protocol.layout import STEP_MODES

KEPT_LATEST = 256  # more than the overview's chart has points


class Slowest:
    """Owns the slowest and the latest slow steps of one attempt. Used on the event loop."""

    def __init__(self) -> None:
        self._begin(0)

    def _begin(self, mode: int) -> None:
        self._mode = mode
        self.latest: dict[int, SlowStep] = {}  # by step
        self.steps: list[SlowStep] = []  # the slowest first
        self._heard_at: dict[int, float] = {}

    def count_by(self, mode: str) -> None:
        """A job that moves on to a later mode counts its steps anew, so the earlier numbers name other steps."""
        if mode in STEP_MODES[self._mode + 1 :]:
            self._begin(STEP_MODES.index(mode))

    def note(self, reported: Iterable[SlowStep]) -> None:
        """A step is as long as on the rank where it took longest."""
        for each in reported:
            self.count_by(each.mode)
            known = self.find(each.step)
            if each.mode != STEP_MODES[self._mode] or (known and known.seconds >= each.seconds):
                continue
            self.latest[each.step] = each
            if len(self.latest) > KEPT_LATEST:
                del self.latest[next(iter(self.latest))]
            others = (other for other in self.steps if other.step != each.step)
            self.steps = sorted([*others, each], key=lambda step: -step.seconds)[:SLOWEST_STEPS]
            self._heard_at = {step.step: self._heard_at.get(step.step, time.monotonic()) for step in self.steps}

    def find(self, step: int) -> SlowStep | None:
        return self.latest.get(step) or next((each for each in self.steps if each.step == step), None)

    def age(self, step: SlowStep) -> float:
        """Of one of `steps`."""
        return time.monotonic() - self._heard_at[step.step]
