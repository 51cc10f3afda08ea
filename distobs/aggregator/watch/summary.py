"""The few lines that end a run."""

from __future__ import annotations

import shlex
import time
from pathlib import Path

from distobs.aggregator.job import Job
from distobs.aggregator.overview import ENDINGS
from distobs.aggregator.watch.loop import Watch, doctor_command, typed_path
from distobs.config import Settings
from distobs.diagnosis import job_state
from distobs.model.findings import CRITICAL, Finding
from distobs.model.runs.parts import LABELS
from distobs.model.runs.report import Report
from distobs.model.snapshot import Snapshot
from distobs.model.text import duration, plural, printable
from distobs.runs import wording
from distobs.runs.reporting import report_of

MAX_FINDINGS = 3
LEAST_SHOWN_SHARE = 0.005


def _goodput_lines(report: Report) -> list[str]:
    if not report.steps or report.goodput is None:
        return []
    others = sorted(report.seconds.keys() - {"training"}, key=lambda name: (-report.seconds[name], name))
    shares = {LABELS[name]: report.seconds[name] / report.wall_seconds for name in others}
    rest = ", ".join(f"{label} {share:.0%}" for label, share in shares.items() if share > LEAST_SHOWN_SHARE)
    lines = [f"Goodput {report.goodput:.0%}." + (f" The rest: {rest}." if rest else "")]
    for largest in report.bottlenecks[:1]:
        lines += [f"Bottleneck: {largest.summary}", f"  {largest.advice}"]
    return lines


def _pace_line(report: Report, snapshot: Snapshot) -> str:
    counts = [state.steps for state in snapshot.ranks.values()]
    if not report.steps or report.step_seconds is None:  # the agents may be of a release that keeps no ledgers
        return f"{plural(max(counts), 'step')}." if any(counts) else "No step was seen."
    is_ragged = report.attempts == 1 and len(set(counts)) > 1
    steps = f"{min(counts)} to {max(counts)} steps" if is_ragged else plural(report.steps, "step")
    figures = [steps, f"{duration(report.step_seconds)} each{wording.with_stalls(report)}"]
    if report.samples_per_second:
        figures.append(f"{report.samples_per_second:,.{0 if report.samples_per_second >= 10 else 2}f} samples/s")
    if report.tokens_per_second:
        figures.append(f"{report.tokens_per_second:,.0f} tokens/s")
    if report.mfu:
        figures.append(f"an estimated MFU of {report.mfu:.1%}")
    return f"{', '.join(figures)}."


def _report_command(job: Job, record: Path) -> str:
    """By the run's id, if that finds it with no setting."""
    is_plain = job.settings.state_dir == Settings().state_dir and record.parent.name == job.run_id
    return f"distobs report {shlex.quote(job.run_id) if is_plain else typed_path(record.parent)}"


def finding_lines(job: Job) -> list[str]:
    episodes = sorted(job.episodes.all, key=lambda e: (e.cleared, e.finding.severity != CRITICAL, -e.seen_at))
    lines = [headline(each.finding, is_past=each.cleared) for each in episodes[:MAX_FINDINGS]]
    known = {each.finding.summary for each in episodes}
    inherited = [finding for finding in job.books.inherited if finding.summary not in known]
    inherited.sort(key=lambda finding: finding.severity != CRITICAL)
    lines += [headline(finding, is_past=True) for finding in inherited[: MAX_FINDINGS - len(lines)]]
    if more := len(episodes) + len(inherited) - len(lines):
        lines.append(f"And {plural(more, 'more finding')}.")
    losses = sorted(job.episodes.lost_seconds.items(), key=lambda loss: -loss[1])
    if lost := [f"{duration(seconds)} to {cause}" for cause, seconds in losses[:3] if seconds >= 1]:
        lines.append(f"Lost: {', '.join(lost)}.")
    return lines


def headline(finding: Finding, is_past: bool = False) -> str:
    return f"{finding.severity.upper()}{' (earlier)' if is_past else ''}  {finding.summary}"


def _verdict_lines(job: Job) -> list[str]:
    """A node's own findings are later than the aggregator's, for it judges only once that is gone."""
    if job.relayed is None:
        return finding_lines(job) or [job.role.no_findings]
    lines = list(dict.fromkeys([*finding_lines(job), *job.relayed.lines]))
    return lines or ["Nothing had been found when the aggregator was last heard from."]


def summary(job: Job, watch: Watch, record: Path | None = None) -> list[str]:
    snapshot = job.snapshot()
    report = report_of(job.books.latest_record(), time.time())
    state = "was aborted" if watch.aborted else ENDINGS.get(job_state(snapshot), "still has running ranks")
    seconds = report.wall_seconds or max((each.uptime for each in snapshot.ranks.values()), default=0.0)
    restarts = f", {plural(report.restarts, 'restart')}" if report.restarts else ""
    lines = [f"run {job.run_id} {state} after {duration(seconds)} ({job.role.describe_ranks(snapshot)}{restarts})"]
    lines += [*_goodput_lines(report), _pace_line(report, snapshot), *_verdict_lines(job)]
    if record:
        lines.append(f"Report: {_report_command(job, record)}")
    if job.relayed and job.relayed.evidence:
        lines.append(f"Evidence: {doctor_command(Path(job.relayed.evidence))}")
    if watch.last_incident:
        lines.append(f"Evidence: {doctor_command(watch.last_incident)}")
    return [printable(line).replace("\n", " ") for line in (lines[0], *(f"  {line}" for line in lines[1:]))]
