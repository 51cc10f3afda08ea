"""Whether one run is slower than another beyond the noise, and where. docs/comparing.md states the method."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from distobs.model.runs.comparison import Comparison, Difference, PartChange
from distobs.model.runs.parts import LABELS
from distobs.model.runs.record import Line
from distobs.model.runs.report import Report
from distobs.model.text import aligned, duration, plural, printable, sentence
from distobs.runs.costs import StepCosts
from distobs.runs.differences import SAME_BATCH, batches, differences
from distobs.runs.noise import Contender, Judgement, PartCosts, judge

LEAST_POINTS = 2
LEAST_STEPS = 3
DOUBT_FACTOR = 1.25  # a step this much longer, yet within the noise, needs a word
LEAST_LINE_SHARE = 0.2  # of its part's growth
MOST_LINES = 3
# Start-up or compilation that has grown by both gets a remark.
ONCE_FACTOR = 1.5
ONCE_SECONDS = 5.0
MOST_SHOWN_DIFFERENCES = 20
MOST_SHOWN_CHARACTERS = 100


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

    judged = judge(Contender(run, after), Contender(against, before))
    found.verdict = judged.verdict
    found.changes = [_change(part, run, against) for part in judged.changed]
    found.summary = _summary(found, judged)
    return found


def _step_size(run: Report, against: Report) -> tuple[str, float]:
    """What work is counted in, and how much of it is in one of this run's steps for each in one of the other's."""
    unit, size = next(iter(batches(run, against).items()), ("step", 1.0))
    return (unit, size) if abs(size - 1) > SAME_BATCH else ("step", 1.0)


def _change(part: PartCosts, run: Report, against: Report) -> PartChange:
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


def _grown(part: PartCosts, lines: Sequence[Line], earlier: Sequence[Line]) -> list[Line]:
    """A worker's lines come first: the rank's own only shows that it waits for them."""
    old = _shares(earlier)
    new = _shares(lines)

    def growth(line: Line) -> float:
        key = _identity(line)
        return (new[key] * part.after - old[key] * part.before) * line.share / new[key]

    grown = [line for line in lines if line.share > 0 and growth(line) >= LEAST_LINE_SHARE * part.growth]
    return sorted(grown, key=lambda line: (not line.worker, -growth(line)))[:MOST_LINES]


def _summary(found: Comparison, judged: Judgement) -> str:
    step = (
        "a typical step takes"
        if found.compared_per == "step"
        else f"the {found.compared_per}s of one of its steps take"
    )
    pace = f"{step} {duration(judged.after)}, against {duration(judged.before)}"
    if found.verdict == "same":
        doubt = ""
        if judged.is_crowded:
            doubt = " The slower run's machine was busier, which may explain that; compare them on a quiet one."
        elif not judged.changed and max(judged.before, judged.after) > DOUBT_FACTOR * min(judged.before, judged.after):
            doubt = " The runs are too short or uneven, or their steps too small, to tell that from chance."
        return f"Within the noise of {found.against}: {pace}.{doubt}"
    share = f" ({judged.after / judged.before - 1:+.0%})" if judged.before > 0 else ""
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
        pairs = zip_longest(*(side or "" for side in sides))
        parting = next((at for at, (old, new) in enumerate(pairs) if old != new), 0)
        start = max(0, parting - MOST_SHOWN_CHARACTERS // 4)
    end = start + MOST_SHOWN_CHARACTERS

    def shown(side: str | None) -> str:
        if side is None:
            return "(none)"
        return f"{'...' if start else ''}{side[start:end]}{'...' if len(side) > end else ''}" or "(empty)"

    return " -> ".join(map(shown, sides))
