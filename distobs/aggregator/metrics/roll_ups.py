"""What the ranks' digests say of the whole job, in a number of series that does not grow with the ranks."""

from __future__ import annotations

import heapq
import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from itertools import filterfalse

from distobs.aggregator.job import Job
from distobs.aggregator.overview import RECENT_WINDOWS, job_phase_shares, rank_letters
from distobs.export.prometheus import Samples
from distobs.model import overview as letters
from distobs.model.catalogue import MAX_LISTED_RANKS, RANK_STATES
from distobs.model.snapshot import RankState, Snapshot
from distobs.runs.work import job_work

# Below this, ranks are listed by number. Otherwise noise would start new series at every scrape of a large job.
NOTABLE_WAIT_RATIO = 0.05
_CODES = {
    letter: RANK_STATES.index(state)
    for letter, state in {
        letters.RUNNING: "running", letters.SEEN: "running", letters.ENDED: "ended", letters.WAITING: "waiting",
        letters.SILENT: "silent", letters.STOPPED: "stopped", letters.FAILED: "failed", letters.NAMED: "named",
        letters.IDLE: "running",  # the codes are in order of gravity, and are promised to stay
    }.items()
}  # fmt: skip


_FIGURES = (
    "steps", "step_duration_seconds", "last_step_age_seconds", "wait_ratio", "input_ratio", "loss",
    "resident_memory_bytes",
)  # fmt: skip


def _figures(state: RankState) -> tuple[float | None, ...]:
    """The values of _FIGURES, as a plain tuple for speed: this runs for every rank of a large job at each scrape.

    All are taken at one visit, since the states do not fit the processor's cache, and each pass fetches them anew.
    """
    seconds = 0.0
    waited = 0.0
    loading = 0.0
    for window in state.windows[-RECENT_WINDOWS:]:
        seconds += window.seconds
        waited += window.wait
        loading += window.input
    return (
        state.steps if state.steps or state.step_mode != "forward" else None,
        state.step_seconds,
        state.step_age if state.alive else None,
        waited / seconds if seconds and "collectives" not in state.blind else None,
        loading / seconds if seconds else None,
        None if state.loss is None else float(state.loss),
        state.rss,
    )


def add_roll_ups(samples: Samples, job: Job, snapshot: Snapshot) -> None:
    states = list(snapshot.ranks.values())
    for name, column in zip(_FIGURES, zip(*map(_figures, states), strict=True), strict=False):
        values = {rank: value for rank, value in zip(snapshot.ranks, column, strict=True) if value is not None}
        _roll_up(samples, name, values)
        if name == "wait_ratio":
            _waited_for(samples, values)
    for phase, share in job_phase_shares(states, with_asides=False).items():
        samples.add("job_phase_ratio", share, phase=phase)
    _states(samples, {rank: _CODES[letter] for rank, letter in rank_letters(job.verdict, snapshot).items()})
    # Silent nodes count with their last figure, and a partial sum is left out: a counter that fell would be a reset.
    latest = list({state.rank: state for member in job.roster.members for state in member.states}.values())
    if len(latest) == snapshot.world_size and (drawn := sum(state.samples for state in latest)):
        samples.add("job_samples_total", drawn)
    work = job_work(latest, snapshot.world_size)
    for name, value in (
        ("job_trained_samples_total", work.samples),
        ("job_tokens_total", work.tokens),
        ("job_step_loss", work.loss),
        ("job_mfu_ratio", job.progress.current_mfu(time.monotonic()) if any(s.alive for s in states) else None),
    ):
        if value is not None:
            samples.add(name, value)


def _roll_up(samples: Samples, name: str, values: dict[int, float]) -> None:
    if not values:
        return
    ordered = sorted(filterfalse(math.isnan, values.values()))
    ordered += [math.nan] * (len(values) - len(ordered))  # NaN is the worst
    middle = statistics.fmean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1])
    for stat, value in (("min", ordered[0]), ("median", middle), ("max", ordered[-1])):
        samples.add(f"job_{name}", value, stat=stat)
    worst = next(rank for rank, value in reversed(values.items()) if value == ordered[-1] or math.isnan(value))
    samples.add("job_max_rank", worst, metric=name)


def _waited_for(samples: Samples, waits: dict[int, float]) -> None:
    """The rank that comes last to a collective is the one that does not wait in it."""
    if len(waits) < 2:
        return
    usual = statistics.median_high(waits.values())
    notable = {rank: usual - own if usual - own >= NOTABLE_WAIT_RATIO else 0.0 for rank, own in waits.items()}
    for rank in _foremost(notable):
        samples.add("job_waited_for_ratio", max(0.0, usual - waits[rank]), rank=str(rank))


def _states(samples: Samples, codes: dict[int, int]) -> None:
    counts = Counter(codes.values())
    for code, state in enumerate(RANK_STATES):
        samples.add("job_ranks", counts[code], state=state)
    for rank in _foremost(codes):
        samples.add("job_rank_state", codes[rank], rank=str(rank))


def _foremost(weights: Mapping[int, float]) -> list[int]:
    """Among equals the first, which are the lowest ranks."""
    return heapq.nlargest(MAX_LISTED_RANKS, weights, key=weights.__getitem__)
