"""Chooses the steps that become traces. One process chooses, so all ranks agree and no span lacks its root."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Collection

from distobs.aggregator.job import Job
from distobs.aggregator.traces import step_traces
from distobs.aggregator.traces.blames import AROUND_A_FINDING
from distobs.aggregator.watch.episodes import Episode
from distobs.diagnosis import job_state
from distobs.diagnosis.rule import Category
from distobs.diagnosis.rules import kind_of
from distobs.export.finding_logs import log_entry
from distobs.export.otlp import exporter
from distobs.export.otlp_settings import BOUNDED
from distobs.model.findings import CRITICAL
from distobs.model.snapshot import RankState, Snapshot
from distobs.model.spans import MAX_ERROR, MAX_TRACE_RANKS, StepIds, attempt_key

FIRST_STEPS = 3
SAMPLE_SECONDS = 10.0
SLOW_STEPS_PER_MINUTE = 12
MAX_BACKLOG = 8192  # no ring holds more steps
STEPS_PER_FETCH = 100
LARGE_JOB_STEPS_PER_ROUND = 8
FETCH_SECONDS = 5.0
MAX_LAG = 10  # a rank that is further behind keeps a count of its own, as an evaluator does
_ENDINGS = {"finished": None, "cancelled": "The job was cancelled."}


class Tracer:
    """Owns which steps of the current attempt are wanted as traces, and which are sent. It runs on the event loop."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.takes_over = False  # from an aggregator that may have sent any of the steps so far
        self._lock = asyncio.Lock()
        self._slow_at: deque[float] = deque(maxlen=SLOW_STEPS_PER_MINUTE)
        self._begin(StepIds("", -1, ""))

    def _begin(self, ids: StepIds) -> None:
        self._ids = ids
        self._seen_until = 0
        self._sampled_at = 0.0
        self._wanted: dict[int, str] = {}  # step: why
        self._asked: dict[int, None] = {}  # an ordered set
        self._halt: str | None = None  # why the steps that have begun will never end

    def _look(self) -> Snapshot:
        """Takes a snapshot, and starts afresh if the job now counts its steps anew."""
        snapshot = self._job.snapshot()
        ids = step_traces.step_ids(self._job, snapshot.ranks.values())
        if ids != self._ids and snapshot.ranks:
            self._job.trace_steps_lost += len([step for step in self._wanted if step <= self._seen_until])
            self._begin(ids)
            if self.takes_over:
                self.takes_over = False
                self._seen_until = max(state.steps for state in snapshot.ranks.values())
                self._asked = dict.fromkeys(range(self._seen_until + 1)[-MAX_BACKLOG:])
        return snapshot

    def note(self, episode: Episode) -> None:
        """Logs a finding that has appeared or cleared, and asks for the steps around a new one."""
        finding = episode.finding
        entry = log_entry(finding, episode.cleared)
        if exporter.sends("traces") and self._job.role.sees_whole_job and not episode.cleared:
            states = self._look().ranks
            furthest = max((state.steps for state in states.values()), default=0)
            named = [states[rank].steps + 1 for rank in finding.ranks if rank in states]
            step = min(finding.step or min(named, default=furthest), furthest + 1)
            for near in range(max(1, step - AROUND_A_FINDING), step + AROUND_A_FINDING + 1):
                self._wanted[near] = "finding"
            trains_on = kind_of(finding).category is Category.WRONG_RESULTS
            if finding.severity == CRITICAL and finding.costs_everything and not trains_on:
                self._halt = finding.summary
            if step:
                entry.trace_id = self._ids.trace(step)
                entry.span_id = self._ids.root(step)
        exporter.log(self._job.resource, entry)

    async def export(self, timeout: float = FETCH_SECONDS) -> None:
        if not exporter.sends("traces") or not self._job.role.sees_whole_job:
            return
        async with self._lock:
            snapshot = self._look()
            states = snapshot.ranks.values()
            halt = self._halt
            self._halt = None
            if not states:
                return
            furthest = max(state.steps for state in states if state.step_mode == self._ids.mode)
            if not halt and not any(state.alive for state in states):
                halt = _ENDINGS.get(job_state(snapshot), "The job failed.")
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
        settings = exporter.settings
        new = range(self._seen_until + 1, complete + 1)
        self._seen_until = max(self._seen_until, complete)
        if settings.sampler != BOUNDED:
            self._job.trace_steps_lost += round(len(new[:-MAX_BACKLOG]) * settings.ratio)
            chosen = [step for step in new[-MAX_BACKLOG:] if settings.samples(self._ids.trace(step))]
        else:
            chosen = [step for step in new[:FIRST_STEPS] if step <= FIRST_STEPS]
            if new and (chosen or time.monotonic() - self._sampled_at >= SAMPLE_SECONDS):
                chosen = chosen or [complete]
                self._sampled_at = time.monotonic()
        self._wanted = dict.fromkeys(chosen, "sampled") | self._wanted

    def _add_slow_steps(self) -> None:
        now = time.monotonic()
        for step in dict.fromkeys(step for member in self._job.roster.members for step in member.digest.slow_steps):
            within_rate = len(self._slow_at) < SLOW_STEPS_PER_MINUTE or now - self._slow_at[0] >= 60
            if within_rate and step not in self._asked and step not in self._wanted:
                self._wanted[step] = "slow"
                self._slow_at.append(now)

    async def _send(self, reasons: dict[int, str], ranks: list[int], unended: str | None, timeout: float) -> None:
        job = self._job
        ids = self._ids
        steps = list(reasons)
        is_large = len(ranks) > MAX_TRACE_RANKS
        if is_large:
            steps = sorted(steps, key=lambda step: reasons[step] == "sampled")[:LARGE_JOB_STEPS_PER_ROUND]
        # Each of these has ranks of its own to choose, or to send whole.
        batches = [[step] for step in steps if is_large or reasons[step] == "slow"]
        others = [step for step in steps if not is_large and reasons[step] != "slow"]
        batches += [others[at : at + STEPS_PER_FETCH] for at in range(0, len(others), STEPS_PER_FETCH)]
        made = 0
        for asked in batches:
            chosen = await step_traces.informative_ranks(job, ranks, asked[0], timeout)
            is_slow = reasons[asked[0]] == "slow"
            suspects = await step_traces.busiest_rank(job, chosen, asked[0], timeout) if is_slow else []
            if attempt_key(job.roster.origin, job.roster.attempt) != ids.attempt_key:
                break
            found, failures = await step_traces.fetch_spans(
                job, ids, chosen, asked, timeout, unended, export=True, suspects=suspects
            )
            roots = step_traces.roots(job, ids, found)
            made += len(roots)
            if any(failure.reason == "timeout" for failure in failures.values()):  # it may yet send its spans
                roots = {step: roots.get(step) or step_traces.unanswered_root(ids, step) for step in asked}
            for step, root in roots.items():
                root.attributes["distobs.reason"] = reasons[step]
                if unended and "distobs.ended" in root.attributes:  # also where all of its ranks only wait
                    root.error = root.error or unended[:MAX_ERROR]
                exporter.roots(job.resource, [step_traces.title(root), root])
        job.trace_steps_lost += len(reasons) - made
