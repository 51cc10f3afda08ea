"""job_slowed: all ranks are slower than this run was, and none stands out."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import NamedTuple

from distobs.diagnosis.analysis.idle_servers import may_train
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.running import recompile_storm, straggler
from distobs.diagnosis.rules.running.straggler import COLUMNS, PLACES, Figure
from distobs.diagnosis.wording import at, table, where
from distobs.model.findings import Finding
from distobs.model.frames.phases import phase_of
from distobs.model.snapshot import Frames, RankState, Window
from distobs.model.text import duration

KIND = Kind("job_slowed", "the job has slowed down", Category.TREND, order=225, hold_seconds=10.0)
INPUT = Cause(
    KIND, "input", "Look at the file system or server that all ranks read from, or for samples that have grown."
)
COMPUTE = Cause(
    KIND, "compute", "Look for work that grows with the run: longer inputs, or a list or graph that is kept."
)
COMMUNICATION = Cause(KIND, "communication", "No rank is late, so look at the network, and at how much the job sends.")
CONTENTION = Cause(KIND, "cpu_contention", "Look for other processes on these CPUs, or too many threads and workers.")
QUOTA = Cause(KIND, "cpu_contention", "Raise the container's CPU limit, or use fewer threads and loader workers.")
GC = Cause(
    KIND, "gc", "Look for Python objects that pile up. gc.freeze() after set-up makes the collector skip the old ones."
)
UNKNOWN = Cause(KIND, None, "Take a profile at /profile, which shows the GPU's work and its communication.")

# The slower, the sooner: as many times as slow as usual, in each of as many windows.
SLOWDOWNS = ((2.0, 4), (1.5, 8))
LASTING_FACTOR = 1.25  # in the median window of the last five minutes
LEAST_DELAY_SECONDS = 0.005
_LINES_SHOWN = 2


class _Change(NamedTuple):
    """One rank's windows, then and now."""

    state: RankState
    usual: Window
    recent: list[Window]

    def before(self, figure: Figure) -> float:
        return figure(self.usual) / self.usual.steps

    def now(self, figure: Figure) -> float:
        return statistics.median(figure(window) / window.steps for window in self.recent)

    def growth(self, figure: Figure) -> float:
        return self.now(figure) - self.before(figure)


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    if not trainers(view) or view.snapshot.partial or view.snapshot.lost:
        return []
    changes = []
    for state in trainers(view):
        change = _change(view, state)
        if change is None:
            return []
        changes.append(change)

    def grown(figure: Figure) -> float:
        return statistics.median(change.growth(figure) for change in changes)

    delay = grown(_seconds)
    # One slow rank slows them all, but the others only wait longer.
    own = [change.growth(lambda w: w.seconds - w.wait) for change in changes]
    now = statistics.median(change.now(_seconds) for change in changes)
    if delay <= view.thresholds.straggler_share * now or (max(own) >= delay / 4 and min(own) < max(own) / 3):
        return []
    phase = max(COLUMNS, key=lambda name: grown(COLUMNS[name]))
    if phase == "waiting" and max(own) >= delay / 4:  # they take turns at being late
        phase = max(PLACES, key=lambda name: grown(COLUMNS[name]))
    return [_finding(view, changes, _cause_of(changes, phase, delay, grown), phase, delay)]


def trainers(view: View) -> list[RankState]:
    """A server's pace is that of its requests."""
    return [state for state in view.living if may_train(state) and state.steps]


def _seconds(window: Window) -> float:
    return window.seconds


def _steady_seconds(window: Window) -> float:
    """Without compiling, and without pauses such as checkpoints. Those of the loader and the collector count."""
    return window.seconds - max(window.compile, window.paused - window.input - window.gc)


def _seconds_in_phases(window: Window) -> float:
    return window.input + window.forward + window.backward + window.optimizer + window.wait - window.compile


def _slowdown(usual: Window, window: Window) -> float:
    """By the measure that flatters it most: a step that does more, as when the batch grows, is not slower."""
    work = [(usual.steps, window.steps), (usual.forwards, window.forwards), (usual.samples, window.samples)]
    before = _steady_seconds(usual)
    now = _steady_seconds(window)
    if usual.idle or window.idle:  # a worker waits for its calls outside the phases, and that is only sampled
        before = _seconds_in_phases(usual)
        now = _seconds_in_phases(window)
    if before <= 0 or now / window.steps - before / usual.steps < LEAST_DELAY_SECONDS:
        return 1.0
    return min(now * done_before / (before * done) for done_before, done in work if done_before > 0 and done > 0)


