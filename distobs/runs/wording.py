"""A report's figures in words, the same in the terminal and on the page."""

from __future__ import annotations

import time
from typing import NamedTuple

from distobs.model.runs.parts import LABELS
from distobs.model.runs.record import LIVE_STATES, Line, PastFinding
from distobs.model.runs.report import Bottleneck, Report
from distobs.model.text import duration, plural

LEAST_SHOWN_SECONDS = 0.05


class Share(NamedTuple):
    """A row of the split: a category, or one of its parts."""

    name: str
    label: str
    seconds: float
    share: float  # of the wall time
    parts: tuple[Share, ...] = ()


def span(seconds: float) -> str:
    """More exact than `duration`, for times that are to add up."""
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest:02} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours < 48 else f"{hours // 24:,} d {hours % 24:02} h"


def percent(share: float) -> str:
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def amount(value: float) -> str:
    for least, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if value >= least:
            return f"{value / least:.4g}{unit}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def date(since_1970: float, zone: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z" if zone else "%Y-%m-%d %H:%M", time.localtime(since_1970))


def label(part: str) -> str:
    return LABELS.get(part, part)


def is_live(report: Report) -> bool:
    return report.state in LIVE_STATES


def facts(report: Report) -> list[str]:
    """What kind of run it was, and last when it began."""
    hosts = f" on {counted(report.host_count, 'host')}" if report.host_count else ""
    state = f"{report.state} {'for' if is_live(report) else 'after'} {span(report.wall_seconds)}"
    restarts = [plural(report.restarts, "restart")] if report.restarts else []
    return [counted(report.world_size, "rank") + hosts, state, *restarts, f"began {date(report.started, zone=True)}"]


def goodput(report: Report) -> str:
    if report.goodput is None:
        return "Goodput is not known."
    training = span(report.seconds["training"])
    return f"Goodput {percent(report.goodput)}: {training} of {span(report.wall_seconds)} went into training."


def verdict(report: Report) -> str:
    """The largest bottleneck; else where the most time was lost, as a run can have a low goodput without one."""
    if report.bottlenecks:
        return report.bottlenecks[0].summary
    if report.goodput is None:
        return ""
    if not report.steps:
        return "No step has ended yet." if is_live(report) else "No step ended."
    lost = [row for row in shares(report) if row.name != "training" and row.share >= 0.1]
    largest = f" The largest loss is {lost[0].label}, {percent(lost[0].share)} of the run." if lost else ""
    return f"No bottleneck was found.{largest}"


def shares(report: Report) -> list[Share]:
    """Training, and then the other categories that took any time, the largest first."""

    def rows(seconds: dict[str, float], inner: bool) -> list[Share]:
        return [
            Share(name, label(name), spent, spent / report.wall_seconds, () if inner else parts_of(name))
            for name, spent in seconds.items()
            if spent >= LEAST_SHOWN_SECONDS
        ]

    def parts_of(category: str) -> tuple[Share, ...]:
        return tuple(rows(report.parts.get(category, {}), inner=True))

    if not report.wall_seconds:
        return []
    return sorted(rows(report.seconds, inner=False), key=lambda row: (row.name != "training", -row.seconds))


def work(report: Report) -> list[str]:
    """What was trained on."""
    steps = counted(report.steps, "step")
    if report.repeated_steps:
        steps += f" (and {report.repeated_steps:,} done again)"
    counts = ((report.samples, "sample"), (report.tokens, "token"))
    return [steps, *(counted(count, noun) for count, noun in counts if count is not None)]


def with_stalls(report: Report) -> str:
    """To follow a step's time, which a hang can make many times the usual one."""
    stepping = (report.step_seconds or 0.0) * (report.steps + report.repeated_steps)
    return " with the stalls" if report.seconds.get("stalled", 0.0) > 0.1 * stepping else ""


def pace(report: Report) -> list[str]:
    rates = ((report.samples_per_second, "samples/s"), (report.tokens_per_second, "tokens/s"))
    step = [] if report.step_seconds is None else [f"{duration(report.step_seconds)} a step{with_stalls(report)}"]
    return [*step, *(f"{amount(rate)} {unit}" for rate, unit in rates if rate is not None)]


def mfu(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"


def gain(bottleneck: Bottleneck, report: Report) -> str:
    share = bottleneck.most_saved / report.wall_seconds
    return f"At most {span(bottleneck.most_saved)}, {percent(share)} of the run."


def line_place(line: Line) -> str:
    """All about a line but its file and number."""
    words = [f"in {line.function}" if line.function else "", f"inside {line.inside}" if line.inside else ""]
    return ", ".join(filter(None, words))


def occurrence(past: PastFinding) -> str:
    again = f", {past.times:,} times" if past.times > 1 else ""
    lasting = f", for {span(past.seconds)}{' in all' if again else ''}" if past.seconds >= LEAST_SHOWN_SECONDS else ""
    return f"{span(past.at)} into the run{again}{lasting}"
