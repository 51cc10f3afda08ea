"""Whether one run is slower than another beyond the noise, and where. docs/comparing.md states the method."""

from __future__ import annotations

from distobs.model.runs.comparison import Comparison, PartChange
from distobs.model.runs.parts import LABELS, STEP_PARTS
from distobs.model.runs.report import Report
from distobs.model.text import aligned, duration, plural, printable
from distobs.runs.costs import StepCosts
from distobs.runs.differences import SAME_BATCH, batches, differences

LEAST_POINTS = 2
LEAST_STEPS = 3
LEAST_SHARE = 0.1  # of a step
LEAST_SECONDS = 0.002  # a step
DRIFT = 0.2
LEAST_LINE_SHARE = 0.2  # of its part's growth
MOST_LINES = 3


def compare(run: Report, against: Report) -> Comparison:
    unit, ratio = next(iter(batches(run, against).items()), ("step", 1.0))
    if abs(ratio - 1) <= SAME_BATCH:
        unit = "step"
        ratio = 1.0
    after = StepCosts(run.history, 1 / ratio)
    before = StepCosts(against.history)
    found = Comparison(against=against.run_id, verdict="unknown", summary="", differences=differences(run, against))
    found.compared_per = unit
    for report, pace in ((run, after), (against, before)):
        if pace.points < LEAST_POINTS or pace.steps < LEAST_STEPS:
            found.summary = f"Run {report.run_id} has too few steps to tell: {plural(pace.steps, 'step')} timed."
            return found
    step = sum(before.cost(part).typical for part in STEP_PARTS)
    net = 0.0
    for part in STEP_PARTS:
        old = before.cost(part)
        new = after.cost(part)
        growth = new.typical - old.typical
        margin = max(new.low - old.typical * (1 + DRIFT), old.low - new.typical * (1 + DRIFT))
        if margin > LEAST_SECONDS:
            where = run.lines.get(part, [])[:MOST_LINES] if growth > 0 else []
            found.changes.append(
                PartChange(cause=part, seconds_per_step=growth, before=old.typical, after=new.typical, where=where)
            )
            net += growth
    found.changes.sort(key=lambda change: -abs(change.seconds_per_step))
    found.verdict = "same" if abs(net) <= LEAST_SHARE * step else "slower" if net > 0 else "faster"
    found.summary = f"Against {against.run_id}: {found.verdict}."
    return found


def comparison_lines(comparison: Comparison) -> list[str]:
    """For a terminal."""
    lines = [comparison.summary]
    for change in comparison.changes:
        lines.append(f"  {LABELS[change.cause]}: {duration(change.before)} -> {duration(change.after)}")
        lines += [f"    {line.file}:{line.line}  {line.text}" for line in change.where]
    lines += aligned([[each.name, f"{each.before} -> {each.after}"] for each in comparison.differences])
    return [printable(line) for line in lines + comparison.remarks]
