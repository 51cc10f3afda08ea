"""The overview as lines of text."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from distobs.cli import terminal
from distobs.cli.terminal import one_line, wrapped
from distobs.model import overview as model
from distobs.model.findings import Finding
from distobs.model.overview import NodeStates, Overview
from distobs.model.ranks import format_ranks, from_runs
from distobs.model.text import duration, plural

MAX_FINDINGS = 3
MAX_MAP_LINES = 24
_HOST_WIDTH = 24
_RANKS_WIDTH = 13
_FIGURE_WIDTH = 32
_MARK_STYLES = {
    model.NAMED: "bold red",
    model.FAILED: "red",
    model.STOPPED: "red",
    model.SILENT: "magenta",
    model.WAITING: "yellow",
    model.RUNNING: "green",
}


def has_ended(overview: Overview) -> bool:
    return any(caveat.kind == "ended" for caveat in overview.caveats)


def lines(overview: Overview, source: str, silent_for: float | None = None, height: int | None = None) -> list[Text]:
    diagnosis = overview.diagnosis
    out = wrapped(terminal.heading(diagnosis, source))
    caveats = [caveat.text for caveat in overview.caveats]
    if silent_for is not None:
        caveats.append(f"No answer for {duration(silent_for)}: the job has ended or is out of reach. This is its last.")
    if overview.partial:
        caveats.append("This agent shows its own node only.")
    out += [line for text in caveats for line in wrapped(text, "reverse")]
    for finding in diagnosis.findings[:MAX_FINDINGS]:
        out += [Text(), *_finding(finding, whole=finding is diagnosis.findings[0])]
    if more := len(diagnosis.findings[MAX_FINDINGS:]):
        out += wrapped(f"And {plural(more, 'more finding')}: see distobs doctor.")
    if remark := terminal.remark(diagnosis):
        out += [Text(), *wrapped(*remark)]
    out += [Text(), *_figures(overview), Text()]
    legend = _legend(overview.nodes) if overview.nodes else []
    most_lines = MAX_MAP_LINES if height is None else max(2, height - len(out) - len(legend))
    return [*out, *legend, *_map(overview.nodes, most_lines)][:height]


def _finding(finding: Finding, whole: bool) -> list[Text]:
    out = wrapped(*terminal.headline(finding))
    if whole:
        out += [line for text in finding.evidence[:6] for line in wrapped(text, indent=2)]
        for place in finding.where[:1]:
            out += wrapped(f"rank {place.rank}  {place}  {place.text}", "bold", indent=2)[:2]
        out += wrapped(finding.advice, indent=2, hang=0)
    return out


def _figures(overview: Overview) -> list[Text]:
    if not overview.steps or not overview.steps[1]:
        return wrapped("No step has been completed.")
    fewest, most = overview.steps
    steps = f"{most}" if fewest == most else f"{fewest} to {most}"
    ago = "" if overview.step_age is None else f", the last {duration(overview.step_age)} ago"
    out = wrapped(f"Steps       {steps}{ago}", hang=12)
    if recent := overview.recent:
        times = [point.peak_seconds for point in recent]
        out.append(_charted("Step time", duration(recent[-1].step_seconds), times, floor=0.0))
        rates = [point.samples_per_second for point in recent]
        lately = overview.throughput or recent[-1]
        out.append(_charted("Throughput", _rate(lately.samples_per_second, "samples"), rates, floor=0.0))
        if lately.tokens_per_second:
            tokens = [point.tokens_per_second for point in recent]
            out.append(_charted("", _rate(lately.tokens_per_second, "tokens"), tokens, floor=0.0))
        if lately.mfu:
            out.append(_charted("MFU", f"{100 * lately.mfu:.3g}% (estimate)", [each.mfu for each in recent], floor=0.0))
        losses = [None if point.loss is None else float(point.loss) for point in recent]
        out.append(_charted("Loss", "not known" if losses[-1] is None else f"{losses[-1]:.4g}", losses, floor=None))
    shares = [(name, share) for name, share in overview.phase_shares.items() if share >= 0.005]
    parts = [f"{model.PHASE_NAMES.get(name, name)} {share:.0%}" for name, share in sorted(shares, key=lambda s: -s[1])]
    if parts:
        out += wrapped(f"Time in     {', '.join(parts)}", hang=12)
    return out


def _rate(value: float | None, unit: str) -> str:
    digits = 1 if value and value < 100 else 0
    return f"{value:,.{digits}f} {unit}/s" if value else "not known"


def _charted(name: str, figure: str, values: Sequence[float | None], floor: float | None) -> Text:
    label = f"{name:12}{figure} ".ljust(_FIGURE_WIDTH)
    chart = _sparkline(values[-max(1, terminal.width() - len(label)) :], floor)
    return Text.assemble(label, (chart, "cyan")) if chart else Text(label.rstrip())


def _sparkline(values: Sequence[float | None], floor: float | None) -> str:
    """A bar for each value, a gap where a value is missing, and `!` where it is not finite."""
    bars = "▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else "_.-~=+*#"
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low = min(finite, default=0) if floor is None else floor
    span = max(finite, default=0) / 2 - low / 2 or 1  # halves, which cannot overflow

    def mark(value: float) -> str:
        return bars[round(7 * ((value / 2 - low / 2) / span))] if math.isfinite(value) else "!"

    return "".join(" " if value is None else mark(value) for value in values).rstrip()


def _legend(nodes: list[NodeStates]) -> list[Text]:
    counts = Counter("".join(node.states for node in nodes))
    parts = [f"{counts[mark]} {name} ({mark})" for mark, name in model.STATE_NAMES.items() if counts[mark]]
    return wrapped(f"Ranks       {', '.join(parts)}", hang=12)


def _map(nodes: list[NodeStates], most_lines: int) -> list[Text]:
    """A row for each node. If they do not all fit, those with the gravest states."""
    order = list(model.STATE_NAMES)
    shown = nodes
    if len(nodes) > most_lines:
        shown = sorted(nodes, key=lambda node: min((order.index(m) for m in node.states if m in order), default=99))
        shown = shown[: most_lines - 1]
    hosts = [one_line(node.host) or "unknown" for node in shown]
    host_width = min(_HOST_WIDTH, max(map(cell_len, hosts), default=0))
    ranges = [format_ranks(from_runs(node.ranks)) for node in shown]
    ranks_width = min(_RANKS_WIDTH, max(map(len, ranges), default=0))
    out = []
    for node, host, ranks in zip(shown, hosts, ranges, strict=True):
        row = Text(f"  {_fitted(host, host_width)}  {_fitted(ranks, ranks_width)}  ")
        for mark in one_line(node.states):
            row.append(mark, _MARK_STYLES.get(mark))
        row.truncate(terminal.width(), overflow="ellipsis")
        out.append(row)
    if hidden := len(nodes) - len(shown):
        out += wrapped(f"and {plural(hidden, 'more node')}", "dim", 2)
    return out


def _fitted(text: str, cells: int) -> str:
    """Pads the text, or cuts its start: hosts of one job differ at the end."""
    return set_cell_size(text if cell_len(text) <= cells else "..." + text[3 - cells :], cells)
