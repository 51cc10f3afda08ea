"""Makes a run's report from its record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from distobs.model.runs.parts import CATEGORIES, PARTS, STEP_PARTS, Split, by_category
from distobs.model.runs.record import LIVE_STATES, WRITE_SECONDS, Attempt, RunRecord, restarts_of
from distobs.model.runs.report import Report
from distobs.runs.bottlenecks import bottlenecks

LOST_SECONDS = 4 * WRITE_SECONDS  # allows for a slow file system, and for clocks that differ
_UNSEEN = {
    "steps": "Steps were not watched, so training cannot be told from anything else.",
    "collectives": "Collectives were not watched, so waiting for other ranks counts as compute.",
    "checkpoints": "Checkpoints were not watched, so they count as other.",
    "compile": "torch.compile was not watched, so compilation counts as compute.",
    "lines": "Stacks were not sampled, so lines are missing, and imports after torch's count as the rest of start-up.",
}


class Rates(NamedTuple):
    step_seconds: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None


def state_of(state: str, updated: float, now: float) -> str:
    """A run whose record is no longer written was killed together with its aggregator."""
    return "lost" if state in LIVE_STATES and now - updated > LOST_SECONDS else state


def furthest_step(attempts: Iterable[Attempt]) -> int:
    return sum(attempt.steps - attempt.repeated_steps for attempt in attempts)


def total_split(attempts: Iterable[Attempt]) -> Split:
    split = dict.fromkeys(PARTS, 0.0)
    for attempt in attempts:
        for part, seconds in attempt.seconds.items():
            split[part if part in split else "unseen"] += seconds
    return split


def report_of(record: RunRecord, now: float) -> Report:
    """`now` is the time since 1970."""
    split = total_split(record.attempts)
    seconds = {category: round(spent, 3) for category, spent in by_category(split).items()}
    wall_seconds = round(sum(seconds.values()), 3)
    state = state_of(record.state, record.updated, now)
    rates = _rates(record)
    notes = [_UNSEEN[source] for source in record.traits.blind if source in _UNSEEN]
    if state == "lost":
        notes.append(f"The run was killed before it could say so. Up to {WRITE_SECONDS:g} s of its end are missing.")
    is_known = wall_seconds > 0 and "steps" not in record.traits.blind
    return Report(
        run_id=record.run_id,
        state=state,
        world_size=record.world_size,
        started=record.started,
        attempts=sum(attempt.count for attempt in record.attempts),
        restarts=restarts_of(record),
        wall_seconds=wall_seconds,
        steps=furthest_step(record.attempts),
        repeated_steps=sum(attempt.repeated_steps for attempt in record.attempts),
        samples=_net((attempt.samples, attempt) for attempt in record.attempts),
        tokens=_net((attempt.tokens, attempt) for attempt in record.attempts),
        **rates._asdict(),
        mfu_method=record.mfu.method if record.mfu and rates.mfu else None,
        goodput=round(seconds["training"] / wall_seconds, 4) if is_known else None,
        seconds=seconds,
        parts={
            category: {part: round(split[part], 3) for part in parts}
            for category, parts in CATEGORIES.items()
            if len(parts) > 1
        },
        bottlenecks=bottlenecks(record, split),
        findings=[past.finding for past in record.findings],
        notes=notes,
        host_count=record.host_count,
        hosts=record.hosts,
        command=record.command,
        versions=record.versions,
        variables=record.variables,
        lines=record.lines,
        history=record.history,
    )


def _net(counts: Iterable[tuple[int | None, Attempt]]) -> int | None:
    """Without the share of the steps that were done again. None unless every attempt that made a step has a count."""
    stepped = [(count, attempt) for count, attempt in counts if attempt.steps]
    if not stepped or any(count is None for count, _ in stepped):
        return None
    return sum(round((count or 0) * (1 - attempt.repeated_steps / attempt.steps)) for count, attempt in stepped)


def _stepping_seconds(attempt: Attempt) -> float:
    return sum(attempt.seconds.get(part, 0.0) for part in (*STEP_PARTS, "repeated"))


def _rates(record: RunRecord) -> Rates:
    attempts = [attempt for attempt in record.attempts if attempt.steps]
    seconds = sum(map(_stepping_seconds, attempts))
    if seconds <= 0:
        return Rates()

    def per_second(counts: list[float | None]) -> float | None:
        return None if None in counts else sum(filter(None, counts)) / seconds

    flops = per_second([each.flops_per_rank for each in attempts])
    return Rates(
        step_seconds=seconds / sum(attempt.steps for attempt in attempts),
        samples_per_second=per_second([attempt.samples for attempt in attempts]),
        tokens_per_second=per_second([attempt.tokens for attempt in attempts]),
        mfu=flops / record.mfu.peak_flops if flops and record.mfu and record.mfu.peak_flops > 0 else None,
    )
