"""The watch loop: runs the rules, and tells people what has changed."""

from __future__ import annotations

import asyncio
import shlex
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from distobs.aggregator.incidents import saving
from distobs.aggregator.job import Job, Say
from distobs.aggregator.metrics.federation import job_url
from distobs.aggregator.traces.tracer import Tracer
from distobs.aggregator.watch.episodes import REPEATS_FOR_ROUTINE, Episode
from distobs.aggregator.watch.evidence import Evidence
from distobs.aggregator.watch.last_seen import LastSeen
from distobs.aggregator.watch.schedule import Schedule
from distobs.aggregator.watch.webhook.message import Message
from distobs.aggregator.watch.webhook.sender import webhook_of
from distobs.diagnosis import diagnose
from distobs.diagnosis.analysis import endings
from distobs.diagnosis.rules.stopped import collective_mismatch, node_unreachable
from distobs.host import storage
from distobs.host.log import log
from distobs.model.findings import CRITICAL, WARNING, Diagnosis, Finding
from distobs.model.snapshot import Snapshot
from distobs.model.text import duration, printable
from distobs.runs.store import run_folder

# After a first death, the deaths that it causes and the launcher's signals take about this long.
SETTLE_SECONDS = 0.4
MAX_STANDING_TOLD = 3
LEAST_TIMED_SECONDS = 0.5
SAVE_SECONDS = 10.0  # the folder may be on the very file system that the job hangs on


