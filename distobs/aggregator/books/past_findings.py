"""The findings that a run has had, and the hosts that they named."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from distobs.aggregator.books.limits import MOST_NAME_BYTES, cut, cut_finding
from distobs.aggregator.watch.episodes import Episode
from distobs.model.findings import CRITICAL
from distobs.model.runs.record import MAX_CULPRITS, MAX_FINDINGS, Culprit, PastFinding


class Troubles(NamedTuple):
    findings: list[PastFinding]  # in the order in which they first came
    culprits: list[Culprit]


def joined(parts: Iterable[Troubles]) -> Troubles:
    """Over a limit, the critical ones and then those that lasted longest or came most often are kept."""
    findings: dict[object, PastFinding] = {}
    culprits: dict[object, Culprit] = {}
    for part in parts:
        for past in part.findings:
            key: object = (past.finding.kind, past.finding.cause, tuple(past.finding.ranks))
            if known := findings.get(key):
                gravest = known.finding if known.finding.severity == CRITICAL else past.finding
                past = replace(
                    known, finding=gravest, times=known.times + past.times, seconds=known.seconds + past.seconds
                )
            findings[key] = past
        for culprit in part.culprits:
            key = (culprit.host, culprit.kind, culprit.cause)
            if named := culprits.get(key):
                culprit = replace(named, times=named.times + culprit.times, critical=named.critical or culprit.critical)
            culprits[key] = culprit
    kept = sorted(findings.values(), key=lambda past: (past.finding.severity != CRITICAL, -past.seconds))
    worst = sorted(culprits.values(), key=lambda culprit: (not culprit.critical, -culprit.times))
    return Troubles(sorted(kept[:MAX_FINDINGS], key=lambda past: past.at), worst[:MAX_CULPRITS])


def _troubles(episode: Episode, run_began_at: float, world_size: int) -> Troubles:
    finding = episode.finding
    at = round(max(0.0, episode.began_at - run_began_at), 2)
    past = PastFinding(finding=cut_finding(finding), at=at, seconds=round(max(0.0, episode.seconds), 2))
    hosts = [] if 1 < world_size <= len(finding.ranks) else finding.hosts[:MAX_CULPRITS]
    critical = finding.severity == CRITICAL
    culprits = [
        Culprit(host=cut(host, MOST_NAME_BYTES), kind=finding.kind, cause=finding.cause, critical=critical)
        for host in hosts
    ]
    return Troubles([past], culprits)


class PastFindings:
    """Follows the episodes, which forget. One is counted as it was last seen, as its cause may change on the way."""

    def __init__(self) -> None:
        self.settled = Troubles([], [])
        self._remembered: dict[int, Episode] = {}  # held, so that no other episode gets the same id
        self._open: dict[int, Troubles] = {}

    @property
    def all(self) -> Troubles:
        return joined([self.settled, *self._open.values()])

    def note(self, episodes: list[Episode], run_began_at: float, world_size: int) -> None:
        current = {id(episode): episode for episode in episodes}
        for key, episode in current.items():
            if key in self._open or key not in self._remembered:
                self._open[key] = _troubles(episode, run_began_at, world_size)
        over = [key for key in self._open if key not in current or current[key].cleared]
        if over:
            self.settled = joined([self.settled, *map(self._open.pop, over)])
        self._remembered = current
