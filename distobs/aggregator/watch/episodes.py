"""Follows findings over time: which are new, which have cleared, and what they have cost."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from distobs.diagnosis.analysis.habits import overdue_after
from distobs.diagnosis.rules import kind_of
from distobs.diagnosis.rules.running import duplicate_data, environment_mismatch, gpu_fault
from distobs.diagnosis.rules.stopped import activities
from distobs.model.findings import CRITICAL, Finding
from distobs.model.snapshot import Snapshot

MAX_REMEMBERED = 100  # of the episodes that have cleared, and of the symptoms that earlier ones had
REPEATS_FOR_ROUTINE = 5
STEADY_SECONDS = 3.0  # for so long a stalled rank must stay at a new line before that is news
MAX_SYMPTOMS_TOLD = 5  # in one episode
LEAST_SAVED_SECONDS = 20.0  # a shorter stall leaves no bundle, unless it is critical
LEAST_SAVED_WORK_SECONDS = 120.0  # nor does this much of what may be a first evaluation or compilation
_WORK = (activities.BUSY.name, activities.COMPILE.name)
_REPLACE_NOTHING = (environment_mismatch.KIND, gpu_fault.KIND)  # as warnings, they may stand for the whole run

Identity = tuple[str, tuple[int, ...]]  # the kind, and the culprits


class Symptom(NamedTuple):
    """What tells one rank's checkpoint from its hang."""

    cause: str | None
    line: tuple[str, int] | None


@dataclass
class Episode:
    """One stretch of time in which the same ranks had the same kind of finding."""

    finding: Finding
    began_at: float
    seen_at: float
    changed_at: float  # when its symptom last changed
    told: list[Symptom] = field(default_factory=list)
    # How long the last few episodes lasted that had the symptom which was told last.
    earlier_seconds: list[float] = field(default_factory=list)
    has_stopped_the_job: bool = False
    patience: float = 0.0  # how long the job had stood still when the rules first said so
    printed: bool = False
    critical_at: float | None = None
    incident: Path | None = None
    was_saved: bool = False  # or that was tried
    cleared: bool = False

    @property
    def seconds(self) -> float:
        return self.seen_at - self.began_at

    @property
    def worth_saving_after(self) -> float:
        least = LEAST_SAVED_WORK_SECONDS if self.finding.cause in _WORK else LEAST_SAVED_SECONDS
        return max(least, 2 * self.patience)

    @property
    def is_routine(self) -> bool:
        """A warning that has often come and gone, at this line and for about this long."""
        if self.finding.severity == CRITICAL or len(self.earlier_seconds) < REPEATS_FOR_ROUTINE:
            return False
        return self.seconds <= overdue_after(statistics.median(self.earlier_seconds))


