"""The few lines that end a run."""

from __future__ import annotations

import statistics

from distobs.aggregator.job import Job
from distobs.aggregator.overview import ENDINGS
from distobs.aggregator.watch.loop import Watch, doctor_command
from distobs.diagnosis import job_state
from distobs.model.findings import CRITICAL
from distobs.model.overview import PHASE_NAMES
from distobs.model.snapshot import Snapshot
from distobs.model.text import duration, plural, printable

MAX_FINDINGS = 3


def pace_lines(snapshot: Snapshot) -> list[str]:
    states = [state for state in snapshot.ranks.values() if state.steps]
    if not states:
        return ["No step was seen."]
    fewest = min(state.steps for state in snapshot.ranks.values())
    most = max(state.steps for state in states)
    pace = statistics.median(state.step_seconds or sum(state.phase_seconds.values()) / state.steps for state in states)
    steps = plural(most, "step") if fewest == most else f"{fewest} to {most} steps"
    line = f"{steps}, {duration(pace)} each"
    samples = sum(state.samples / state.steps for state in states)
    if samples and pace:
        line += f", {samples / pace:,.0f} samples/s"
    phases = {name: sum(state.phase_seconds.get(name, 0) for state in states) for name in states[0].phase_seconds}
    total = sum(phases.values()) or 1
    ordered = sorted(phases, key=lambda name: -phases[name])
    shares = [
        f"{PHASE_NAMES.get(name, name)} {phases[name] / total:.0%}" for name in ordered if phases[name] >= total / 200
    ]
    return [f"{line}.", f"Time: {', '.join(shares)}."]


def summary(job: Job, watch: Watch) -> list[str]:
    snapshot = job.snapshot()
    state = "was aborted" if watch.aborted else ENDINGS.get(job_state(snapshot), "still has running ranks")
    uptime = max((each.uptime for each in snapshot.ranks.values()), default=0.0)
    restarts = f", {plural(snapshot.attempt, 'restart')}" if snapshot.attempt else ""
    lines = [f"run {job.run_id} {state} after {duration(uptime)} ({job.role.describe_ranks(snapshot)}{restarts})"]
    lines += pace_lines(snapshot)
    episodes = sorted(job.episodes.all, key=lambda e: (e.cleared, e.finding.severity != CRITICAL, -e.seen_at))
    lines += [
        f"{each.finding.severity.upper()}{' (earlier)' if each.cleared else ''}  {each.finding.summary}"
        for each in episodes[:MAX_FINDINGS]
    ]
    if len(episodes) > MAX_FINDINGS:
        lines.append(f"And {plural(len(episodes) - MAX_FINDINGS, 'more finding')}.")
    losses = sorted(job.episodes.lost_seconds.items(), key=lambda loss: -loss[1])
    if lost := [f"{duration(seconds)} to {cause}" for cause, seconds in losses[:3] if seconds >= 1]:
        lines.append(f"Lost: {', '.join(lost)}.")
    if not episodes:
        lines.append(job.role.no_findings)
    if watch.last_incident:
        lines.append(f"Evidence: {doctor_command(watch.last_incident)}")
    return [printable(line).replace("\n", " ") for line in (lines[0], *(f"  {line}" for line in lines[1:]))]
