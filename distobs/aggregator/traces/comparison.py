"""Fetches one step together with a typical one, for the page that shows them side by side."""

from __future__ import annotations

from typing import NamedTuple

from distobs.aggregator.job import Job
from distobs.aggregator.traces import blames, step_traces
from distobs.aggregator.traces.step_traces import FetchedSpans
from distobs.model.spans import StepIds, has_ended

NEIGHBOURS = 7  # among which a typical step is looked for
MOST_UNENDED = 3


class ComparedSteps(NamedTuple):
    fetched: FetchedSpans
    typical: int | None


async def compare(job: Job, ids: StepIds, ranks: list[int], step: int, timeout: float) -> ComparedSteps:
    states = job.snapshot().ranks
    current = {rank: states[rank].steps + 1 for rank in ranks if rank in states}
    steps = {step}
    if step in current.values() and any(map(blames.stops_the_job, job.verdict.findings)):
        # Ranks may have stopped in different steps, as when the hosts have run ahead of their GPUs.
        steps.update(sorted(set(current.values()), key=lambda other: abs(other - step))[:MOST_UNENDED])
    slow = job.roster.slowest.find(step)
    typical = slow.typical_step if slow and slow in job.roster.slowest.steps else None
    if not typical and current:
        furthest = max(current, key=current.__getitem__)
        last = current[furthest] - 1
        near = min(steps) - 1 if min(steps) > NEIGHBOURS else min(steps) + NEIGHBOURS
        for until in dict.fromkeys((min(near, last), last)):
            candidates = [each for each in range(max(1, until - NEIGHBOURS + 1), until + 1) if each not in steps]
            if typical := await _median_step(job, ids, furthest, candidates, timeout):
                break
    wanted = sorted(steps | {typical} if typical else steps)
    return ComparedSteps(await step_traces.fetch_spans(job, ids, ranks, wanted, timeout, "", export=False), typical)


async def _median_step(job: Job, ids: StepIds, rank: int, steps: list[int], timeout: float) -> int | None:
    found, _ = await step_traces.fetch_spans(job, ids, [rank], steps, timeout, None, export=False)
    ended = ((step, spans[0]) for each in found for step, spans in each.steps.items() if has_ended(spans))
    by_length = sorted((top.end - top.start, step) for step, top in ended)
    return by_length[(len(by_length) - 1) // 2][1] if by_length else None
