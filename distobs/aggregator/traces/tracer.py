"""Chooses the steps that become traces. One process chooses, so all ranks agree and no span lacks its root."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Collection

from distobs.aggregator.job import Job
from distobs.aggregator.traces import step_traces
from distobs.aggregator.watch.episodes import Episode
from distobs.diagnosis import job_state
from distobs.export.otlp import LogEntry, exporter
from distobs.export.otlp_settings import BOUNDED
from distobs.model.findings import CRITICAL, Finding
from distobs.model.ranks import format_ranks
from distobs.model.snapshot import RankState, Snapshot
from distobs.model.spans import MAX_TRACE_RANKS, Attributes, Span, StepIds

FIRST_STEPS = 3
SAMPLE_SECONDS = 10.0
AROUND_A_FINDING = 2
SLOW_STEPS_PER_MINUTE = 12
MAX_BACKLOG = 8192  # no ring holds more steps
STEPS_PER_FETCH = 100
LARGE_JOB_STEPS_PER_ROUND = 8
FETCH_SECONDS = 5.0
MAX_LAG = 10  # a rank that is further behind keeps a count of its own, as an evaluator does
_TRAINS_ON = ("non_finite", "replica_divergence")


class Tracer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.takes_over = False  # from an aggregator that may have sent any of the steps so far
        self._lock = asyncio.Lock()
        self._slow_at: deque[float] = deque(maxlen=SLOW_STEPS_PER_MINUTE)
        self._begin(StepIds("", -1, ""))

    def _begin(self, ids: StepIds) -> None:
        self._ids, self._seen_until, self._sampled_at = ids, 0, 0.0
        self._wanted: dict[int, str] = {}  # step: why
        self._asked: dict[int, None] = {}  # an ordered set
        self._halt: str | None = None

    def _look(self) -> Snapshot:
        snapshot = self._job.snapshot()
        if (ids := step_traces.step_ids(self._job, snapshot.ranks.values())) != self._ids and snapshot.ranks:
            self._job.trace_steps_lost += sum(step <= self._seen_until for step in self._wanted)
            self._begin(ids)
            if self.takes_over:
                self._seen_until, self.takes_over = max(state.steps for state in snapshot.ranks.values()), False
                self._asked = dict.fromkeys(range(self._seen_until + 1)[-MAX_BACKLOG:])
        return snapshot

    def note(self, episode: Episode) -> None:
        """A finding has appeared or cleared: log it, and ask for the steps around it."""
        finding, step = episode.finding, 0
        if exporter.sends("traces") and not self._job.partial and not episode.cleared:
            states = self._look().ranks
            furthest = max((state.steps for state in states.values()), default=0)
            named = [states[rank].steps + 1 for rank in finding.ranks if rank in states]
            step = min(finding.step or min(named, default=furthest), furthest + 1)
            for near in range(max(1, step - AROUND_A_FINDING), step + AROUND_A_FINDING + 1):
                self._wanted[near] = "finding"
            if finding.severity == CRITICAL and finding.costs_everything and finding.kind not in _TRAINS_ON:
                self._halt = finding.summary
        ids = (self._ids.trace(step), self._ids.root(step)) if step else ("", "")
        event, severity = ("cleared", "info") if episode.cleared else ("found", finding.severity)
        body = f"cleared: {finding.summary}" if episode.cleared else "\n".join(finding.lines())
        entry = LogEntry(time.time_ns(), severity, f"distobs.finding.{event}", body, _attributes(finding), *ids)
        exporter.log(self._job.resource, entry)

    async def export(self, timeout: float = FETCH_SECONDS) -> None:
        if not exporter.sends("traces") or self._job.partial:
            return
        async with self._lock:
            snapshot = self._look()
            states, (halt, self._halt) = snapshot.ranks.values(), (self._halt, None)
            if not states:
                return
            furthest = max(state.steps for state in states if state.step_mode == self._ids.mode)
            if not any(state.alive for state in states) and (ending := job_state(snapshot)) != "finished":
                halt = halt or ("The job was cancelled." if ending == "cancelled" else "The job failed.")
            complete = self._complete(states, furthest, snapshot)
            self._sample(complete)
            self._add_slow_steps()
            if halt:
                for step in {*range(complete + 1, furthest + 2)[: 2 * AROUND_A_FINDING], furthest + 1}:
                    self._wanted.setdefault(step, "unended")
            due = {step: why for step, why in self._wanted.items() if step <= (furthest + 1 if halt else complete)}
            self._wanted = {step: why for step, why in self._wanted.items() if step not in due}
            fresh = {step: due[step] for step in sorted(due) if step not in self._asked}
            self._asked = dict.fromkeys([*self._asked, *fresh][-MAX_BACKLOG:])
            await self._send(fresh, list(snapshot.ranks), halt and f"The step never ended: {halt}", timeout)

    def _complete(self, states: Collection[RankState], furthest: int, snapshot: Snapshot) -> int:
        """The last step that every rank has ended, of those that step together."""
        if furthest < MAX_LAG and len(states) < snapshot.world_size and any(state.alive for state in states):
            return 0  # a node has not reported yet
        unfinished = (state.steps for state in states if not (state.ending and state.ending.code == 0))
        return min((steps for steps in unfinished if 0 <= furthest - steps < MAX_LAG), default=furthest)

    def _sample(self, complete: int) -> None:
        new, settings = range(self._seen_until + 1, complete + 1), exporter.settings
        self._seen_until = max(self._seen_until, complete)
        if settings.sampler != BOUNDED:
            self._job.trace_steps_lost += round(len(new[:-MAX_BACKLOG]) * settings.ratio)
            chosen = [step for step in new[-MAX_BACKLOG:] if settings.samples(self._ids.trace(step))]
        else:
            chosen = [step for step in new[:FIRST_STEPS] if step <= FIRST_STEPS]
            if new and (chosen or time.monotonic() - self._sampled_at >= SAMPLE_SECONDS):
                chosen, self._sampled_at = chosen or [complete], time.monotonic()
        self._wanted = dict.fromkeys(chosen, "sampled") | self._wanted

    def _add_slow_steps(self) -> None:
        now = time.monotonic()
        for step in dict.fromkeys(step for member in self._job.roster.members for step in member.digest.slow_steps):
            has_room = len(self._slow_at) < SLOW_STEPS_PER_MINUTE or now - self._slow_at[0] >= 60
            if has_room and step not in self._asked and step not in self._wanted:
                self._wanted[step] = "slow"
                self._slow_at.append(now)

    async def _send(self, reasons: dict[int, str], ranks: list[int], unended: str | None, timeout: float) -> None:
        job, ids, steps, size = self._job, self._ids, list(reasons), STEPS_PER_FETCH
        if len(ranks) > MAX_TRACE_RANKS:  # each step then has ranks of its own
            steps, size = sorted(steps, key=lambda step: reasons[step] == "sampled")[:LARGE_JOB_STEPS_PER_ROUND], 1
        made = 0
        for at in range(0, len(steps), size):
            chosen = await step_traces.telling_ranks(job, ranks, steps[at], timeout)
            if job.roster.attempt != ids.attempt:
                break
            asked = steps[at : at + size]
            found, failures = await step_traces.fetch_spans(job, ids, chosen, asked, timeout, unended, export=True)
            roots = step_traces.roots(job, ids, found)
            made += len(roots)
            if any(failure.reason == "timeout" for failure in failures.values()):  # it may yet send its spans
                now, late = time.time_ns(), "Its nodes did not answer in time."
                roots = {
                    n: Span("step", ids.trace(n), ids.root(n), "", now, now, {"distobs.step": n}, late) for n in asked
                } | roots
            for step, root in roots.items():
                root.attributes["distobs.reason"] = reasons[step]
                exporter.root(job.resource, root)
        job.trace_steps_lost += len(reasons) - made


def _attributes(finding: Finding) -> Attributes:
    place = finding.where[0] if finding.where else None
    attributes = {
        "distobs.finding.kind": finding.kind,
        "distobs.finding.cause": finding.cause,
        "distobs.finding.severity": finding.severity,
        "distobs.finding.ranks": format_ranks(finding.ranks, most=64),
        "distobs.finding.waiting_ranks": format_ranks(finding.waiting_ranks, most=64),
        "distobs.step": finding.step,
        "code.file.path": place.file if place else None,
        "code.line.number": place.line if place else None,
    }
    return {name: value for name, value in attributes.items() if value is not None and value != ""}
