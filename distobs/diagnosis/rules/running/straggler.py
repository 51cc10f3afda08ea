"""straggler: a rank that its peers wait for, step after step."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from distobs.diagnosis.analysis.idle_servers import may_train
from distobs.diagnosis.analysis.view import View, sides
from distobs.diagnosis.wording import subject, table, where
from distobs.model.findings import WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames, RankState, Window
from distobs.model.text import duration

WINDOWS = 6
LEAST_SLOW_WINDOWS = 3
LEAST_SPAN = 5  # windows from the first slow one to the last
LEAST_DELAY_SECONDS = 0.002
ADVICE = {
    "compute": "Look for a throttled GPU or CPU, another process on that device, or more work per step on that rank.",
    "input": "Look at that rank's data: a slow disk or mount, larger samples, or too few loader workers.",
    "gc": "Call gc.freeze() after set-up, or gc.disable() and collect on all ranks in the same step.",
    "compile": "Give torch.compile fewer shapes: pad the inputs, or mark the changing dimension as dynamic.",
}
DOING = {"gc": "collecting garbage", "compile": "compiling", "input": "waiting for input", "compute": "computing"}
Figure = Callable[[Window], float]


def _peers(view: View) -> list[list[int]]:
    """Ranks that do the same work. Stages of a pipeline do not, and may rightly differ."""
    states = {state.rank: state for state in view.living if len(state.windows) >= WINDOWS and view.sees(state.rank)}
    links = {
        rank: {c.peer for c in state.channels.values() if c.peer is not None and c.issued >= state.steps / 2}
        for rank, state in states.items()
    }
    stage: dict[int, int | None] = {}
    for start in sorted(links):
        if start in stage:
            continue
        chain, linked = [start], {start}
        for rank in chain:
            chain += (new := links.get(rank, set()) - linked)
            linked |= new
        known = [states[rank] for rank in chain if rank in states]
        # In a ring every rank sends and receives alike; a pipeline has ends.
        alike = len({_signature(state) for state in known}) == 1 and len({_traffic(state) for state in known}) == 1
        ring = alike and not any(_takes_turns(view, state) for state in known)
        stage |= {rank: None if ring else place for place, rank in enumerate(sorted(chain))}
    roles = sides(states, lambda rank: (stage[rank], _signature(states[rank]), states[rank].step_mode))
    return [ranks for ranks in roles if len(ranks) > 1]


def _signature(state: RankState) -> str:
    return state.model.signature if state.model else ""


def _traffic(state: RankState) -> tuple[tuple[str, int], ...]:
    pairs = [
        channel for channel in state.channels.values() if channel.peer is not None and channel.issued >= state.steps / 2
    ]
    return tuple(sorted((channel.kind, round(channel.issued / max(1, state.steps))) for channel in pairs))


def _takes_turns(view: View, state: RankState) -> bool:
    """The two stages of a short pipeline send and receive alike too, but only the last one has a loss."""
    partners = [view.ranks[c.peer] for c in state.channels.values() if c.peer in view.ranks and c.peer is not None]
    return any((partner.loss is None) != (state.loss is None) for partner in partners)


def _per_step(state: RankState, figure: Figure) -> list[float]:
    return [figure(window) / window.steps for window in state.windows[-WINDOWS:]]


def _mean(states: list[RankState], figure: Figure) -> float:
    return statistics.median(statistics.fmean(_per_step(state, figure)) for state in states)


def stragglers(view: View) -> list[Finding]:
    found = []
    for ranks in _peers(view):
        states = [view.ranks[rank] for rank in ranks]
        if finding := _slow_ranks(view, states) or _moving_pauses(view, states):
            found.append(finding)
    return found


def _lasting(view: View, delays: list[float], steps: list[float]) -> bool:
    """The delay is there in every window, or keeps coming back. Once or twice, it is a checkpoint."""
    share = view.thresholds.straggler_share
    slow = [at for at, delay in enumerate(delays) if delay >= max(share * steps[at], LEAST_DELAY_SECONDS)]
    if len(slow) < LEAST_SLOW_WINDOWS or slow[-1] - slow[0] + 1 < LEAST_SPAN or slow[-1] < len(delays) - 3:
        return False
    return statistics.fmean(delay / step for delay, step in zip(delays, steps, strict=True) if step) >= share


def _slow_ranks(view: View, states: list[RankState]) -> Finding | None:
    waits = {state.rank: _per_step(state, lambda window: window.wait) for state in states}
    usual = [statistics.median_high(column) for column in zip(*waits.values(), strict=True)]
    steps = [
        statistics.median(column) for column in zip(*(_per_step(s, lambda w: w.seconds) for s in states), strict=True)
    ]
    delays = {
        rank: [typical - own for typical, own in zip(usual, own_waits, strict=True)]
        for rank, own_waits in waits.items()
    }
    slow = [state for state in states if _lasting(view, delays[state.rank], steps)]
    if not slow:
        return None
    others = _without(states, slow)
    delay = statistics.median(statistics.fmean(delays[state.rank]) for state in slow)
    figures: dict[str, Figure] = {"gc": lambda w: w.gc, "compile": lambda w: w.compile, "input": lambda w: w.input}
    excess = {cause: max(0.0, _mean(slow, figure) - _mean(others, figure)) for cause, figure in figures.items()}
    # Pauses and compilations lie inside the phases, so they are looked at first.
    cause = next((cause for cause, seconds in excess.items() if seconds >= delay / 2), "compute")
    if cause == "compute" and _wait_for_requests(view, slow, others, delay):
        return None
    ranks, step = [state.rank for state in slow], statistics.fmean(steps)
    summary = (
        f"{subject(ranks, 'spends', 'spend')} {duration(delay)} more per step {DOING[cause]} "
        f"than {'its' if len(ranks) == 1 else 'their'} peers, who wait {delay / step:.0%} of the time."
    )
    return _finding(view, cause, slow, others, summary, delay / step)


def _wait_for_requests(view: View, slow: list[RankState], others: list[RankState], delay: float) -> bool:
    """In a server, a group's first rank takes the requests, and its workers wait while it is outside the model."""
    if any(may_train(state) or state.phase_seconds.get("input") for state in (*slow, *others)):
        return False
    lead = all(any(view.members(state.rank, group)[:1] == [state.rank] for group in state.groups) for state in slow)
    in_the_model = _mean(slow, lambda window: window.forward) - _mean(others, lambda window: window.forward)
    return lead and in_the_model < delay / 2