def _change(view: View, state: RankState) -> _Change | None:
    """None unless the rank is slower than it was, and still steps."""
    if state.past is None or (state.step_age or 0) > max(KIND.hold_seconds, view.stall_seconds(state.step_seconds)):
        return None
    usual = state.past.usual
    slowdowns = [_slowdown(usual, window) for window in state.windows]
    for factor, count in SLOWDOWNS:
        if len(slowdowns) >= count and min(slowdowns[-count:]) >= factor:
            return _Change(state, usual, state.windows[-count:])
    lately = state.past.lately
    if lately and slowdowns and min(_slowdown(usual, lately), statistics.median(slowdowns)) >= LASTING_FACTOR:
        return _Change(state, usual, state.windows)
    return None


def _cause_of(changes: list[_Change], phase: str, delay: float, grown: Callable[[Figure], float]) -> Cause:
    """Lack of a CPU and the collector's pauses lie inside the phases, so they are tried first."""
    own_delay = delay if phase == "waiting" else max(delay / 4, delay - grown(COLUMNS["waiting"]))
    if grown(lambda w: w.gc) >= own_delay / 2:
        return GC
    if grown(lambda w: w.throttled) >= delay / 2:
        return QUOTA
    if grown(lambda w: w.runnable) >= own_delay / 2:
        return CONTENTION
    if phase == "input":
        return INPUT
    if phase == "waiting":
        return COMMUNICATION
    return UNKNOWN if any(map(_has_untimed_waits, changes)) else COMPUTE


def _has_untimed_waits(change: _Change) -> bool:
    """Its waits for peers then lie hidden in the other phases."""
    state = change.state
    return "collectives" in state.blind or (state.issues_on_device and not state.device_windows)


def _finding(view: View, changes: list[_Change], cause: Cause, phase: str, delay: float) -> Finding:
    def row(label: str, value: Callable[[_Change, Figure], float]) -> tuple[str, ...]:
        figures = (statistics.median(value(change, figure) for change in changes) for figure in COLUMNS.values())
        return (label, *map(duration, figures))

    def in_a_step(figure: Figure) -> str:
        return duration(statistics.median(change.now(figure) for change in changes))

    first = changes[0]
    before = statistics.median(change.before(_seconds) for change in changes)
    evidence = table([("per step", *COLUMNS), row("earlier", _Change.before), row("now", _Change.now)])
    if cause is GC:
        evidence.append(f"Of that, {in_a_step(lambda w: w.gc)} go to collecting garbage.")
    elif cause is QUOTA:
        evidence.append(
            f"The cgroup's CPU limit holds its processes back for {in_a_step(lambda w: w.throttled)} a step."
        )
    elif cause is CONTENTION:
        evidence.append(f"The OS shows a rank waiting for a free CPU for {in_a_step(lambda w: w.runnable)} a step.")
    elif cause is UNKNOWN:
        evidence.append("Waits for other ranks are not timed in this job, so they may be part of any phase.")
    lines = _lines_in(phase, view.detail(first.state.rank).hot_spots)
    if lines:
        evidence.append(f"Stack samples put that time at {', and less at '.join(map(at, lines))}.")
    place = {**PLACES, "input": "in loading input", "waiting": "in communication"}[phase]
    return cause.finding(
        critical=False,
        ranks=sorted(view.ranks),
        step=first.state.steps,
        summary=f"Steps take {duration(before + delay)}, up from {duration(before)}; the largest rise is {place}.",
        evidence=evidence,
        where=where(*((first.state.rank, frames) for frames in lines)),
        lost_share=delay / (before + delay),
        seconds=sum(window.seconds for window in first.recent),
    )


def _lines_in(phase: str, hot_spots: list[Frames]) -> list[Frames]:
    """DDP waits inside backward."""
    phases = ("waiting", "backward") if phase == "waiting" else (phase,)
    return [frames for frames in hot_spots if phase_of(frames) in phases][:_LINES_SHOWN]


RULE = Rule(KIND, _find, explained_by=(Category.STOPPED, Category.WRONG_RESULTS, recompile_storm.KIND, straggler.KIND))
