"""memory_growth: steady growth that will soon reach a limit, or that a rank does not share with its peers."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import subject
from distobs.model.findings import Finding
from distobs.model.snapshot import Memory, RankState
from distobs.model.text import duration, size

KIND = Kind("memory_growth", "memory keeps growing", Category.TREND, order=230, hold_seconds=30.0)
LEAK = Cause(KIND, None, "Look for a list or cache that grows with each step, or a kept loss that was not detached.")
LEAST_GROWTH_BYTES = 32 << 20
PARTS = 6
UNLIKE_PEERS_FACTOR = 4
# A trend is trusted this many times further ahead than it has been watched.
UNLIKE_PEERS_HORIZON = 600
SHARED_HORIZON = 30
FIRST_EPOCH_HORIZON = 5  # a dataset's cache fills as evenly as a leak


class _Growth(NamedTuple):
    memory: Memory
    rate: float  # bytes per second
    seconds: float  # how long it has been seen


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    steady = {
        state.rank: list(filter(None, (_growth(memory, view.thresholds.growth_after) for memory in state.memory)))
        for state in view.living
    }
    on_node: defaultdict[str, float] = defaultdict(float)
    for rank, found in steady.items():
        on_node[view.ranks[rank].node] += next((each.rate for each in found if each.memory.limit != "device"), 0.0)
    rates = [_recent_rate(state) for state in view.living if state.steps]
    usual_rate = statistics.median_low(rates) if len(rates) > 1 else math.inf
    growing: dict[int, _Growth] = {}
    for rank, found in steady.items():
        state = view.ranks[rank]
        for growth in found:
            rate = growth.rate if growth.memory.limit == "device" else on_node[state.node]
            if _will_matter(state, growth, rate, is_unlike_peers=growth.rate >= UNLIKE_PEERS_FACTOR * usual_rate):
                growing.setdefault(rank, growth)
    if not growing:
        return []
    state = view.ranks[max(growing, key=lambda rank: growing[rank].rate)]
    memory, rate, seconds = growing[state.rank]
    on_device = memory.limit == "device"
    per_step = f", {size(rate * state.step_seconds)} per step" if state.step_seconds else ""
    held = size(memory.latest_bytes)
    evidence = [f"Rank {state.rank} holds {held}, and has grown steadily for {duration(seconds)}{per_step}."]
    if memory.free_bytes is not None:
        left = memory.free_bytes / (rate if on_device else on_node[state.node])
        evidence.append(f"At this rate the {memory.limit}'s limit is reached in {duration(left)}.")
    ranks = sorted(growing)
    what = "GPU memory" if on_device else "memory"
    summary = f"{subject(ranks, 'uses', 'use')} {size(rate)} more {what} every second."
    return [LEAK.finding(critical=False, ranks=ranks, step=state.steps, summary=summary, evidence=evidence)]


def _recent_rate(state: RankState) -> float:
    """Steady or not: peers that fill the same cache in jumps are no different."""
    ends = [(each.samples[0], each.samples[-1]) for each in state.memory if each.samples]
    return max(
        (max(0.0, last - first) / (age - last_age) for (age, first), (last_age, last) in ends if age > last_age),
        default=0.0,
    )


def _will_matter(state: RankState, growth: _Growth, rate: float, is_unlike_peers: bool) -> bool:
    """`rate` is that of all that share the limit."""
    free_bytes = growth.memory.free_bytes
    if free_bytes is None:
        return is_unlike_peers
    shared_horizon = SHARED_HORIZON if state.epochs else FIRST_EPOCH_HORIZON
    return free_bytes <= rate * growth.seconds * (UNLIKE_PEERS_HORIZON if is_unlike_peers else shared_horizon)


def _has_left_its_range(sizes: list[float]) -> bool:
    """Activations come and go within a step, so a few readings may line up by chance."""
    third = len(sizes) // 3
    return min(sizes[-third:]) > max(sizes[:third])


def _growth(memory: Memory, least_seconds: float) -> _Growth | None:
    """Steady growth, over all samples or else over the shortest span that is long enough."""
    newest_age = memory.samples[-1][0]
    starts = [place for place, (age, _) in enumerate(memory.samples) if age - newest_age >= least_seconds]
    if not starts:
        return None
    for start in sorted({starts[0], starts[-1]}):
        samples = memory.samples[start:]
        if len(samples) <= PARTS or not _has_left_its_range([held for _, held in samples]):
            continue
        corners = [samples[round(part * (len(samples) - 1) / PARTS)] for part in range(PARTS + 1)]
        rates = [(later - held) / (age - later_age) for (age, held), (later_age, later) in pairwise(corners)]
        rate = statistics.median(rates)
        seconds = samples[0][0] - newest_age
        # Warm-up comes in jumps, or flattens out. A leak rises in all parts but one, and no slower at the end.
        rises_throughout = rate > 0 and sorted(rates)[1] >= rate / 3
        keeps_rising = rates[-1] >= rate / 3 and sum(rates[-2:]) >= 0.6 * sum(rates[1:3])
        is_recent = newest_age <= seconds / 2
        if rises_throughout and keeps_rising and is_recent and rate * seconds >= LEAST_GROWTH_BYTES:
            return _Growth(memory, rate, seconds)
    return None


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS))
