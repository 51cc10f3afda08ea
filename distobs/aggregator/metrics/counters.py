"""The job's counters of rare events. They start at 0, since `increase()` cannot see the first value of a series."""

from __future__ import annotations

from itertools import product

from distobs.aggregator.job import Job
from distobs.diagnosis.rules import all_kinds
from distobs.export.prometheus import Samples
from distobs.model.catalogue import FETCH_ENDPOINTS, FETCH_FAILURE_REASONS

_LOSS_CAUSES = sorted({cause.name or name for name, kind in all_kinds().items() for cause in kind.causes})


def add_counters(samples: Samples, job: Job) -> None:
    for cause, seconds in (dict.fromkeys(_LOSS_CAUSES, 0.0) | job.episodes.lost_seconds).items():
        samples.add("lost_seconds_total", seconds, cause=cause)
    for endpoint, histogram in job.fan_out.durations.items():
        samples.add_histogram(
            "fetch_duration_seconds", histogram.counts, histogram.total, histogram.exemplars, endpoint=endpoint
        )
    possible = product((*FETCH_ENDPOINTS, *job.fan_out.durations), FETCH_FAILURE_REASONS)
    for (endpoint, reason), count in (dict.fromkeys(possible, 0) | job.fan_out.failures).items():
        samples.add("fetch_failures_total", count, endpoint=endpoint, reason=reason)
    for kind, histogram in job.dump_sizes.items():
        samples.add_histogram("dump_size_bytes", histogram.counts, histogram.total, kind=kind)
