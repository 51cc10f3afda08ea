"""The run's seconds by category as counters, which may never fall."""

from __future__ import annotations

from distobs.model.runs.parts import PARTS, Split, by_category

# Until its step has ended, time in these may yet turn out to be a stall, an evaluation or a compilation.
_UNSETTLED = ("compute", "communication", "input", "script", "setup", "exit", "unseen")


class CategoryCounters:
    """Owns the values that have been exported, which never add up to more than the wall time.

    One that has been counted too high waits until it is right. Until then the others lack that much between them.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._settled = dict.fromkeys(PARTS, 0.0)

    def note(self, split: Split, is_settled: bool) -> None:
        self._settled |= {part: seconds for part, seconds in split.items() if is_settled or part not in _UNSETTLED}
        due = by_category(self._settled)
        behind = {category: max(0.0, seconds - self.seconds.get(category, 0.0)) for category, seconds in due.items()}
        uncounted = max(0.0, sum(due.values()) - sum(self.seconds.values()))
        share = min(1.0, uncounted / (sum(behind.values()) or 1.0))
        self.seconds = {category: self.seconds.get(category, 0.0) + share * behind[category] for category in due}
