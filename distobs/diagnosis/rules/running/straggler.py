"""straggler: a rank that its peers wait for, step after step."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distobs.diagnosis.analysis.idle_servers import may_train
from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.running import recompile_storm
from distobs.diagnosis.wording import subject, table, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Channel, RankState, Window
from distobs.model.text import duration

Figure = Callable[[Window], float]  # the seconds of a window that went to one thing


@dataclass(frozen=True, eq=False)
class Slowdown(Cause):
    doing: str  # follows "Rank 2 spends 30 ms more per step "
    figure: Figure | None = None  # it is the cause if this explains half of the delay


KIND = Kind("straggler", "slow ranks hold the job back", Category.TREND, order=220, hold_seconds=10.0)
# They are tried in this order, since pauses and compilations lie inside the phases of a step.
GC = Slowdown(
    KIND,
    "gc",
    "Call gc.freeze() after set-up, or gc.disable() and collect on all ranks in the same step.",
    doing="collecting garbage",
    figure=lambda window: window.gc,
)
COMPILE = Slowdown(
    KIND,
    "compile",
    "Give torch.compile fewer shapes: pad the inputs, or mark the changing dimension as dynamic.",
    doing="compiling",
    figure=lambda window: window.compile,
)
INPUT = Slowdown(
    KIND,
    "input",
    "Look at that rank's data: a slow disk or mount, larger samples, or too few loader workers.",
    doing="waiting for input",
    figure=lambda window: window.input,
)
COMPUTE = Slowdown(
    KIND,
    "compute",
    "Look for a throttled GPU or CPU, another process on that device, or more work per step on that rank.",
    doing="computing",
)

WINDOWS = 6
LEAST_SLOW_WINDOWS = 3
LEAST_SPAN = 5  # windows from the first slow one to the last
LEAST_DELAY_SECONDS = 0.002
_COLUMNS: dict[str, Figure] = {
    "input": lambda w: w.input,
    "forward": lambda w: w.forward,
    "backward": lambda w: w.backward,
    "optimizer": lambda w: w.optimizer,
    "other": lambda w: max(0.0, w.seconds - w.input - w.forward - w.backward - w.optimizer - w.wait),
    "waiting": lambda w: w.wait,
}


def _find(facts: Facts) -> list[Finding]:
    found = []
    for ranks in _peers(facts.view):
        states = [facts.view.ranks[rank] for rank in ranks]
        if finding := _slow_ranks(facts.view, states) or _moving_pauses(facts.view, states):
            found.append(finding)
    return found


def _peers(view: View) -> list[list[int]]:
    """Ranks that do the same work. Stages of a pipeline do not, and may rightly differ."""
    states = {state.rank: state for state in view.living if len(state.windows) >= WINDOWS and view.sees(state.rank)}
    transfers = {rank: _regular_transfers(state) for rank, state in states.items()}
    stage: dict[int, int | None] = {}  # a rank's place in its pipeline
    for start in sorted(states):
        if start in stage:
            continue
        chain = _linked_to(start, transfers)
        known = [states[rank] for rank in chain if rank in states]
        # In a ring every rank sends and receives alike; a pipeline has ends.
        alike = len({(_signature(state), _traffic(state, transfers[state.rank])) for state in known}) == 1
        ring = alike and not any(_takes_turns(view, state) for state in known)
        stage |= {rank: None if ring else place for place, rank in enumerate(sorted(chain))}
    roles = group_by(states, lambda rank: (stage[rank], _signature(states[rank]), states[rank].step_mode))
    return [ranks for ranks in roles if len(ranks) > 1]


def _regular_transfers(state: RankState) -> list[Channel]:
    """Its channels to or from one other rank that it uses in at least every other step."""
    return [each for each in state.channels.values() if each.peer is not None and each.issued >= state.steps / 2]


def _linked_to(start: int, transfers: dict[int, list[Channel]]) -> set[int]:
    """The rank, its partners, theirs, and so on."""
    linked = {start}
    queue = [start]
    for rank in queue:
        for channel in transfers.get(rank, ()):
            if channel.peer is not None and channel.peer not in linked:
                linked.add(channel.peer)
                queue.append(channel.peer)
    return linked


def _signature(state: RankState) -> str:
    return state.model.signature if state.model else ""


def _traffic(state: RankState, transfers: list[Channel]) -> tuple[tuple[str, int], ...]:
    """How many sends or receives it has in a step, on each channel."""
    return tuple(sorted((channel.kind, round(channel.issued / max(1, state.steps))) for channel in transfers))


def _takes_turns(view: View, state: RankState) -> bool:
    """The two stages of a short pipeline send and receive alike too, but only the last one has a loss."""
    partners = [view.ranks[each.peer] for each in state.channels.values() if each.peer in view.ranks]
    return any((partner.loss is None) != (state.loss is None) for partner in partners)


def _per_step(state: RankState, figure: Figure) -> list[float]:
    """One value for each recent window."""
    return [figure(window) / window.steps for window in state.windows[-WINDOWS:]]


def _across_ranks(combine: Callable[[Iterable[float]], float], per_rank: Iterable[list[float]]) -> list[float]:
    """One value for each window, from those of all ranks."""
    return [combine(values) for values in zip(*per_rank, strict=True)]


def _typical(states: list[RankState], figure: Figure) -> float:
    """The median rank's mean per step."""
    return statistics.median(statistics.fmean(_per_step(state, figure)) for state in states)


