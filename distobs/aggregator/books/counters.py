"""The run's seconds by category as counters, which may never fall."""

from __future__ import annotations

from distobs.model.runs.parts import PARTS, Split, by_category

# Until its step has ended, time in these may yet turn out to be a stall, an evaluation or a compilation.
_UNSETTLED = ("compute", "communication", "input", "script", "setup", "exit", "unseen")


class CategoryCounters:
    """Owns the values that have been exported. One that has been counted too high waits until it is right."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._settled = dict.fromkeys(PARTS, 0.0)

    def note(self, split: Split, is_settled: bool) -> None:
        self._settled |= {part: seconds for part, seconds in split.items() if is_settled or part not in _UNSETTLED}
        for category, seconds in by_category(self._settled).items():
            self.seconds[category] = max(self.seconds.get(category, 0.0), round(seconds, 3))
