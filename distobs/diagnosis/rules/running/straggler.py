"""straggler: a rank that its peers wait for, step after step.

On a GPU it is the device that waits, and not the host, so there only the steps that the devices have timed count.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distobs.diagnosis.analysis.device_lateness import (
    LEAST_DELAY_SECONDS,
    DeviceFigure,
    Lateness,
    TimedSteps,
    late_ranks,
)
from distobs.diagnosis.analysis.idle_servers import may_train
from distobs.diagnosis.analysis.peers import peer_sets
from distobs.diagnosis.analysis.view import LEAST_STALL_SECONDS, View
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.running import recompile_storm
from distobs.diagnosis.wording import subject, table, where
from distobs.model.device_times import WORK_PHASES
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState, Window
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
NO_CPU = Slowdown(
    KIND,
    "compute",
    "It is ready to run, but gets no CPU. Look for other processes on its cores, or too many threads.",
    doing="waiting for a free CPU",
    figure=lambda window: window.runnable,
)
OUTSIDE_THE_MODEL = Slowdown(
    KIND,
    "compute",
    "Look at what that rank alone does between its steps, such as logging, or for a busy CPU on its host.",
    doing="outside the model",
)
SLOW_GPU = Slowdown(
    KIND,
    "compute",
    "Look for a throttled GPU, another process on it, or more work per step on that rank.",
    doing="computing",
)
HOST_NOT_AHEAD = Slowdown(
    KIND,
    "compute",
    "No kernels were seen queued during the lost time, so look for slow Python or a busy CPU on that rank first. "
    "Slow kernels are not ruled out: a sync such as .item() in that part of the step would hide them.",
    doing="computing",
)

WINDOWS = 6
LEAST_SLOW_WINDOWS = 3
LEAST_SPAN = 5  # windows from the first slow one to the last
_MORE_PASSES = 1.05  # than its peers make in a step, and a rank is taken to evaluate
_STARVED_SHARE = 0.1  # of a step; more than taking a ready batch over should cost
COLUMNS: dict[str, Figure] = {
    "input": lambda w: w.input,
    "forward": lambda w: w.forward,
    "backward": lambda w: w.backward,
    "optimizer": lambda w: w.optimizer,
    "other": lambda w: max(0.0, w.seconds - w.input - w.forward - w.backward - w.optimizer - w.wait),
    "waiting": lambda w: w.wait,
}
PLACES = {
    "input": "while it loads input",
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer",
    "other": "outside the model and the optimizer",
}
_NAMED_SHARE = 0.25  # of a delay, from which a phase is named


def _by_phase(field: str, at: int) -> DeviceFigure:
    return lambda window: int(getattr(window, field)[at])


_WORK = {phase: _by_phase("work", WORK_PHASES.index(phase)) for phase in PLACES}
_BUSY = {phase: _by_phase("busy", WORK_PHASES.index(phase)) for phase in PLACES}
_DEVICE_COLUMNS: dict[str, DeviceFigure] = {**_WORK, "waiting": lambda w: w.wait}
_ON_THE_HOST: dict[Slowdown, DeviceFigure] = {GC: lambda w: w.gc, COMPILE: lambda w: w.compile, INPUT: _WORK["input"]}


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    measured = {
        state.rank: state
        for state in view.living
        if (state.device_windows or len(state.windows) >= WINDOWS) and _has_timed_waits(view, state)
    }
    return [finding for states in peer_sets(view, measured) for finding in _among(view, states)]


def _has_timed_waits(view: View, state: RankState) -> bool:
    """The flight recorder can show a rank's operations, but not how long it waited for them."""
    return view.sees(state.rank) and "collectives" not in state.blind


def _among(view: View, states: list[RankState]) -> list[Finding]:
    if any(state.device_windows or state.issues_on_device for state in states):
        states = [state for state in states if state.device_windows]
        found = _late_devices(view, states)
    else:
        found = _slow_ranks(view, states)
    return found or _moving_pauses(view, [state for state in states if len(state.windows) >= WINDOWS])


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
    return _share(delays, step_seconds) >= share


def _share(delays: list[float], step_seconds: list[float]) -> float:
    return statistics.fmean(delay / step if step else 0.0 for delay, step in zip(delays, step_seconds, strict=True))


