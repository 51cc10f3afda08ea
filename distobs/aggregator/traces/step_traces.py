"""Fetches the spans of some steps from the nodes, and makes each step's root."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from distobs.aggregator.job import Job
from distobs.aggregator.traces import blames
from distobs.export import trace_size
from distobs.export.otlp import exporter
from distobs.model.ranks import format_ranks
from distobs.model.snapshot import RankState
from distobs.model.spans import (
    CULPRIT,
    MAX_TRACE_RANKS,
    Attributes,
    RankSpans,
    Span,
    StepIds,
    attempt_key,
    spans_left_out,
)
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
    named = (rank for finding in job.verdict.findings for rank in blames.culprits(job, finding) if rank in allowed)
    chosen = dict.fromkeys([*islice(named, share), *busiest[:share]])
    others = [rank for rank in ranks if rank not in chosen]
    left = MAX_TRACE_RANKS - len(chosen)
    return sorted([*chosen, *(others[at * len(others) // left] for at in range(left))])


async def busiest_rank(job: Job, ranks: list[int], step: int, timeout: float) -> list[int]:
    """The one that spent the most time not waiting, if any rank answers."""
    gathered = await job.fan_out.ask(Busiest(step), ranks, timeout)
    return [busy.rank for busy in sorted(gathered.result)[-1:] if busy.rank in ranks]


async def fetch_spans(
    job: Job,
    ids: StepIds,
    ranks: list[int],
    steps: Sequence[int],
    timeout: float,
    unended: str | None,
    export: bool,
    suspects: Sequence[int] = (),
) -> FetchedSpans:
    """The culprits and `suspects` are asked first, and the other ranks share what those leave of a trace's bytes."""
    covering = tuple(b for b in blames.blames(job, ranks) if b.covers(max(steps, default=0), ended=unended is None))
    request = StepSpans((ids.run_id, ids.attempt_key, ids.mode), list(steps), unended, export, covering)
    named = {*suspects, *(rank for blame in covering for rank in blame.culprits)}
    # A silent node would hold up the others until the timeout, and the end of a job does not wait that long.
    first = sorted(rank for rank in named if (member := job.roster.holder(rank)) and member.is_fresh)
    others = [rank for rank in ranks if rank not in first]
    room = trace_size.RANKS_BYTES
    fetched = FetchedSpans([], {})
    if first:
        least = trace_size.LEAST_RANK_BYTES + 3 * trace_size.resource_bytes(exporter.settings, job.resource)
        most = max(room - least * len(others), room * len(first) // len(ranks)) // len(first)
        await _ask(job, replace(request, most_bytes=most, whole=True), first, timeout, fetched)
        sizes = {each.rank: each.size for each in fetched.ranks if 0 < each.size <= most}
        room -= sum(sizes.get(rank, most) for rank in first)  # one that is late may yet send its spans
    if others:
        most = room // len(others)
        if most != trace_size.even_share(job.roster.world_size):
            request = replace(request, most_bytes=most)
        await _ask(job, request, others, timeout, fetched)
    fetched.ranks.sort(key=lambda rank: rank.rank)
    return fetched


async def _ask(job: Job, request: StepSpans, ranks: list[int], timeout: float, fetched: FetchedSpans) -> None:
    gathered = await job.fan_out.ask(request, ranks, timeout)
    # An agent of an earlier release refuses the fields that it does not know.
    refused = [rank for rank, failure in gathered.failures.items() if "unknown field" in failure.text]
    fetched.ranks.extend(gathered.result)
    fetched.failures.update({rank: failure for rank, failure in gathered.failures.items() if rank not in refused})
    if refused:
        again = await job.fan_out.ask(replace(request, blames=(), most_bytes=0, whole=False), refused, timeout)
        fetched.ranks.extend(again.result)
        fetched.failures.update(again.failures)


def roots(job: Job, ids: StepIds, ranks: Sequence[RankSpans]) -> dict[int, Span]:
    """Each step's span `step`, from the first rank's start to the last rank's end, by their nodes' clocks."""
    by_step: dict[int, dict[int, Span]] = {}
    for rank in ranks:
        for step, spans in rank.steps.items():
            by_step.setdefault(step, {})[rank.rank] = spans[0]
    made = {}
    for step, tops in sorted(by_step.items()):
        spans = list(tops.values())
        attributes: Attributes = {"distobs.step": step, "distobs.ranks": len(spans)}
        attributes["distobs.attempt"] = job.roster.attempt
        attributes["distobs.world_size"] = job.roster.world_size
        if job.roster.world_size > len(spans):
            attributes["distobs.ranks.left_out"] = job.roster.world_size - len(spans)
        if left_out := sum(map(spans_left_out, spans)):
            attributes["distobs.spans.left_out"] = min(left_out, 1 << 32)
        if culprits := [rank for rank, span in tops.items() if span.attributes.get("distobs.role") == CULPRIT]:
            attributes["distobs.culprits"] = format_ranks(culprits)
        if any("distobs.ended" in span.attributes for span in spans):
            attributes["distobs.ended"] = False
        start = min(span.start for span in spans)
        end = max(span.end for span in spans)
        error = min((span.error for span in spans if span.error), key=len, default=None)
        made[step] = Span("step", ids.trace(step), ids.root(step), ids.title(step), start, end, attributes, error)
    return made


def unanswered_root(ids: StepIds, step: int) -> Span:
    now = time.time_ns()
    error = "Its nodes did not answer in time."
    return Span("step", ids.trace(step), ids.root(step), ids.title(step), now, now, {"distobs.step": step}, error)


def title(root: Span) -> Span:
    """The span around `step`. Lists of traces show the outermost span's name, and programs search for `step`."""
    attributes = root.attributes
    parts = [f"step {attributes['distobs.step']}"]
    if attributes.get("distobs.reason") == "slow":
        parts.append("slow")
    if "distobs.ended" in attributes:
        parts.append("not ended")
    if culprits := attributes.get("distobs.culprits"):
        parts.append(f"culprit: rank {culprits}" if str(culprits).isdigit() else f"culprits: ranks {culprits}")
    return Span(", ".join(parts), root.trace_id, root.parent_id, "", root.start, root.end, {}, root.error)