class Watch:
    """Judges one job, a round at a time on the event loop, and saves and announces what is found."""

    def __init__(self, job: Job, say: Say, warn: Callable[[str], None], node: str) -> None:
        self._job = job
        self._say = say
        self._warn = warn
        self._node = node
        self.webhook = webhook_of(job, warn)
        self.tracer = Tracer(job)
        self._episodes = job.episodes
        self._schedule = Schedule(job)
        self.last_incident: Path | None = None
        # For the overview, which must not touch a file system that may hang.
        self.saved: deque[saving.Saved] = deque(maxlen=job.settings.keep_incidents)
        self._processes: set[tuple[str, int]] = set()
        self._lock = asyncio.Lock()
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._attempt = self._job.roster.attempt
        self._evidence = Evidence(self._job)
        self.proven: list[Finding] = []
        self._longest_stall = 0.0  # of those that this attempt has come through
        self._concluded = False
        self.aborted = False
        self._last_seen: LastSeen | None = None
        for episode in self._episodes.clear([]):
            self._announce(episode)
        self.resolve_alerts()

    async def look(self, final: bool = False) -> None:
        async with self._lock:
            if not final and not await self._schedule.is_due():
                return
            digests = self._job.snapshot()
            self._job.progress.note(digests, time.monotonic(), self._job.roster.slowest.latest.values())
            states = digests.ranks.values()
            # What ended may only have been a helper that a wrapper script ran before the real rank.
            processes = {(state.node, state.pid) for state in states}
            revived = self._concluded and not processes <= self._processes
            if self._attempt != self._job.roster.attempt or revived:
                self._begin_attempt()
            if self.aborted or self._concluded or (not final and self._job.driver.is_awaited(digests)):
                self._schedule.note_round(digests)
                return
            self._processes = processes
            await self._heed_cancellation(digests)
            ended = not any(state.alive for state in states)
            failures = [state.ending for state in states if state.ending and endings.failed(state.ending)]
            over = final or (ended and 0 < len(states) == len(self._job.all_ranks))
            if failures and not over:
                settle = endings.TOGETHER_SECONDS if all(each.mid_call for each in failures) else SETTLE_SECONDS
                await asyncio.sleep(max(0.0, settle - max(each.age for each in failures)))
                digests = self._job.snapshot()
            snapshot = await self._evidence.snapshot(digests, force=over)
            if snapshot and not over and not failures and endings.has_ended_a_call(snapshot):
                snapshot = None  # that came with the details, and the next round waits for the other workers' end
            if snapshot and not final and self._job.driver.is_awaited(snapshot):
                snapshot = None
            if snapshot is not None and snapshot.attempt == self._attempt:
                await self._judge(snapshot, over)
            self._schedule.note_round(digests)

    def add_memory(self, snapshot: Snapshot) -> None:
        """Adds what earlier rounds have found out, so that any bundle gets the verdict that the live job has."""
        snapshot.proven = self.proven
        snapshot.habits = self._job.habits.known
        self._evidence.add_hot_spots(snapshot)

    async def _judge(self, snapshot: Snapshot, over: bool) -> None:
        await self._heed_cancellation(snapshot)
        self._job.habits.learn(snapshot)
        self.add_memory(snapshot)
        verdict = diagnose(snapshot)
        if await self._evidence.find_slow_lines(snapshot, verdict.findings):
            verdict = diagnose(snapshot)
        self.proven = self.proven or lasting(verdict.findings)
        # What was open when the job ended or was cancelled has not cleared.
        goes_on = not over and verdict.state != "cancelled"
        is_blind = not any(each.costs_everything for each in verdict.findings) and self._evidence.is_incomplete(
            snapshot
        )
        if goes_on and is_blind and self._episodes.has_unmoved_stall(snapshot):
            return  # missing evidence clears nothing, so the last verdict stands
        if goes_on and verdict.findings:
            self._last_seen = LastSeen(snapshot, verdict)
        held = self._episodes.held(verdict.findings)
        if goes_on and held:
            verdict.findings = held + verdict.findings
            verdict.status = WARNING
        passed = self._episodes.clear(verdict.findings) if goes_on or verdict.findings else []
        news = self._episodes.note(verdict.findings)
        if not self._episodes.open:
            self._last_seen = None
        verdict.attempt = max(verdict.attempt, self._job.books.restart_count)
        self._job.verdict = verdict
        self._concluded = over
        if self._deserves_a_bundle(news, failed=over and verdict.state == "failed"):
            await self._save(snapshot, verdict)
        if goes_on:
            news = passed + news
        for episode in news:
            self._announce(episode)
        self.resolve_alerts(has_finished=over and verdict.state == "finished")
        for episode in self._episodes.open:
            if not episode.printed and not episode.is_routine:  # it began as routine, and has not passed as usual
                self._print(episode)
        if goes_on:
            await self._save_long_stall(snapshot, verdict, passed)

    async def _save_long_stall(self, snapshot: Snapshot, verdict: Diagnosis, passed: list[Episode]) -> None:
        ended = [episode.finding.seconds for episode in passed if episode.finding.costs_everything]
        self._longest_stall = max([self._longest_stall, *ended])
        for stall in self._episodes.long_stalls(self._longest_stall)[:1]:
            await self._save(snapshot, verdict)
            if stall.incident:
                waited = f"the job has stood still for {duration(stall.finding.seconds)}"
                self._say([f"{waited}. Evidence saved: {doctor_command(stall.incident)}"], [])

    async def _heed_cancellation(self, now: Snapshot) -> None:
        """Says what stood when the job was told to end, and then saves it: a scheduler may leave us only a moment."""
        seen = self._last_seen
        if seen is None or not endings.is_cancelled(now):
            return
        self._last_seen = None
        standing = [episode for episode in self._episodes.open if not episode.is_routine]
        if not standing:
            return
        speaks = not self._job.has_spokesman
        if speaks:
            lines = [f"  {episode.finding.lines()[0]}" for episode in standing[:MAX_STANDING_TOLD]]
            self._say(["the job was told to end. What was wrong at that moment:", *lines], [])
        if not all(episode.incident for episode in standing):
            snapshot = seen.snapshot if seen.has_stacks else seen.completed(await self._evidence.everything())
            await self._write(snapshot, seen.verdict)
        if speaks and (incident := standing[0].incident):
            self._say([f"evidence saved: {doctor_command(incident)}"], [])

    def _deserves_a_bundle(self, news: list[Episode], failed: bool) -> bool:
        findings = [episode.finding for episode in news]
        orphaned = not self._job.role.sees_whole_job and any(map(node_unreachable.KIND.matches, findings))
        # A bundle from before the end has the stacks and flight recorders of living ranks, which a later one lacks.
        unsaved = failed and not any(episode.incident for episode in self._episodes.open)
        return orphaned or unsaved or any(finding.severity == CRITICAL for finding in findings)

    async def _save(self, snapshot: Snapshot, verdict: Diagnosis) -> None:
        for episode in self._episodes.open:
            episode.was_saved = True
        if not snapshot.details:
            whole = await self._evidence.everything()
            snapshot = msgspec.structs.replace(whole, proven=snapshot.proven, habits=snapshot.habits)
        elif not any(detail.stacks for detail in snapshot.details.values()):  # the rules needed none, but people do
            stacks = {n: each.stacks for n, each in (await self._evidence.everything()).details.items()}
            details = {n: msgspec.structs.replace(each, stacks=stacks.get(n)) for n, each in snapshot.details.items()}
            snapshot = msgspec.structs.replace(snapshot, details=details)
        await self._write(snapshot, verdict)

    async def _write(self, snapshot: Snapshot, verdict: Diagnosis) -> None:
        job = self._job
        content = await saving.gather(job, snapshot, verdict)
        folder = run_folder(job.settings.state_dir, job.run_id)
        suffix = job.role.bundle_suffix(self._node)
        save = partial(saving.save, content, folder, job.settings.keep_incidents, suffix)
        try:
            self.last_incident = await storage.call(job.settings.state_dir, save, SAVE_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            log.warning("a bundle cannot be saved", exc_info=error)
            reason = getattr(error, "strerror", None) or f"no answer within {SAVE_SECONDS:g} s"
            self._warn(f"the evidence cannot be saved in {job.settings.state_dir}: {reason}")
            return
        job.count_dump("incident", len(content))
        summary = verdict.findings[0].summary if verdict.findings else ""
        self.saved.append(saving.Saved(self.last_incident.name, len(content), time.time(), summary))
        for episode in self._episodes.open:
            episode.incident = self.last_incident

    def _announce(self, episode: Episode) -> None:
        """To the job's log, the traces and the webhook. Only the log is spared routine warnings."""
        worth_printing = episode.printed if episode.cleared else not episode.is_routine
        if worth_printing:
            self._print(episode)
        self.tracer.note(episode)
        if self.webhook:
            incident = str(episode.incident) if episode.incident else None
            command = doctor_command(episode.incident) if episode.incident else None
            job = self._job
            self.webhook.post(Message(job.run_id, episode.finding, episode.cleared, incident, command, job_url(job)))

    def resolve_alerts(self, has_finished: bool = False) -> None:
        """Nobody needs to act on the warnings of a job that has ended well."""
        if self.webhook:
            standing = [episode.finding for episode in self._episodes.open]
            self.webhook.resolve_all_but(each for each in standing if each.severity == CRITICAL or not has_finished)

    def _print(self, episode: Episode) -> None:
        finding = episode.finding
        repeats = len(episode.earlier_seconds)
        if episode.cleared:
            # What was seen in one round alone, such as a worker's exception, has no known length.
            lasted = f" after {duration(episode.seconds)}" if episode.seconds >= LEAST_TIMED_SECONDS else ""
            lines = [printable(f"cleared{lasted}: {finding.summary}")]
        else:
            lines = finding.lines()
            if episode.incident:
                lines.append(f"  Evidence saved: {doctor_command(episode.incident)}")
            if finding.severity != CRITICAL and repeats == REPEATS_FOR_ROUTINE - 1:
                lines.append("  This keeps coming back, and will be printed again only if it lasts longer than usual.")
            elif finding.severity != CRITICAL and repeats == REPEATS_FOR_ROUTINE:
                usual = duration(statistics.median(episode.earlier_seconds))
                lines.append(f"  This has come before, but usually passed within {usual}.")
        episode.printed = True
        if self._job.has_spokesman and not set(finding.ranks).intersection(self._job.all_ranks):
            return
        self._say(lines, finding.ranks if finding.severity == CRITICAL else [])

    def abort_is_due(self) -> Finding | None:
        """The finding to end the job for. Not an unreachable node, which may be a healthy one that we cannot see."""
        after = self._job.settings.abort_after
        if after is None or self.aborted or self._concluded or self._job.verdict.state == "cancelled":
            return None
        began_by = time.monotonic() - after
        overdue = (each.finding for each in self._episodes.open if each.critical_at and each.critical_at <= began_by)
        finding = next((finding for finding in overdue if not node_unreachable.KIND.matches(finding)), None)
        if finding is None or self._lock.locked():  # while it is locked, the evidence may not be saved yet
            return None
        if not any(member.digest.supervised for member in self._job.roster.members):
            self._warn("the job cannot be aborted: that takes `distobs run` on its nodes.")
            return None
        self.aborted = True
        self._job.verdict.state = "failed"
        return finding


def lasting(findings: list[Finding]) -> list[Finding]:
    """The mismatches that hang nothing. Each stays a fact after its operations have left the rings."""
    return [f for f in findings if collective_mismatch.KIND.matches(f) and f.severity == CRITICAL and not f.lost_share]


def typed_path(path: Path) -> str:
    home = Path.home()
    if path.is_relative_to(home) and home != Path("/"):
        return f"~/{shlex.quote(str(path.relative_to(home)))}"
    return shlex.quote(str(path))


def doctor_command(path: Path) -> str:
    return f"distobs doctor {typed_path(path)}"