def _slow_ranks(view: View, states: list[RankState]) -> list[Finding]:
    """A slow rank is one that waits less than its peers, since they wait for it."""
    waits = {state.rank: _per_step(state, lambda w: w.wait) for state in states}
    usual_waits = _across_ranks(statistics.median_high, waits.values())
    step_seconds = _across_ranks(statistics.median, (_per_step(state, lambda w: w.seconds) for state in states))
    delays = {rank: [usual - own for usual, own in zip(usual_waits, waits[rank], strict=True)] for rank in waits}
    slow = [state for state in states if _is_lasting(view, delays[state.rank], step_seconds)]
    if not slow:
        return []
    others = _without(states, slow)
    # A mean of the windows' delays would be ruled by the one with a checkpoint, on whichever rank that was.
    share = statistics.median(_share(delays[state.rank], step_seconds) for state in slow)
    delay = share * statistics.median(step_seconds)
    cause = _cause_of(slow, others, delay)
    if cause is INPUT and _have_no_batch_ready(others):
        return []
    in_model = _excess(slow, others, COLUMNS["forward"]) >= delay / 2
    if cause is COMPUTE and not in_model and _take_requests(view, slow, others):
        return []
    if cause is COMPUTE and _excess(slow, others, COLUMNS["other"]) >= delay / 2:
        cause = OUTSIDE_THE_MODEL
    if all(_only_does_chores(view, state, others, cause, delays[state.rank], step_seconds) for state in slow):
        return []
    ranks = [state.rank for state in slow]
    return [_finding(view, cause, slow, others, _spends_more(ranks, delay, cause.doing, share), share)]


def _have_no_batch_ready(peers: list[RankState]) -> bool:
    """A faster loader's workers would be ahead by now. These are as slow, and their batches only come a bit sooner."""
    starved = [
        state.prefetches and all(window.input >= _STARVED_SHARE * window.seconds for window in state.windows[-WINDOWS:])
        for state in peers
    ]
    return 2 * sum(starved) > len(starved)


def _only_does_chores(
    view: View, state: RankState, others: list[RankState], cause: Slowdown, delays: list[float], lengths: list[float]
) -> bool:
    """Its delay lies in a few long steps, in which it evaluates, saves or fetches work for the others."""
    paused = _per_step(state, lambda w: w.paused)
    rest = [delay - pause for delay, pause in zip(delays, paused, strict=True)]
    usual_lengths = [max(length - pause, length / 100) for length, pause in zip(lengths, paused, strict=True)]
    # What is left of a window that is nearly all pause is too little to measure, so the median has its say too.
    if not any(paused) or (_is_lasting(view, rest, usual_lengths) and statistics.median(rest) > 0):
        return False
    # The passes of a copy of the model, such as its moving average, are not counted, but the samples are.
    work: tuple[Figure, ...] = (lambda w: w.forwards, lambda w: w.samples)
    evaluates = any(_typical([state], figure) > _typical(others, figure) * _MORE_PASSES for figure in work)
    windows = state.windows[-WINDOWS:]
    mean_pause = sum(window.paused for window in windows) / max(1, sum(window.pauses for window in windows))
    # A longer pause has been a wait of its own, and judged as one. Shorter ones are the first rank's by convention.
    is_chore = state.rank == 0 or mean_pause >= LEAST_STALL_SECONDS
    return (evaluates and cause not in (GC, COMPILE)) or (cause is OUTSIDE_THE_MODEL and is_chore)


def _spends_more(ranks: list[int], delay: float, doing: str, share: float) -> str:
    return (
        f"{subject(ranks, 'spends', 'spend')} {duration(delay)} more per step {doing} "
        f"than {'its' if len(ranks) == 1 else 'their'} peers, who wait {share:.0%} of the time."
    )


def _cause_of(slow: list[RankState], others: list[RankState], delay: float) -> Slowdown:
    for cause in KIND.causes:
        if isinstance(cause, Slowdown) and cause.figure and _excess(slow, others, cause.figure) >= delay / 2:
            return cause
    return COMPUTE


def _take_requests(view: View, slow: list[RankState], others: list[RankState]) -> bool:
    """In a server, a group's first rank takes the requests, and its workers wait while it is outside the model."""
    if any(may_train(state) or state.phase_seconds.get("input") for state in (*slow, *others)):
        return False
    return all(any(view.members(state.rank, group)[:1] == [state.rank] for group in state.groups) for state in slow)


def _without(states: list[RankState], some: list[RankState]) -> list[RankState]:
    ranks = {state.rank for state in some}
    return [state for state in states if state.rank not in ranks]


def _moving_pauses(view: View, states: list[RankState]) -> list[Finding]:
    """Each rank pauses as long as the others on average, but in turn, so all wait for every pause."""
    pauses = {state.rank: _per_step(state, lambda w: w.gc) for state in states}
    if not any(map(any, pauses.values())):
        return []
    waits = _across_ranks(statistics.median, (_per_step(state, lambda w: w.wait) for state in states))
    step_seconds = _per_step(states[0], lambda w: w.seconds)
    delays = []
    for wait, of_each_rank in zip(waits, zip(*pauses.values(), strict=True), strict=True):
        elsewhere = sum(of_each_rank) - statistics.median(of_each_rank)
        # Pauses that coincide make nobody wait. In a large job they overlap, and then one pause is the measure.
        waits_for_them = wait >= 0.7 * min(elsewhere, 4 * max(of_each_rank))
        delays.append(min(wait, elsewhere) if waits_for_them else 0.0)
    if not _is_lasting(view, delays, step_seconds):
        return []
    most = max(map(sum, pauses.values()))
    pausing = [state for state in states if sum(pauses[state.rank]) >= most / 4]
    delay = statistics.fmean(delays)
    summary = (
        f"{subject([state.rank for state in pausing])} pause for garbage collection in turn, "
        f"and all wait {duration(delay)} per step for that."
    )
    return [_finding(view, GC, pausing, _without(states, pausing), summary, delay / statistics.fmean(step_seconds))]


