"""What the rules take for granted beyond the types, checked where evidence comes from a file or another process."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import astuple

from distobs.model.findings import CRITICAL, WARNING
from distobs.model.gpu_health import GpuHealth
from distobs.model.ranks import MAX_WORLD_SIZE, Runs
from distobs.model.runs.ledger import LARGEST_AMOUNT, OWN_PARTS, Ledger, RankWays, own_seconds
from distobs.model.snapshot import RankDetail, RankState, Snapshot
from distobs.protocol.layout import STEP_MODES
from distobs.protocol.wire import Profile

# Far above any real time, size or count, and far enough below the largest float for sums and products.
LARGEST = 1e24


class UnsoundError(ValueError):
    pass


def check_state(state: RankState) -> None:
    check_position(state)
    if state.step_mode not in STEP_MODES:
        raise UnsoundError("steps are counted in no known way")
    past = [state.past.usual, state.past.lately] if state.past else []
    for window in (*state.windows, *filter(None, past)):
        _check_figures(astuple(window))
        if window.steps < 1:
            raise UnsoundError("a window has no steps")
    _check_figures((state.forward_age, *(astuple(state.writing) if state.writing else ())))
    for memory in state.memory:
        _check_figures((memory.free_bytes, *(figure for sample in memory.samples for figure in sample)))
    for each in state.recompiles:
        _check_figures((each.count, each.seconds, each.age, each.first_step, each.last_step))
    _check_figures((state.rss, *state.phase_seconds.values()))
    for group in state.groups.values():
        _check_runs(group.members)
        _check_figures((group.timeout,))
    if state.workload:
        _check_figures((state.workload.replicas, state.workload.context, state.workload.peak_flops))
    if state.gpu:
        _check_gpu(state.gpu)
    if state.ledger:
        _check_ledger(state.ledger)


def _check_ledger(ledger: Ledger) -> None:
    _check_amounts((*own_seconds(ledger), ledger.launch, ledger.stepped))
    _check_amounts((ledger.steps, ledger.saved_step, ledger.first_step or 0))
    _check_figures((ledger.clock,))
    if ledger.now_in not in OWN_PARTS:
        raise UnsoundError("a rank's time goes to no known part")


def check_ways(ways: RankWays) -> None:
    traits = ways.traits
    _check_amounts((traits.loader_workers or 0, traits.reductions_per_step, traits.checkpoints, traits.evaluations))
    _check_amounts((traits.compiles, traits.recompiles))
    for lines in ways.lines.values():
        _check_amounts(figure for line in lines for figure in (line.share, line.samples, abs(line.line)))


def _check_amounts(amounts: Iterable[float]) -> None:
    if not all(0 <= amount <= LARGEST_AMOUNT for amount in amounts):
        raise UnsoundError("a time or count is out of range")


def _check_gpu(gpu: GpuHealth) -> None:
    _check_figures((gpu.utilization, gpu.silent_for))
    for errors in gpu.errors:
        _check_figures((errors.count, errors.uptime))
    if gpu.figures:
        _check_figures((gpu.figures.celsius, gpu.figures.sm_hertz, gpu.figures.max_sm_hertz))
    if gpu.throttling:
        _check_figures((gpu.throttling.seconds, gpu.throttling.throttled_seconds, gpu.throttling.sm_hertz))


def check_position(state: RankState) -> None:
    """The part that changes with a delta."""
    times = (state.uptime, state.stopped_for, state.step_seconds, state.step_age, state.idle)
    _check_figures((*times, state.steps, state.batch, state.samples, state.ending.age if state.ending else None))
    if work := state.work:
        _check_figures((work.steps, work.samples, work.tokens, work.flops))
    try:
        float(0 if state.loss is None else state.loss)
        float(0 if work is None or work.loss is None else work.loss)
    except ValueError:
        raise UnsoundError("a loss is no number") from None
    if state.non_finite and state.non_finite.loss_step is None and state.non_finite.weights_step is None:
        raise UnsoundError("values are said not to be finite, but not since which step")


def check_detail(detail: RankDetail) -> None:
    if not {op.call for op in detail.ops} <= detail.calls.keys():
        raise UnsoundError("an operation has no call")
    for group in detail.creations.values():
        _check_runs(group.members)


def check_ranks(states: Iterable[RankState], details: Iterable[RankDetail] = ()) -> None:
    for state in states:
        check_state(state)
    for detail in details:
        check_detail(detail)


def check_profile(profile: Profile) -> None:
    known = range(len(profile.frames))
    whole = all(count > 0 and places and all(place in known for place in places) for places, count in profile.stacks)
    if not (profile.failure or (profile.stacks and whole)):
        raise UnsoundError("a profile has no samples, or some without frames")


def check_snapshot(snapshot: Snapshot) -> None:
    size = snapshot.world_size
    if not 0 <= size <= MAX_WORLD_SIZE or not all(0 <= rank < size for rank in snapshot.ranks):
        raise UnsoundError("it has ranks outside its world size")
    if any(rank != state.rank for rank, state in snapshot.ranks.items()) or snapshot.details.keys() - snapshot.ranks:
        raise UnsoundError("evidence is filed under the wrong rank")
    if any(f.severity not in (WARNING, CRITICAL) for f in snapshot.proven):
        raise UnsoundError("a finding is of no known kind")
    check_ranks(snapshot.ranks.values(), snapshot.details.values())
    _check_figures(habit.seconds for habit in snapshot.habits)
    for each in snapshot.singled_out:
        _check_runs(each.ranks)
        _check_runs(each.waiting)


def _check_figures(figures: Iterable[float | None]) -> None:
    for figure in figures:
        if figure and not -LARGEST < figure < LARGEST:
            raise UnsoundError("a time, size or count is out of range")


def _check_runs(runs: Runs) -> None:
    """Only their length: a script may ask for a group of ranks that do not exist, and that is evidence."""
    if sum(len(range(start, stop, stride or 1)[: MAX_WORLD_SIZE + 1]) for start, stop, stride in runs) > MAX_WORLD_SIZE:
        raise UnsoundError(f"a group has more than {MAX_WORLD_SIZE:,} members")
