"""memory_growth: steady growth that would reach a limit."""

from __future__ import annotations

import statistics
from itertools import pairwise
from typing import NamedTuple

from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import subject
from distobs.model.findings import Finding
from distobs.model.snapshot import Memory
from distobs.model.text import duration, size

KIND = Kind("memory_growth", "memory keeps growing", Category.TREND, order=230, hold_seconds=30.0)
LEAK = Cause(KIND, None, "Look for a list or cache that grows with each step, or a kept loss that was not detached.")
LEAST_GROWTH_BYTES = 32 << 20
PARTS = 6
# A trend is trusted this many times further ahead than it has been watched.
HORIZON = 600


class _Growth(NamedTuple):
    memory: Memory
    rate: float  # bytes per second
    seconds: float  # how long it has been seen


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    growing: dict[int, _Growth] = {}
    for state in view.living:
        for memory in state.memory:
            if found := _growth(memory, view.thresholds.growth_after):
                growing.setdefault(state.rank, found)
    if not growing:
        return []
    state = view.ranks[max(growing, key=lambda rank: growing[rank].rate)]
    memory, rate, seconds = growing[state.rank]
    on_device = memory.limit == "device"
    per_step = f", {size(rate * state.step_seconds)} per step" if state.step_seconds else ""
    held = size(memory.latest_bytes)
    evidence = [f"Rank {state.rank} holds {held}, and has grown steadily for {duration(seconds)}{per_step}."]
    if memory.free_bytes is not None:
        node_rate = sum(each.rate for rank, each in growing.items() if view.ranks[rank].node == state.node)
        left = memory.free_bytes / (rate if on_device else node_rate)
        evidence.append(f"At this rate the {memory.limit}'s limit is reached in {duration(left)}.")
    ranks = sorted(growing)
    what = "GPU memory" if on_device else "memory"
    summary = f"{subject(ranks, 'uses', 'use')} {size(rate)} more {what} every second."
    return [LEAK.finding(critical=False, ranks=ranks, step=state.steps, summary=summary, evidence=evidence)]


def _growth(memory: Memory, least_seconds: float) -> _Growth | None:
    """Steady growth towards the limit, over all samples or else over the shortest span that is long enough."""
    newest_age = memory.samples[-1][0]
    starts = [place for place, (age, _) in enumerate(memory.samples) if age - newest_age >= least_seconds]
    if not starts:
        return None
    for start in sorted({starts[0], starts[-1]}):
        samples = memory.samples[start:]
        if len(samples) <= PARTS:
            continue
        corners = [samples[round(part * (len(samples) - 1) / PARTS)] for part in range(PARTS + 1)]
        rates = [(later - held) / (age - later_age) for (age, held), (later_age, later) in pairwise(corners)]
        rate = statistics.median(rates)
        seconds = samples[0][0] - newest_age
        # Warm-up comes in jumps, or flattens out. A leak rises in all parts but one, and no slower at the end.
        rises_throughout = rate > 0 and sorted(rates)[1] >= rate / 3
        keeps_rising = rates[-1] >= rate / 3 and sum(rates[-2:]) >= 0.6 * sum(rates[1:3])
        threatens = memory.free_bytes is None or memory.free_bytes <= rate * seconds * HORIZON
        is_recent = newest_age <= seconds / 2
        if rises_throughout and keeps_rising and threatens and is_recent and rate * seconds >= LEAST_GROWTH_BYTES:
            return _Growth(memory, rate, seconds)
    return None


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS))