def _finding(
    view: View, cause: Slowdown, slow: list[RankState], others: list[RankState], summary: str, share: float
) -> Finding:
    columns = dict(COLUMNS)
    if cause.figure and cause.name not in columns:  # in brackets, since it is part of the other columns
        columns["(no CPU)" if cause is NO_CPU else f"({cause.name})"] = cause.figure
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


def _late_devices(view: View, states: list[RankState]) -> list[Finding]:
    """One finding for each cause, so that a slow GPU and a slow host are never taken for each other."""
    late = late_ranks(states, view.thresholds.straggler_share)
    if not late:
        return []
    others = _without(states, [each.state for each in late])
    peers = TimedSteps(others)
    by_cause: dict[Slowdown, list[Lateness]] = {}
    for each in filter(peers.has_timed, late):
        cause = _device_cause(each, peers)
        in_model = _device_excess(each, peers, _WORK["forward"]) >= each.timed_delay / 2
        if cause is not HOST_NOT_AHEAD or in_model or not _take_requests(view, [each.state], others):
            by_cause.setdefault(cause, []).append(each)
    return [_device_finding(view, cause, alike, others, peers) for cause, alike in by_cause.items()]


def _device_excess(late: Lateness, peers: TimedSteps, figure: DeviceFigure) -> float:
    return max(0.0, late.mean(figure) - peers.typical(late, figure))


def _lost_by_phase(late: Lateness, peers: TimedSteps, own: dict[str, DeviceFigure]) -> dict[str, float]:
    """By how much its own figure exceeds all that a peer spends in that phase."""
    return {phase: max(0.0, late.mean(own[phase]) - peers.typical(late, _WORK[phase])) for phase in PLACES}


def _device_cause(late: Lateness, peers: TimedSteps) -> Slowdown:
    """The GPU is named only if it lost the time while it had work queued."""
    half = late.timed_delay / 2
    for cause, figure in _ON_THE_HOST.items():
        if _device_excess(late, peers, figure) >= half:
            return cause
    return SLOW_GPU if sum(_lost_by_phase(late, peers, _BUSY).values()) >= half else HOST_NOT_AHEAD


def _places(late: list[Lateness], peers: TimedSteps, own: dict[str, DeviceFigure]) -> str:
    """As `in forward and in backward`."""
    each_rank = [_lost_by_phase(each, peers, own) for each in late]
    lost = {phase: sum(by_phase[phase] for by_phase in each_rank) for phase in PLACES}
    least = min(_NAMED_SHARE * sum(lost.values()), max(lost.values()))
    return " and ".join(place for phase, place in PLACES.items() if lost[phase] and lost[phase] >= least)


def _device_finding(
    view: View, cause: Slowdown, late: list[Lateness], others: list[RankState], peers: TimedSteps
) -> Finding:
    ranks = [each.state.rank for each in late]
    first = late[0]
    delay = statistics.median(each.delay for each in late)
    share = min(1.0, delay / first.pace)
    hot_spots = view.detail(first.state.rank).hot_spots
    if cause is SLOW_GPU:
        whose = f"The GPU of {name_ranks(ranks)} takes" if len(ranks) == 1 else f"The GPUs of {name_ranks(ranks)} take"
        summary = (
            f"{whose} {duration(delay)} more per step {_places(late, peers, _BUSY)} "
            f"than the others, which wait {share:.0%} of the time."
        )
        hot_spots = []  # its host stands at a later sync, which is not to blame
    elif cause is HOST_NOT_AHEAD:
        summary = _spends_more(ranks, delay, _places(late, peers, _WORK) or cause.doing, share)
    else:
        summary = _spends_more(ranks, delay, cause.doing, share)

    columns = dict(_DEVICE_COLUMNS)
    if cause in _ON_THE_HOST and cause.name not in columns:
        columns[f"({cause.name})"] = _ON_THE_HOST[cause]
    own = (statistics.median(each.mean(figure) for each in late) for figure in columns.values())
    rows = [
        ("per timed step", *columns),
        (name_ranks(ranks), *map(duration, own)),
        ("typical rank", *(duration(peers.typical(first, figure)) for figure in columns.values())),
    ]
    return cause.finding(
        critical=False,
        ranks=ranks,
        waiting_ranks=[state.rank for state in others],
        step=first.state.steps,
        summary=summary,
        evidence=table(rows),
        where=where(*((first.state.rank, frames) for frames in hot_spots)),
        lost_share=share,
        seconds=first.seconds,
    )


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS, recompile_storm.KIND))
