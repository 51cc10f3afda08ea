"""Moves the time that findings cost from the parts in which the ranks spent it to `stalled`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from distobs.aggregator.books.attempt_time import AttemptTime
from distobs.aggregator.watch.episodes import Episode
from distobs.diagnosis.rule import Category
from distobs.diagnosis.rules import kind_of
from distobs.diagnosis.rules.running import recompile_storm
from distobs.diagnosis.rules.stopped import activities, rank_died
from distobs.model.findings import CRITICAL
from distobs.model.runs.parts import CATEGORIES, PARTS, STEADY_PARTS, Split

KEPT_TOTALS = 2048  # a finding may say that it began many minutes ago
_IDLE = ("exit", "unseen", "idle")
# A slow checkpoint may raise a warning, and is a checkpoint all the same. Only a critical finding takes from these.
_ON_PURPOSE = ("checkpoint", "evaluation", "compile", *CATEGORIES["startup"])


class _Totals(NamedTuple):
    at: float
    steps: int
    split: Split


class Stalls:
    """Owns what one attempt's findings have taken from each part.

    That of an open episode is worked out afresh each time: a wait in backward is known as one only when it ends.
    """

    def __init__(self) -> None:
        self._settled = dict.fromkeys(PARTS, 0.0)  # by earlier episodes
        self._past: deque[_Totals] = deque(maxlen=KEPT_TOTALS)
        self._episode: Episode | None = None
        self._before = _Totals(0.0, 0, dict.fromkeys(PARTS, 0.0))  # that episode began
        self._lost = 0.0  # to that episode
        self._uneven: Split = {}

    def inherit(self, seconds: float) -> None:
        """What an earlier aggregator counted. Most of a stall is spent waiting."""
        self._settled["communication"] += seconds

    def note(self, spent: AttemptTime, steps: int, episodes: list[Episode], newly_lost: float) -> Split:
        """Gives the split with its stalls. `newly_lost` is what the open `episodes` have cost since the last call."""
        at = spent.until
        split = spent.split
        self._uneven = spent.uneven
        costliest = max(filter(_costs_time, episodes), key=lambda each: each.finding.lost_share, default=None)
        if costliest is not self._episode:
            # A stop has gone on for a moment after it was last seen.
            for part, seconds in self._taken(steps, _without(split, self._settled)).items():
                self._settled[part] += seconds
            if self._episode is not None:
                self._past.clear()  # so that no moment is taken twice
            self._episode = costliest
            self._lost = 0.0
            self._past.append(_Totals(at, steps, _without(split, self._settled)))
            earlier = [totals for totals in self._past if costliest and totals.at <= costliest.began_at]
            self._before = earlier[-1] if earlier else self._past[0]
        self._lost += newly_lost
        settled = _without(split, self._settled)
        self._past.append(_Totals(at, steps, settled))
        return _without(settled, self._taken(steps, settled))

    def _taken(self, steps: int, split: Split) -> Split:
        """By the open episode: what the parts have grown by since it began, beyond the pace that they had before."""
        if self._episode is None:
            return {}
        finding = self._episode.finding
        before = self._before
        parts = [*STEADY_PARTS, *(_ON_PURPOSE if finding.severity == CRITICAL else ())]
        if finding.costs_everything and not rank_died.KIND.matches(finding):  # a crash's exit is no stall
            parts += _IDLE
        grown = {part: max(0.0, split[part] - before.split[part]) for part in parts}
        pace = (steps - before.steps) / before.steps if before.steps else 0.0
        unusual = grown | {part: max(0.0, grown[part] - pace * before.split[part]) for part in STEADY_PARTS}
        if finding.costs_everything:
            return unusual if kind_of(finding).category is Category.STOPPED else grown
        share = min(1.0, self._lost / (sum(unusual.values()) or 1.0))
        taken = {part: seconds * share for part, seconds in unusual.items()}
        # A rank that has been slow from the start shows nothing unusual, but it differs from the others.
        unsettled = {part: min(grown[part], seconds - self._settled[part]) for part, seconds in self._uneven.items()}
        uneven = {part: max(0.0, seconds - taken[part]) for part, seconds in unsettled.items()}
        share = min(1.0, max(0.0, self._lost - sum(taken.values())) / (sum(uneven.values()) or 1.0))
        for part, seconds in uneven.items():
            taken[part] += seconds * share
        return taken


def _without(split: Split, taken: Split) -> Split:
    """A part may have shrunk since it was taken from, as when a hung rank's last line turns out to be its exit."""
    left = {part: max(0.0, seconds - taken.get(part, 0.0)) for part, seconds in split.items()}
    owed = sum(taken.values()) - (sum(split.values()) - sum(left.values()))
    order = (*_IDLE, "script", "input", *_ON_PURPOSE, *CATEGORIES["training"])
    for part, seconds in _in_order(owed, left, order).items():
        left[part] -= seconds
    left["stalled"] += max(0.0, sum(split.values()) - sum(left.values()))
    return left


def _costs_time(episode: Episode) -> bool:
    """Compilation has a category of its own, and is known as such only once it has ended."""
    finding = episode.finding
    compiles = recompile_storm.KIND.matches(finding) or activities.COMPILE.matches(finding)
    return finding.lost_share > 0 and (finding.severity == CRITICAL or not compiles)


def _in_order(seconds: float, available: Split, parts: Iterable[str]) -> Split:
    taken = {}
    for part in parts:
        taken[part] = max(0.0, min(seconds, available[part]))
        seconds -= taken[part]
    return taken
