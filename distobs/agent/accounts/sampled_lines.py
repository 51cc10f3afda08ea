"""Counts the lines that a rank's samples of itself show, and those of its loader's workers."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from distobs.agent.rank.file import RankFile
from distobs.protocol import slots
from distobs.protocol.shapes import RawFrame

MAX_SITES = 512
IN_WORKER = "worker"  # beside the probe's activities


class Sampled(NamedTuple):
    activity: str
    site: tuple[RawFrame, ...]


class SampledLines:
    """One for each rank, on the agent's event loop."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by activity
        self.sites: Counter[Sampled] = Counter()
        self._latest = 0

    def observe(self, file: RankFile) -> None:
        for sample in file.slot(slots.SAMPLES) or ():
            if sample.number > self._latest:
                self._latest = sample.number
                self.add(sample.activity, sample.site)

    def add(self, activity: str, site: list[RawFrame]) -> None:
        self.counts[activity] += 1
        if site:
            self.sites[Sampled(activity, tuple(site[:2]))] += 1
        if len(self.sites) > MAX_SITES:
            self.sites = Counter(dict(self.sites.most_common(MAX_SITES // 2)))
