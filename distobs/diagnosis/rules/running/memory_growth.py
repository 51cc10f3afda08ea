"""memory_growth: steady growth that would reach a limit."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from itertools import pairwise

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.wording import subject
from distobs.model.findings import WARNING, Finding
from distobs.model.snapshot import Memory
from distobs.model.text import duration, size

LEAST_GROWTH_BYTES = 32 << 20
PARTS = 6
# A trend is trusted this many times further ahead than it has been watched.
HORIZON = 600


@dataclass
class _Trend:
    memory: Memory
    rate: float
    seconds: float


def _trend(memory: Memory, least_seconds: float) -> _Trend | None:
    """Warm-up comes in jumps, or flattens out. A leak rises in every part of the span, and no slower at its end."""
    newest = memory.samples[-1][0]
    enough = [place for place, (age, _) in enumerate(memory.samples) if age - newest >= least_seconds]
    for start in dict.fromkeys([enough[0], enough[-1]] if enough else []):
        samples = memory.samples[start:]
        if len(samples) <= PARTS:
            continue
        corners = [samples[round(part * (len(samples) - 1) / PARTS)] for part in range(PARTS + 1)]
        rates = [(after[1] - before[1]) / (before[0] - after[0]) for before, after in pairwise(corners)]
        rate, seconds = statistics.median(rates), samples[0][0] - newest
        steady = (
            rate > 0
            and sorted(rates)[1] >= rate / 3
            and rates[-1] >= rate / 3
            and sum(rates[-2:]) >= 0.6 * sum(rates[1:3])
        )
        threatens = memory.room is None or memory.room <= rate * seconds * HORIZON
        if steady and threatens and rate * seconds >= LEAST_GROWTH_BYTES and newest <= seconds / 2:
            return _Trend(memory, rate, seconds)
    return None


def memory_growth(view: View) -> list[Finding]:
    trends = {
        state.rank: found[0]
        for state in view.living
        if (found := [trend for memory in state.memory if (trend := _trend(memory, view.thresholds.growth_after))])
    }
    if not trends:
        return []
    rank = max(trends, key=lambda rank: trends[rank].rate)
    trend, state = trends[rank], view.ranks[rank]
    on_device = trend.memory.limit == "device"
    per_step = f", {size(trend.rate * state.step_seconds)} per step" if state.step_seconds else ""
    evidence = [
        f"Rank {rank} holds {size(trend.memory.samples[-1][1])}, "
        f"and has grown steadily for {duration(trend.seconds)}{per_step}."
    ]
    if trend.memory.room is not None:
        sharing = [trends[other] for other in trends if view.ranks[other].node == state.node and not on_device] or [
            trend
        ]
        left = trend.memory.room / sum(each.rate for each in sharing)
        evidence.append(f"At this rate the {trend.memory.limit}'s limit is reached in {duration(left)}.")
    ranks, what = sorted(trends), "GPU memory" if on_device else "memory"
    return [
        Finding(
            kind="memory_growth",
            severity=WARNING,
            ranks=ranks,
            step=state.steps,
            summary=f"{subject(ranks, 'uses', 'use')} {size(trend.rate)} more {what} every second.",
            evidence=evidence,
            advice="Look for a list or cache that grows with each step, or a kept loss that was not detached.",
        )
    ]