def _excess(slow: list[RankState], others: list[RankState], figure: Figure) -> float:
    return max(0.0, _typical(slow, figure) - _typical(others, figure))


def _is_lasting(view: View, delays: list[float], step_seconds: list[float]) -> bool:
    """The delay is there in every window, or keeps coming back. Once or twice, it is a checkpoint."""
    share = view.thresholds.straggler_share
    slow = [at for at, delay in enumerate(delays) if delay >= max(share * step_seconds[at], LEAST_DELAY_SECONDS)]
    if len(slow) < LEAST_SLOW_WINDOWS or slow[-1] - slow[0] + 1 < LEAST_SPAN or slow[-1] < len(delays) - 3:
        return False
    return statistics.fmean(delay / step for delay, step in zip(delays, step_seconds, strict=True) if step) >= share


def _slow_ranks(view: View, states: list[RankState]) -> Finding | None:
    """A slow rank is one that waits less than its peers, since they wait for it."""
    waits = {state.rank: _per_step(state, lambda w: w.wait) for state in states}
    usual_waits = _across_ranks(statistics.median_high, waits.values())
    step_seconds = _across_ranks(statistics.median, (_per_step(state, lambda w: w.seconds) for state in states))
    delays = {rank: [usual - own for usual, own in zip(usual_waits, waits[rank], strict=True)] for rank in waits}
    slow = [state for state in states if _is_lasting(view, delays[state.rank], step_seconds)]
    if not slow:
        return None
    others = _without(states, slow)
    delay = statistics.median(statistics.fmean(delays[state.rank]) for state in slow)
    cause = _cause_of(slow, others, delay)
    if cause is COMPUTE and _wait_for_requests(view, slow, others, delay):
        return None
    ranks = [state.rank for state in slow]
    share = delay / statistics.fmean(step_seconds)
    summary = (
        f"{subject(ranks, 'spends', 'spend')} {duration(delay)} more per step {cause.doing} "
        f"than {'its' if len(ranks) == 1 else 'their'} peers, who wait {share:.0%} of the time."
    )
    return _finding(view, cause, slow, others, summary, share)


def _cause_of(slow: list[RankState], others: list[RankState], delay: float) -> Slowdown:
    for cause in KIND.causes:
        if isinstance(cause, Slowdown) and cause.figure and _excess(slow, others, cause.figure) >= delay / 2:
            return cause
    return COMPUTE


def _wait_for_requests(view: View, slow: list[RankState], others: list[RankState], delay: float) -> bool:
    """In a server, a group's first rank takes the requests, and its workers wait while it is outside the model."""
    if any(may_train(state) or state.phase_seconds.get("input") for state in (*slow, *others)):
        return False
    lead = all(any(view.members(state.rank, group)[:1] == [state.rank] for group in state.groups) for state in slow)
    return lead and _excess(slow, others, _COLUMNS["forward"]) < delay / 2


def _without(states: list[RankState], some: list[RankState]) -> list[RankState]:
    ranks = {state.rank for state in some}
    return [state for state in states if state.rank not in ranks]


def _moving_pauses(view: View, states: list[RankState]) -> Finding | None:
    """Each rank pauses as long as the others on average, but in turn, so all wait for every pause."""
    pauses = {state.rank: _per_step(state, lambda w: w.gc) for state in states}
    if not any(map(any, pauses.values())):
        return None
    waits = _across_ranks(statistics.median, (_per_step(state, lambda w: w.wait) for state in states))
    step_seconds = _per_step(states[0], lambda w: w.seconds)
    delays = []
    for wait, of_each_rank in zip(waits, zip(*pauses.values(), strict=True), strict=True):
        elsewhere = sum(of_each_rank) - statistics.median(of_each_rank)
        # Pauses that coincide make nobody wait. In a large job they overlap, and then one pause is the measure.
        waits_for_them = wait >= 0.7 * min(elsewhere, 4 * max(of_each_rank))
        delays.append(min(wait, elsewhere) if waits_for_them else 0.0)
    if not _is_lasting(view, delays, step_seconds):
        return None
    most = max(map(sum, pauses.values()))
    pausing = [state for state in states if sum(pauses[state.rank]) >= most / 4]
    delay = statistics.fmean(delays)
    summary = (
        f"{subject([state.rank for state in pausing])} pause for garbage collection in turn, "
        f"and all wait {duration(delay)} per step for that."
    )
    return _finding(view, GC, pausing, _without(states, pausing), summary, delay / statistics.fmean(step_seconds))


def _finding(
    view: View, cause: Slowdown, slow: list[RankState], others: list[RankState], summary: str, share: float
) -> Finding:
    columns = dict(_COLUMNS)
    if cause.figure and cause.name not in columns:  # in brackets, since it is part of the other columns
        columns[f"({cause.name})"] = cause.figure
    ranks = [state.rank for state in slow]
    rows = [("per step", *columns)]
    for label, states in ((name_ranks(ranks), slow), ("typical rank", others)):
        if states:
            rows.append((label, *(duration(_typical(states, figure)) for figure in columns.values())))
    first = slow[0]
    return cause.finding(
        critical=False,
        ranks=ranks,
        waiting_ranks=[state.rank for state in others],
        step=first.steps,
        summary=summary,
        evidence=table(rows),
        where=where(*((first.rank, frames) for frames in view.detail(first.rank).hot_spots)),
        lost_share=min(1.0, share),
        seconds=sum(window.seconds for window in first.windows[-WINDOWS:]),
    )


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS, recompile_storm.KIND))
