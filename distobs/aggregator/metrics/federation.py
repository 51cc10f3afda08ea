"""The job's own series, and the joining of all nodes' metrics."""

from __future__ import annotations

import time
from collections.abc import Iterable

from distobs.aggregator.job import Job
from distobs.aggregator.metrics.counters import add_counters
from distobs.aggregator.metrics.roll_ups import add_roll_ups
from distobs.diagnosis.analysis import endings
from distobs.export.otlp import exporter
from distobs.export.prometheus import Samples, arrange
from distobs.host.addresses import pages_url
from distobs.model.catalogue import MAX_LISTED_RANKS, STATUSES
from distobs.protocol.requests import Metrics
from distobs.protocol.wire import JOB_STATES


def _job_series(job: Job, down: Iterable[int]) -> Samples:
    samples = Samples(job.run_id, job.settings.extra_metrics)
    snapshot = job.snapshot()
    for rank in down:
        samples.of(rank).add("rank_up", 0)
    if not job.role.has_node:
        exporter.add_counters(samples, "aggregator")
    if not job.role.sees_whole_job or not snapshot.world_size:
        return samples
    states = snapshot.ranks.values()
    state = job.state(snapshot)
    failed = [each for each in states if endings.failed(each.ending)] if state != "cancelled" else []
    # Before the state. Over OTLP they may arrive in two batches, and the rules drop a finding older than the state.
    for kind, cause, severity, rank in _culprits(job):
        samples.add("finding", 1, kind=kind, cause=cause, severity=severity, rank=str(rank))
    samples.add("world_size", snapshot.world_size)
    samples.add("job_report_timestamp_seconds", time.time())
    samples.add("ranks_up", sum(1 for each in states if each.alive))
    samples.add("failed_ranks", len(failed) + sum(len(node.ranks) for node in snapshot.lost))
    samples.add("restarts_total", job.books.restart_count)
    if exporter.sends("traces"):
        samples.add("trace_steps_lost_total", job.trace_steps_lost)
    for name in JOB_STATES:
        samples.add("job_state", name == state, state=name)
    for name in STATUSES:
        samples.add("job_status", name == job.verdict.status, status=name)
    if url := job_url(job):
        samples.add("job_info", 1, url=url)
    add_counters(samples, job)
    for category, seconds in job.books.counters.seconds.items():
        samples.add("job_seconds_total", seconds, category=category)
    add_roll_ups(samples, job, snapshot)
    return samples


def _culprits(job: Job) -> list[tuple[str, str, str, int]]:
    """The labels of `distobs_finding`."""
    named = ((finding, rank) for finding in job.verdict.findings for rank in finding.ranks[:MAX_LISTED_RANKS])
    return list(dict.fromkeys((each.kind, each.cause or "", each.severity, rank) for each, rank in named))


def alerting_facts(job: Job) -> object:
    """What alerts go by. When it changes, the job's series are exported without waiting for the interval."""
    return job.verdict.state, job.verdict.status, set(_culprits(job))


def job_url(job: Job) -> str | None:
    """The address that the aggregator announces."""
    own = (member.digest.port for member in job.roster.members if not member.link.is_remote)
    port = next(own, job.settings.port)
    return pages_url(job.settings, port) if port else None


async def federate(job: Job, ranks: list[int], timeout: float, openmetrics: bool, whole: bool = True) -> list[bytes]:
    """The ranks' series; if `whole`, also their nodes' and the job's."""
    gathered = await job.fan_out.ask(Metrics(openmetrics, node=whole), ranks, timeout)
    own = _job_series(job, gathered.failures).render(openmetrics)
    return arrange([piece for piece in own if whole or piece.name == "distobs_rank_up"] + gathered.result, openmetrics)


def ranks_of_node(job: Job, node: str) -> list[int]:
    """Those whose series its agent serves. The aggregator adds the ranks that no agent speaks for."""
    own = [rank for member in job.roster.members if member.digest.node == node for rank in member.ranks]
    return own + _orphans(job)


def _orphans(job: Job) -> list[int]:
    in_sight = {member for member in job.roster.members if not member.is_out_of_sight}
    return [rank for rank in job.all_ranks if job.roster.holder(rank) not in in_sight]


def export_job_series(job: Job) -> None:
    """Over OTLP, where each agent sends its own ranks' series."""
    exporter.metrics(job.resource, _job_series(job, _orphans(job)), job.started)
