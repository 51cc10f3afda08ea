"""The runs under DISTOBS_DIR, a line for each, and the hosts that their findings have named."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

from msgspec import Struct

from distobs.model.findings import CRITICAL
from distobs.model.runs.parts import CATEGORIES, STEP_PARTS
from distobs.model.runs.record import PastFinding, RunRecord
from distobs.model.text import printable
from distobs.runs import store
from distobs.runs.bottlenecks import LEAST_SECONDS, LEAST_SHARE
from distobs.runs.reporting import state_of, total_split

_CAUSES = [part for part in STEP_PARTS if part not in ("compute", "stalled", "idle")]
_STEPPING = itemgetter(*STEP_PARTS)
_TRAINING = itemgetter(*CATEGORIES["training"])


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
    ray_job: str | None = None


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
    """The one that began last comes first. The other groups of its Ray job follow it."""
    runs = sorted((_listed(path, record, now) for path, record in records), key=lambda run: -run.started)
    jobs: dict[str | int, list[RunSummary]] = {}
    for place, run in enumerate(runs):
        jobs.setdefault(run.ray_job or place, []).append(run)
    return [run for groups in jobs.values() for run in groups]


def _listed(path: str, record: RunRecord, now: float) -> RunSummary:
    """With the figures of the run's report, which a test holds it to. A whole report costs more than parsing does."""
    split = total_split(record.attempts)
    wall_seconds = round(sum(split.values()), 3)
    is_known = wall_seconds > 0 and "steps" not in record.traits.blind
    steps = 0
    attempts = 0
    for attempt in record.attempts:
        steps += attempt.steps - attempt.repeated_steps
        attempts += attempt.count
    largest = max(_CAUSES, key=split.__getitem__)
    is_bound = steps > 0 and split[largest] >= max(LEAST_SECONDS, LEAST_SHARE * sum(_STEPPING(split)))
    return RunSummary(
        run_id=record.run_id,
        state=state_of(record.state, record.updated, now),
        started=record.started,
        updated=record.updated,
        world_size=record.world_size,
        attempts=attempts,
        wall_seconds=wall_seconds,
        steps=steps,
        goodput=round(sum(_TRAINING(split)) / wall_seconds, 4) if is_known else None,
        bottleneck=largest if is_bound else None,
        bottleneck_share=round(split[largest] / wall_seconds, 4) if is_bound else None,
        finding=max(record.findings, key=_gravity).finding.kind if record.findings else None,
        finding_count=len(record.findings),
        path=path if path.isprintable() else printable(path),
        ray_job=record.ray_job,
    )


def _gravity(past: PastFinding) -> tuple[bool, float]:
    return past.finding.severity == CRITICAL, past.seconds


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