def _without(states: list[RankState], some: list[RankState]) -> list[RankState]:
    ranks = {state.rank for state in some}
    return [state for state in states if state.rank not in ranks]


def _hot_spots(view: View, rank: int) -> list[Frames]:
    detail = view.snapshot.details.get(rank)
    return detail.hot_spots if detail else []


def _moving_pauses(view: View, states: list[RankState]) -> Finding | None:
    """Each rank pauses as long as the others on average, but in turn, so all wait for every pause."""
    pauses = {state.rank: _per_step(state, lambda window: window.gc) for state in states}
    if not any(map(any, pauses.values())):
        return None
    waits = [
        statistics.median(column) for column in zip(*(_per_step(s, lambda w: w.wait) for s in states), strict=True)
    ]
    steps = _per_step(states[0], lambda window: window.seconds)
    elsewhere = [sum(column) - statistics.median(column) for column in zip(*pauses.values(), strict=True)]
    # Pauses that coincide make nobody wait. In a large job they overlap, and then one pause is the measure.
    longest = [max(column) for column in zip(*pauses.values(), strict=True)]
    delays = [
        min(wait, total) if wait >= 0.7 * min(total, 4 * peak) else 0.0
        for wait, total, peak in zip(waits, elsewhere, longest, strict=True)
    ]
    if not _lasting(view, delays, steps):
        return None
    most = max(map(sum, pauses.values()))
    pausing = [state for state in states if sum(pauses[state.rank]) >= most / 4]
    delay, step = statistics.fmean(delays), statistics.fmean(steps)
    summary = (
        f"{subject([state.rank for state in pausing])} pause for garbage collection in turn, "
        f"and all wait {duration(delay)} per step for that."
    )
    return _finding(view, "gc", pausing, _without(states, pausing), summary, delay / step)


def _finding(
    view: View, cause: str, slow: list[RankState], others: list[RankState], summary: str, share: float
) -> Finding:
    figures: dict[str, Figure] = {
        "input": lambda w: w.input,
        "forward": lambda w: w.forward,
        "backward": lambda w: w.backward,
        "optimizer": lambda w: w.optimizer,
        "other": lambda w: max(0.0, w.seconds - w.input - w.forward - w.backward - w.optimizer - w.wait),
        "waiting": lambda w: w.wait,
    }
    if cause in ("gc", "compile"):
        figures[f"({cause})"] = lambda w: getattr(w, cause)
    rows = [("per step", *figures)]
    for label, states in ((name_ranks(state.rank for state in slow), slow), ("typical rank", others)):
        if states:
            rows.append((label, *(duration(_mean(states, figure)) for figure in figures.values())))
    first = slow[0]
    return Finding(
        kind="straggler",
        cause=cause,
        severity=WARNING,
        ranks=[state.rank for state in slow],
        waiting_ranks=[state.rank for state in others],
        step=first.steps,
        summary=summary,
        evidence=table(rows),
        advice=ADVICE[cause],
        where=where(*((first.rank, frames) for frames in _hot_spots(view, first.rank))),
        lost_share=min(1.0, share),
        seconds=sum(window.seconds for window in first.windows[-WINDOWS:]),
    )
