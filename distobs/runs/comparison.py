"""Whether one run is slower than another beyond the noise, and where. docs/comparing.md states the method."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distobs.model.runs.comparison import Comparison, Difference, PartChange
from distobs.model.runs.parts import LABELS, STEP_PARTS
from distobs.model.runs.record import Line
from distobs.model.runs.report import Report
from distobs.model.text import aligned, duration, plural, printable, sentence
from distobs.runs.costs import OCCASIONAL, Cost, StepCosts
from distobs.runs.differences import SAME_BATCH, batches, differences

LEAST_POINTS = 2
LEAST_STEPS = 3
FEW_POINTS = 4  # with fewer, a steady part's drift counts twice
LEAST_SHARE = 0.1  # of a step, for a verdict
LEAST_PART_SHARE = 0.02  # of a step, for a change
LEAST_SECONDS = 0.003  # a step, for both: about what it costs to wait once for a CPU
# By what share of itself a part may differ between two runs of one script, though it is even within each.
DRIFT = {"compute": 0.2, "communication": 0.5, "checkpoint": 0.5, "stalled": 0.5}
OTHER_DRIFT = 0.25
LONGER = 1.25  # a run with this many times the other's steps may meet pauses that the other never reached
LEAST_LINE_SHARE = 0.2  # of its part's growth
MOST_LINES = 3
# Start-up or compilation that has grown by both gets a remark.
ONCE_FACTOR = 1.5
ONCE_SECONDS = 5.0
MOST_SHOWN_DIFFERENCES = 20
MOST_SHOWN_CHARACTERS = 100


class _Part(NamedTuple):
    """What a part of the step costs in each run, in seconds a step."""

    name: str
    before: float
    after: float
    is_beyond_noise: bool

    @property
    def growth(self) -> float:
        return self.after - self.before


def compare(run: Report, against: Report) -> Comparison:
    """Whether `run` is slower than `against`."""
    unit, size = _step_size(run, against)
    after = StepCosts(run.history, 1 / size)
    before = StepCosts(against.history)
    found = Comparison(
        against=against.run_id,
        verdict="unknown",
        summary="",
        compared_per=unit,
        differences=differences(run, against),
        remarks=_remarks(run, against, unit, size),
    )
    for report, costs in ((run, after), (against, before)):
        if costs.points < LEAST_POINTS or costs.steps < LEAST_STEPS:
            found.summary = (
                f"Cannot be compared with {against.run_id}: {report.run_id} has {plural(costs.steps, 'timed step')} in "
                f"{plural(costs.points, 'reading')}, and it takes {LEAST_STEPS} in {LEAST_POINTS}. Let it run longer."
            )
            return found

    parts = [_part(name, after, before) for name in STEP_PARTS]
    # A save that only one run happened to reach must neither hide a change nor add to one.
    parts = [part for part in parts if part.is_beyond_noise or part.name not in OCCASIONAL or part.before * part.after]
    old_step = sum(part.before for part in parts)
    new_step = sum(part.after for part in parts)
    shorter = min(old_step, new_step)
    changed = [p for p in parts if p.is_beyond_noise and abs(p.growth) >= LEAST_PART_SHARE * shorter]
    least = max(LEAST_SECONDS, LEAST_SHARE * shorter)
    proven = sum(part.growth for part in changed)
    # Time may only have moved, as between compute and waiting for a peer's compute. So the whole must agree.
    whole = sum(part.growth for part in parts if part.is_beyond_noise or part.name not in OCCASIONAL)
    if min(proven, whole) >= least:
        found.verdict = "slower"
    elif max(proven, whole) <= -least:
        found.verdict = "faster"
    elif min(after.points, before.points) >= FEW_POINTS or abs(whole) < least:
        found.verdict = "same"
    changed.sort(key=lambda part: part.growth if found.verdict == "faster" else -part.growth)
    found.changes = [_change(part, run, against) for part in changed]
    found.summary = _summary(found, old_step, new_step)
    return found


def _step_size(run: Report, against: Report) -> tuple[str, float]:
    """What work is counted in, and how much of it is in one of this run's steps for each in one of the other's."""
    unit, size = next(iter(batches(run, against).items()), ("step", 1.0))
    return (unit, size) if abs(size - 1) > SAME_BATCH else ("step", 1.0)


def _part(name: str, after: StepCosts, before: StepCosts) -> _Part:
    drift = DRIFT.get(name, OTHER_DRIFT)
    if name not in OCCASIONAL and min(after.points, before.points) < FEW_POINTS:
        drift *= 2
    drift += max(after.unrest(), before.unrest())
    old = before.cost(name)
    new = after.cost(name)

    def exceeds(more: Cost, steps: int, less: Cost, other_steps: int) -> bool:
        is_unmet = steps > LONGER * other_steps or (name in OCCASIONAL and less.low == 0)
        missed = more.burst / other_steps if is_unmet else 0.0
        return more.low > (less.typical + missed) * (1 + drift) + LEAST_SECONDS

    is_beyond_noise = exceeds(new, after.steps, old, before.steps) or exceeds(old, before.steps, new, after.steps)
    return _Part(name, old.typical, new.typical, is_beyond_noise)


def _change(part: _Part, run: Report, against: Report) -> PartChange:
    return PartChange(
        cause=part.name,
        seconds_per_step=round(part.growth, 6),
        before=round(part.before, 6),
        after=round(part.after, 6),
        where=_grown(part, run.lines.get(part.name, []), against.lines.get(part.name, [])) if part.growth > 0 else [],
    )


def _identity(line: Line) -> tuple[object, ...]:
    """An edit moves lines, and two checkouts lie in different folders."""
    return (os.path.basename(line.file), line.function, line.text.strip() or line.line, line.worker)


def _shares(lines: Iterable[Line]) -> dict[tuple[object, ...], float]:
    shares: dict[tuple[object, ...], float] = defaultdict(float)
    for line in lines:
        shares[_identity(line)] += line.share
    return shares


def _grown(part: _Part, lines: Sequence[Line], earlier: Sequence[Line]) -> list[Line]:
    """A worker's lines come first: the rank's own only shows that it waits for them."""
    old = _shares(earlier)
    new = _shares(lines)

    def growth(line: Line) -> float:
        key = _identity(line)
        return (new[key] * part.after - old[key] * part.before) * line.share / new[key]

    grown = [line for line in lines if line.share > 0 and growth(line) >= LEAST_LINE_SHARE * part.growth]
    return sorted(grown, key=lambda line: (not line.worker, -growth(line)))[:MOST_LINES]


def _summary(found: Comparison, before: float, after: float) -> str:
    step = "a step" if found.compared_per == "step" else f"as many {found.compared_per}s as in one of its steps"
    takes = "takes" if found.compared_per == "step" else "take"
    pace = f"{step} {takes} {duration(after)}, against {duration(before)}"
    if found.verdict == "unknown":
        return f"Too short to tell from {found.against}: {pace}, which may be noise. Let both run longer."
    if found.verdict == "same":
        return f"No slower or faster than {found.against}, beyond the noise: {pace}."
    share = f" ({after / before - 1:+.0%})" if before > 0 else ""
    most = found.changes[0]
    place = f", at {os.path.basename(most.where[0].file)}:{most.where[0].line}" if most.where else ""
    return f"{sentence(found.verdict)} than {found.against}: {pace}{share}, most of all in {LABELS[most.cause]}{place}."


def _remarks(run: Report, against: Report, unit: str, size: float) -> list[str]:
    remarks = []
    if unit != "step":
        remarks.append(f"A step has {size:.3g} times as many {unit}s, so times are given for equal {unit}s.")
    if run.world_size != against.world_size:
        if batches(run, against):
            remarks.append("The world size differs. The verdict is on the whole job's throughput, not on a rank's.")
        else:
            remarks.append("The world size differs and samples were not counted, so a step may not be the same work.")
    for category in ("startup", "compile", "stalled", "restart"):
        old = against.seconds.get(category, 0.0)
        new = run.seconds.get(category, 0.0)
        if new >= max(ONCE_FACTOR * old, old + ONCE_SECONDS):
            remarks.append(
                f"{sentence(LABELS[category])} took {duration(new)} in all, against {duration(old) if old else 'none'}."
                " Only what recurs counts in the verdict."
            )
    if run.state in ("failed", "cancelled", "lost"):
        remarks.append(f"The run's state is {run.state}. The verdict is only on the steps that it made.")
    return remarks


def comparison_lines(comparison: Comparison) -> list[str]:
    """For a terminal."""
    lines = [comparison.summary]
    rows = [
        [
            LABELS.get(change.cause, change.cause),
            f"{'+' if change.seconds_per_step > 0 else '-'}{duration(abs(change.seconds_per_step))} a step",
            f"{duration(change.before)} -> {duration(change.after)}",
        ]
        for change in comparison.changes
    ]
    for change, row in zip(comparison.changes, aligned(rows), strict=True):
        lines.append(f"  {row}")
        lines += [f"    {_place(line)}" for line in change.where]
    lines += comparison.remarks
    if comparison.differences:
        shown = comparison.differences[:MOST_SHOWN_DIFFERENCES]
        lines.append("What else differs:")
        lines += [f"  {row}" for row in aligned([[_one_line(each.name), _sides(each)] for each in shown])]
        if hidden := len(comparison.differences) - len(shown):
            lines.append(f"  and {hidden} more, which --json lists")
    return [_one_line(line) for line in lines]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def _place(line: Line) -> str:
    worker = "  (in a DataLoader's worker)" if line.worker else ""
    return f"{line.file}:{line.line}  {line.text.strip()}".rstrip() + worker


def _sides(difference: Difference) -> str:
    """Long values are shown from where they part."""
    sides = [difference.before, difference.after]
    start = 0
    if max(len(side or "") for side in sides) > MOST_SHOWN_CHARACTERS:
        start = max(0, len(os.path.commonprefix([side or "" for side in sides])) - MOST_SHOWN_CHARACTERS // 4)
    end = start + MOST_SHOWN_CHARACTERS

    def shown(side: str | None) -> str:
        if side is None:
            return "(none)"
        return f"{'...' if start else ''}{side[start:end]}{'...' if len(side) > end else ''}" or "(empty)"

    return " -> ".join(map(shown, sides))
