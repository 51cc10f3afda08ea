"""The runs under DISTOBS_DIR, a line for each, and the hosts that their findings have named."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from distobs.model.findings import CRITICAL
from distobs.model.runs.record import RunRecord
from distobs.model.text import printable
from distobs.runs import store
from distobs.runs.reporting import report_of


class UnreadRecord(Struct):
    path: str
    problem: str


class RunSummary(Struct, kw_only=True, gc=False):
    run_id: str
    state: str
    started: float  # since 1970, as is the next
    updated: float
    world_size: int
    attempts: int
    wall_seconds: float
    steps: int
    goodput: float | None
    bottleneck: str | None  # the cause of the largest
    bottleneck_share: float | None
    finding: str | None  # the kind of the gravest
    finding_count: int
    path: str


class Offence(Struct, kw_only=True):
    kind: str
    cause: str | None
    times: int = 0
    critical: bool = False


class BlamedHost(Struct, kw_only=True):
    host: str
    culprit_in: int = 0  # runs
    runs: int = 0  # that used it
    times: int = 0
    findings: list[Offence] = []  # the most frequent first
    last_run_id: str = ""  # of those in which it was a culprit
    last_started: float = -1.0


def records_under(root: Path, unread: list[UnreadRecord]) -> Iterator[tuple[str, RunRecord]]:
    """Each with its path, one at a time. Those that cannot be read are added to `unread`. Raises OSError."""
    for path in sorted(store.paths_under(root)):
        try:
            yield path, store.read(path)
        except store.RecordError as error:
            unread.append(UnreadRecord(printable(path), printable(str(error))))


def list_runs(records: Iterable[tuple[str, RunRecord]], now: float) -> list[RunSummary]:
    """The one that began last comes first."""
    return sorted((_listed(path, record, now) for path, record in records), key=lambda run: -run.started)


def _listed(path: str, record: RunRecord, now: float) -> RunSummary:
    report = report_of(record, now)
    largest = next(iter(report.bottlenecks), None)
    gravest = max(record.findings, key=lambda past: (past.finding.severity == CRITICAL, past.seconds), default=None)
    return RunSummary(
        run_id=report.run_id,
        state=report.state,
        started=report.started,
        updated=record.updated,
        world_size=report.world_size,
        attempts=report.attempts,
        wall_seconds=report.wall_seconds,
        steps=report.steps,
        goodput=report.goodput,
        bottleneck=largest.cause if largest else None,
        bottleneck_share=largest.share if largest else None,
        finding=gravest.finding.kind if gravest else None,
        finding_count=len(record.findings),
        path=printable(path),
    )


def blamed_hosts(records: Iterable[RunRecord]) -> list[BlamedHost]:
    """The worst first: by the runs in which it was a culprit, then by how few used it, and then by gravity."""
    used: Counter[str] = Counter()
    hosts: dict[str, BlamedHost] = {}
    offences: dict[tuple[str, str, str | None], Offence] = {}
    for record in records:
        named = {culprit.host for culprit in record.culprits}
        used.update(named.union(record.hosts))  # the list of a very large job's hosts is cut short
        for name in named:
            host = hosts.setdefault(name, BlamedHost(host=name))
            host.culprit_in += 1
            if record.started > host.last_started:
                host.last_started = record.started
                host.last_run_id = record.run_id
        for culprit in record.culprits:
            key = (culprit.host, culprit.kind, culprit.cause)
            offence = offences.setdefault(key, Offence(kind=culprit.kind, cause=culprit.cause))
            offence.times += culprit.times
            offence.critical |= culprit.critical
    for (name, _, _), offence in sorted(offences.items(), key=lambda item: -item[1].times):
        host = hosts[name]
        host.findings.append(offence)
        host.times += offence.times
        host.runs = used[name]
    return sorted(hosts.values(), key=_worst_first)


def _worst_first(host: BlamedHost) -> tuple[int, int, bool, int, str]:
    return -host.culprit_in, host.runs, not any(each.critical for each in host.findings), -host.times, host.host
