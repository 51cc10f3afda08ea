"""The groups of one Ray job: their run ids, their attempts, and the summary of them all."""

from __future__ import annotations

from dataclasses import dataclass

from distobs.model.findings import CRITICAL
from distobs.model.runs.record import RunRecord
from distobs.model.text import plural
from distobs.runs.address import RunAddress
from distobs.service.ray.messages import GroupClaim

MAX_JOB_NAME = 72  # with a group's name and number, a run id stays within 128 characters
MAX_GROUPS = 1000  # beyond it, the oldest that has ended is forgotten
MAX_SUMMARIES = 8


def run_id_of(job: str, name: str) -> str:
    return f"{job[:MAX_JOB_NAME]}.{name}"


def name_in(run_id: str) -> str:
    """A group's name has no dot."""
    return run_id.rpartition(".")[2]


@dataclass(eq=False)
class JobGroup:
    """One run, through all of its attempts."""

    run_id: str
    generation: str
    restarts: int = 0
    other_host: str | None = None  # its aggregator's, if that writes to a DISTOBS_DIR that the driver does not see
    record: RunRecord | None = None
    address: RunAddress | None = None
    summary: list[str] | None = None  # of the latest attempt
    survivors_summary: list[str] | None = None  # of another node, which counts if the aggregator's is lost

    @property
    def gravity(self) -> tuple[bool, bool, bool]:
        findings = self.record.findings if self.record else []
        has_failed = self.record is None or self.record.state == "failed"
        return has_failed, any(past.finding.severity == CRITICAL for past in findings), bool(findings)

    def last_word(self) -> list[str]:
        if lines := self.summary or self.survivors_summary:
            has_bundles = self.other_host and any(line.startswith("  Evidence: ") for line in lines)
            return [*lines, f"  The evidence is on {self.other_host}."] if has_bundles else lines
        state = f"; it was last known as {self.record.state}" if self.record else ""
        return [f"run {self.run_id} gave no summary{state}"]


class JobGroups:
    """Owns the groups by their keys, in the order in which they began. Used on the hub's event loop."""

    def __init__(self, job: str) -> None:
        self.job = job[:MAX_JOB_NAME]
        self.by_key: dict[str, JobGroup] = {}
        self._count = 0
        self._uses: dict[str, int] = {}  # of each name

    def admit(self, claim: GroupClaim) -> JobGroup:
        group = self.by_key.get(claim.key)
        if group is None:
            group = JobGroup(run_id_of(self.job, self._free_name(claim.name)), claim.generation)
            self._make_room()
            self.by_key[claim.key] = group
            self._count += 1
        elif group.generation != claim.generation:  # else an agent has replaced one that died
            # Tune pauses a trial by ending it, and goes on with it later.
            was_paused = claim.key.startswith("trial ") and group.record and group.record.state == "finished"
            if not was_paused:
                group.restarts += 1
            group.generation = claim.generation
        group.summary = None
        group.survivors_summary = None
        return group

    def withdraw(self, group: JobGroup) -> None:
        self.by_key = {key: each for key, each in self.by_key.items() if each is not group}
        self._count -= 1

    def note_survivor(self, summary: list[str]) -> None:
        for group in self.by_key.values():
            if summary[0].startswith(f"run {group.run_id} "):
                group.survivors_summary = summary

    def _free_name(self, name: str) -> str:
        """The second group of a class is `Critic-2`."""
        free = name
        while free in self._uses:
            self._uses[name] += 1
            free = f"{name}-{self._uses[name]}"
        self._uses[free] = 1
        return free

    def _make_room(self) -> None:
        if len(self.by_key) >= MAX_GROUPS:
            ended = (key for key, group in self.by_key.items() if group.summary)
            del self.by_key[next(ended, next(iter(self.by_key)))]

    def summary(self) -> list[str]:
        """Those in trouble come first."""
        groups = sorted(self.by_key.values(), key=lambda group: group.gravity, reverse=True)
        if self._count == 1:
            return groups[0].last_word()
        lines = [f"Ray job {self.job} had {plural(self._count, 'group')}"]
        lines += [f"  {line}" for group in groups[:MAX_SUMMARIES] for line in group.last_word()]
        if self._count > MAX_SUMMARIES:
            lines.append(f"  And {self._count - MAX_SUMMARIES} more: distobs runs")
        return lines
