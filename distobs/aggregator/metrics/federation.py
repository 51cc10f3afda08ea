"""The job's own series, and the joining of all nodes' metrics."""

from __future__ import annotations

import time
from collections.abc import Iterable

from distobs.aggregator.job import Job
from distobs.aggregator.metrics.roll_ups import add_roll_ups
from distobs.diagnosis.analysis import endings
from distobs.export.otlp import exporter
from distobs.export.points import points
from distobs.export.prometheus import Samples, arrange
from distobs.host.addresses import pages_url
from distobs.model.catalogue import MAX_LISTED_RANKS, STATUSES
from distobs.protocol.requests import Metrics
from distobs.protocol.wire import JOB_STATES


def _job_series(job: Job, down: Iterable[int]) -> Samples:
    samples = Samples(job.run_id)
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
    culprits = (
        (f.kind, f.cause or "", f.severity, rank) for f in job.verdict.findings for rank in f.ranks[:MAX_LISTED_RANKS]
    )
    for kind, cause, severity, rank in dict.fromkeys(culprits):
        samples.add("finding", 1, kind=kind, cause=cause, severity=severity, rank=str(rank))
    for cause, seconds in job.episodes.lost_seconds.items():
        samples.add("lost_seconds_total", seconds, cause=cause)
    for category, seconds in job.books.counters.seconds.items():
        samples.add("job_seconds_total", seconds, category=category)
    for endpoint, histogram in job.fan_out.durations.items():
        samples.add_histogram(
            "fetch_duration_seconds", histogram.counts, histogram.total, histogram.exemplars, endpoint=endpoint
        )
    for (endpoint, reason), count in job.fan_out.failures.items():
        samples.add("fetch_failures_total", count, endpoint=endpoint, reason=reason)
    for kind, histogram in job.dump_sizes.items():
        samples.add_histogram("dump_size_bytes", histogram.counts, histogram.total, kind=kind)
    add_roll_ups(samples, job, snapshot)
    return samples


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
    exporter.points(job.resource, list(points(_job_series(job, _orphans(job)), job.started, time.time_ns())))
