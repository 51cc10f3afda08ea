"""Fetches the spans of some steps from the nodes, and makes each step's root."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from distobs.aggregator.job import Job
from distobs.model.snapshot import RankState
from distobs.model.spans import MAX_TRACE_RANKS, Attributes, RankSpans, Span, StepIds, attempt_key
from distobs.protocol.layout import STEP_MODES
from distobs.protocol.requests import Busiest, StepSpans
from distobs.protocol.wire import Answer


class FetchedSpans(NamedTuple):
    ranks: list[RankSpans]
    failures: dict[int, Answer]


def step_ids(job: Job, states: Collection[RankState]) -> StepIds:
    mode = max((state.step_mode for state in states), key=STEP_MODES.index, default=STEP_MODES[0])
    return StepIds(job.run_id, attempt_key(job.roster.origin, job.roster.attempt), mode)


async def informative_ranks(job: Job, ranks: list[int], step: int, timeout: float) -> list[int]:
    """A bounded set: culprits, the ranks that were busiest in that step, and an even spread of the rest."""
    if len(ranks) <= MAX_TRACE_RANKS:
        return ranks
    gathered = await job.fan_out.ask(Busiest(step), ranks, timeout)
    busiest = [busy.rank for busy in sorted(gathered.result, reverse=True)]
    allowed = set(ranks)
    share = MAX_TRACE_RANKS // 4
    culprits = [rank for finding in job.verdict.findings for rank in finding.ranks if rank in allowed]
    chosen = dict.fromkeys([*culprits[:share], *busiest[:share]])
    others = [rank for rank in ranks if rank not in chosen]
    left = MAX_TRACE_RANKS - len(chosen)
    return sorted([*chosen, *(others[at * len(others) // left] for at in range(left))])


async def fetch_spans(
    job: Job, ids: StepIds, ranks: list[int], steps: Sequence[int], timeout: float, unended: str | None, export: bool
) -> FetchedSpans:
    request = StepSpans((ids.run_id, ids.attempt_key, ids.mode), list(steps), unended, export)
    gathered = await job.fan_out.ask(request, ranks, timeout)
    return FetchedSpans(sorted(gathered.result, key=lambda rank: rank.rank), gathered.failures)


def roots(job: Job, ids: StepIds, ranks: Sequence[RankSpans]) -> dict[int, Span]:
    """Each step's root span, from the first rank's start to the last rank's end, by their nodes' clocks."""
    by_step: dict[int, list[Span]] = {}
    for rank in ranks:
        for step, spans in rank.steps.items():
            by_step.setdefault(step, []).append(spans[0])
    made = {}
    for step, spans in sorted(by_step.items()):
        attributes: Attributes = {"distobs.step": step, "distobs.ranks": len(spans)}
        attributes["distobs.attempt"] = job.roster.attempt
        attributes["distobs.world_size"] = job.roster.world_size
        start = min(span.start for span in spans)
        end = max(span.end for span in spans)
        error = min((span.error for span in spans if span.error), key=len, default=None)
        made[step] = Span("step", ids.trace(step), ids.root(step), "", start, end, attributes, error)
    return made


def unanswered_root(ids: StepIds, step: int) -> Span:
    now = time.time_ns()
    error = "Its nodes did not answer in time."
    return Span("step", ids.trace(step), ids.root(step), "", now, now, {"distobs.step": step}, error)