class Episodes:
    """Owns a job's open and recent episodes, and the time lost to each cause. Used on the event loop."""

    def __init__(self) -> None:
        self.lost_seconds: defaultdict[str, float] = defaultdict(float)
        self._latest: dict[Identity, Episode] = {}
        self._alike: dict[tuple[Identity, Symptom], deque[Episode]] = {}
        self._counted_until = time.monotonic()

    @property
    def all(self) -> list[Episode]:
        return list(self._latest.values())

    @property
    def open(self) -> list[Episode]:
        return [episode for episode in self._latest.values() if not episode.cleared]

    def long_stalls(self, longest_passed: float) -> list[Episode]:
        """Those without a bundle that have clearly outlasted the job's habits. Its own timeout may end it any time."""
        stalls = [each for each in self.open if each.finding.costs_everything and not each.was_saved]
        return [
            each
            for each in stalls
            if each.finding.seconds >= max(each.worth_saving_after, overdue_after(longest_passed))
        ]

    def has_unmoved_stall(self, snapshot: Snapshot) -> bool:
        """None of its ranks has made progress or ended since the rules last found it."""
        now = time.monotonic()
        for episode in self.open:
            finding = episode.finding
            states = [snapshot.ranks.get(rank) for rank in (*finding.ranks, *finding.waiting_ranks)]
            unmoved = (each and each.ending is None and each.idle >= now - episode.seen_at for each in states)
            if finding.costs_everything and states and all(unmoved):
                return True
        return False

    def held(self, findings: list[Finding]) -> list[Finding]:
        """Trends that the rules found a moment ago, and that nothing has replaced."""
        now = time.monotonic()
        if any(kind_of(finding) not in _REPLACE_NOTHING or finding.severity == CRITICAL for finding in findings):
            return []
        found = {finding.kind for finding in findings}
        gone = [each for each in self.open if each.finding.kind not in found and each.finding.severity != CRITICAL]
        return [each.finding for each in gone if now - each.seen_at < kind_of(each.finding).hold_seconds]

    def clear(self, findings: list[Finding]) -> list[Episode]:
        """Ends the episodes that are not among the findings. Returns those that have really passed."""
        current = {_identity(finding) for finding in findings}
        ended = [episode for episode in self.open if _identity(episode.finding) not in current]
        ended = [episode for episode in ended if not _is_only_hidden(episode.finding, findings)]
        for episode in ended:
            episode.cleared = True
        # A stop that gives way to another has only been explained better.
        still_stopped = any(finding.costs_everything for finding in findings)
        passed = [episode for episode in ended if not (still_stopped and episode.finding.costs_everything)]
        return [episode for episode in passed if not _is_taken_in(episode.finding, findings)]

    def note(self, findings: list[Finding]) -> list[Episode]:
        """Returns the episodes that are new, have become graver, or have moved to another cause or line."""
        now = time.monotonic()
        news = []
        for finding in findings:
            episode = self._latest.pop(_identity(finding), None)
            if episode is None or episode.cleared:
                episode = Episode(finding, began_at=now - finding.seconds, seen_at=now, changed_at=now)
            elif finding is not episode.finding:  # else it is only being held
                if _symptom(finding) != _symptom(episode.finding):
                    episode.changed_at = now
                episode.finding = finding
                episode.seen_at = now
            if not episode.told or _is_graver(episode) or _has_moved(episode):
                self._tell(episode)
                news.append(episode)
            episode.critical_at = (episode.critical_at or now) if finding.severity == CRITICAL else None
            self._latest[_identity(finding)] = episode
        if findings:
            self._count_loss(self._latest[_identity(max(findings, key=lambda each: each.lost_share))], now)
        self._forget_the_oldest()
        return news

    def _tell(self, episode: Episode) -> None:
        symptom = _symptom(episode.finding)
        if not episode.has_stopped_the_job:
            episode.patience = episode.finding.seconds
        episode.has_stopped_the_job |= episode.finding.costs_everything
        if symptom in episode.told:
            return
        key = _identity(episode.finding), symptom
        alike = self._alike.pop(key, deque(maxlen=REPEATS_FOR_ROUTINE))
        episode.told.append(symptom)
        episode.earlier_seconds = [earlier.seconds for earlier in alike]
        alike.append(episode)
        self._alike[key] = alike

    def _forget_the_oldest(self) -> None:
        """Never an open episode, which would be news again in every round."""
        cleared = [identity for identity, episode in self._latest.items() if episode.cleared]
        for identity in cleared[:-MAX_REMEMBERED]:
            del self._latest[identity]
        for key in list(self._alike)[:-MAX_REMEMBERED]:
            del self._alike[key]

    def _count_loss(self, costliest: Episode, now: float) -> None:
        """From when the evidence says that it began, but no moment twice."""
        finding = costliest.finding
        if finding.lost_share:
            seconds = now - max(costliest.began_at, self._counted_until)
            self.lost_seconds[finding.cause or finding.kind] += seconds * finding.lost_share
            self._counted_until = now


def _identity(finding: Finding) -> Identity:
    return finding.kind, tuple(finding.ranks)


def _is_only_hidden(absent: Finding, findings: list[Finding]) -> bool:
    """Duplicate data are not looked for during graver trouble, and would else be news again after every stall."""
    hiding = duplicate_data.RULE.explained_by
    return duplicate_data.KIND.matches(absent) and any(kind_of(finding).category in hiding for finding in findings)


def _is_taken_in(ended: Finding, findings: list[Finding]) -> bool:
    """A GPU's fault has become the evidence of another finding about its ranks, or the job has stopped since."""
    if not gpu_fault.KIND.matches(ended):
        return False
    named = {rank for finding in findings for rank in finding.ranks}
    return named.issuperset(ended.ranks) or any(finding.costs_everything for finding in findings)


def _symptom(finding: Finding) -> Symptom:
    return Symptom(finding.cause, (finding.where[0].file, finding.where[0].line) if finding.where else None)


def _is_graver(episode: Episode) -> bool:
    if episode.finding.severity == CRITICAL and episode.critical_at is None:
        return True
    return episode.finding.costs_everything and not episode.has_stopped_the_job


def _has_moved(episode: Episode) -> bool:
    """One stall or GPU fault has led straight to another, as when a rank hangs right after its checkpoint."""
    symptom = _symptom(episode.finding)
    if gpu_fault.KIND.matches(episode.finding):
        return symptom not in episode.told
    if not episode.finding.costs_everything or symptom in episode.told or len(episode.told) >= MAX_SYMPTOMS_TOLD:
        return False
    if symptom.cause == episode.told[-1].cause == activities.BUSY.name:
        return False  # a rank that works is at another line at every look
    return episode.seen_at - episode.changed_at >= STEADY_SECONDS
