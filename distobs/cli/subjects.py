"""What a reporting command looks at: a live job, a bundle, a record, flight-recorder dumps, logs, or processes.

Each kind loads its own code: a live job needs no rules here, and the others need no HTTP client.
"""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import stat
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from distobs.cli import records
from distobs.cli.errors import CannotTell, exit_on
from distobs.config import Settings
from distobs.model.findings import CRITICAL, Diagnosis
from distobs.model.runs.record import LIVE_STATES, RunRecord, restarts_of
from distobs.model.snapshot import Snapshot
from distobs.model.text import plural

if TYPE_CHECKING:
    from distobs.aggregator.incidents.bundle import Bundle
    from distobs.cli.live_jobs import LiveJob
    from distobs.unwatched.logs import LogVerdict

# How long a pipe may stay silent. Scripts and ssh leave one open that never brings a log.
PIPE_SECONDS = 10.0
PIPE_SECONDS_BESIDE_A_JOB = 1.0
_NO_LIVE_JOB = (
    "No job of yours is being watched on this machine, so this is the newest recorded run. "
    "For a job without distobs: distobs doctor --pid PID"
)
_NO_RECORD = "This is the run's newest bundle. It has no record (run.json), so what happened afterwards is not known."
_STILL_RUNNING = "It has had no finding so far."
_OUT_OF_REACH = (
    "The job does not answer from here, so this is what it last saved. It may have been killed, or listen only on its "
    "own node, or be behind a firewall. On rank 0's node, the same command asks it directly."
)
_WITHOUT_FINDINGS = {
    "finished": "The run ended with no finding.",
    "cancelled": "The run was cancelled, and ended with no finding.",
    "failed": "The run failed, and its record does not say why. `distobs doctor LOG` reads its log.",
    "lost": "The run was killed before it could say why. `distobs doctor LOG` reads its log.",
    "starting": _STILL_RUNNING,
    "running": _STILL_RUNNING,
}
_ENDED_SINCE = {"cancelled": "been cancelled", "failed": "failed", "lost": "been killed"}


class _NothingSaved(CannotTell):
    """There is no bundle and no dump, as opposed to a damaged one."""


@dataclass
class Subject:
    """A verdict, with where it comes from and the evidence that is at hand."""

    diagnosis: Diagnosis
    source: str
    snapshot: Snapshot | None = None
    job: LiveJob | None = None
    notes: list[str] = field(default_factory=list)
    is_of_logs: bool = False
    heading: str = ""  # this and the next replace the usual ones, where those would claim too much
    remark: str = ""
    stderr: str = ""  # of a bundle
    command: list[str] = field(default_factory=list)  # masked
    is_past: bool = False  # it is a saved bundle


def find_subject_or_logs(targets: Sequence[str], pid: int | None, settings: Settings) -> Subject:
    """Whatever `find_subject` takes is taken as it does. Logs are what is left."""
    if pid is not None:
        return find_subject(targets[0] if targets else None, pid, settings)
    if not targets:
        return _from_logs(["-"]) if _is_given_a_log() else _live_or_ended(None, settings)
    if len(targets) > 1 or records.is_pipe(targets[0]):
        return _from_logs(targets)
    if os.path.exists(targets[0]):
        return _from_disk_or_logs(Path(targets[0]), settings)
    return _live_or_ended(targets[0], settings)


def _live_or_ended(target: str | None, settings: Settings) -> Subject:
    from distobs.cli.live_jobs import find_job, job_elsewhere

    if folder := records.bundles_without_record(target, settings):
        return from_bundles_alone(folder)
    path = records.unless_live(target, settings)
    if path is None:
        return _from_job(find_job(target, settings))
    newest = job_elsewhere(path.parent)
    subject = _from_job(newest) if newest else from_saved_run(path, settings)
    if target is None:
        subject.notes.insert(0, _NO_LIVE_JOB)
    return subject


def _from_job(job: LiveJob) -> Subject:
    return Subject(job.read("/api/v1/diagnosis", Diagnosis), f"at {job.url}", job=job)


def from_saved_run(path: Path, settings: Settings) -> Subject:
    """By its newest bundle, or else by its record, which is at `path`."""
    from distobs.runs.reporting import state_of

    saved = _newest_bundle(path.parent)
    subject = _with_later_run(_from_bundle(saved), path, settings) if saved else _from_record(path, settings)
    with contextlib.suppress(CannotTell):
        found = records.read(path)
        state = state_of(found.record.state, found.record.updated, found.now)
        has_trained_on = saved is not None and _has_trained_on(saved, found.record)
        if state in LIVE_STATES:
            subject.notes[:0] = [_OUT_OF_REACH, *(["The run trained on after this."] if has_trained_on else [])]
        elif state != "finished" and (has_trained_on or subject.diagnosis.state in LIVE_STATES):
            run = "The run trained on after this, and" if has_trained_on else "The run"
            subject.notes.insert(0, f"{run} has since {_ENDED_SINCE[state]}.")
    return subject


def from_bundles_alone(folder: Path) -> Subject:
    """A run by the newest bundle in its folder, where there is no record."""
    subject = _from_disk(folder)
    subject.notes.append(_NO_RECORD)
    return subject


def _has_trained_on(saved: Bundle, record: RunRecord) -> bool:
    """Whether steps have followed the bundle. A stall that passed must not be taken for how the run ended."""
    try:
        saved_at = datetime.fromisoformat(saved.manifest.created).timestamp()
    except (ValueError, OverflowError):
        return False
    begun = sum(attempt.started <= saved_at for attempt in record.attempts)
    steps = sum(attempt.steps for attempt in record.attempts[max(0, begun - 1) :])
    steps_then = max((state.steps for state in saved.snapshot.ranks.values()), default=0)
    return not saved.snapshot.partial and not saved.snapshot.lost and steps > steps_then


def _from_record(path: Path, settings: Settings) -> Subject:
    """All that was found in the run's course. It is healthy only if it has ended well, and nothing was."""
    from distobs.runs.reporting import state_of

    found = records.read(path)
    record = found.record
    state = state_of(record.state, record.updated, found.now)
    findings = sorted((past.finding for past in record.findings), key=lambda finding: finding.severity != CRITICAL)
    status = findings[0].severity if findings else "healthy" if state in ("finished", "cancelled") else "unknown"
    diagnosis = Diagnosis(
        run_id=record.run_id,
        world_size=record.world_size,
        status=status,
        findings=findings,
        state=state,
        attempt=restarts_of(record),
    )
    notes = [f"Where its time went: {records.report_command(found, settings)}"]
    if findings:
        notes.insert(0, "These were found in the course of the run, and may have passed before its end.")
    remark = "" if findings else _WITHOUT_FINDINGS[state]
    return Subject(diagnosis, found.source, notes=notes, remark=remark, command=record.command)


def _with_later_run(subject: Subject, path: Path, settings: Settings) -> Subject:
    """Says so if the newest record is of another run, or of a good end: a bundle would pass for the last word."""
    from distobs.runs.reporting import state_of

    with contextlib.suppress(CannotTell):
        found = records.read(path)
        is_another = found.record.run_id != subject.diagnosis.run_id
        if is_another or (found.record.state == "finished" and subject.diagnosis.state != "finished"):
            state = state_of(found.record.state, found.record.updated, found.now)
            command = records.report_command(found, settings)
            later = (
                f"The newest run is {found.record.run_id} ({state})" if is_another else "The run went on, and finished"
            )
            subject.notes.append(f"{later}: {command}")
    return subject


def _is_given_a_log() -> bool:
    """Whether standard input is a file or a pipe with something in it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if not stat.S_ISFIFO(status.st_mode):
            return stat.S_ISREG(status.st_mode) and status.st_size > 0
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        events = poll.poll(0)
        if not events:
            from distobs.cli.live_jobs import local_jobs

            events = poll.poll(1000 * (PIPE_SECONDS_BESIDE_A_JOB if local_jobs() else PIPE_SECONDS))
        return any(event & select.POLLIN for _, event in events)
    return False


def _from_disk_or_logs(path: Path, settings: Settings) -> Subject:
    from distobs.unwatched import logs

    if path.is_file() and records.is_meant_as_record(path):
        return _from_record(path, settings)
    if path.is_file() and _is_plainly_a_log(path):
        return _from_logs([str(path)])
    try:
        subject = _from_disk(path)
    except _NothingSaved:
        with contextlib.suppress(logs.LogError):
            found = logs.examine([str(path)])
            if found.is_of_a_job:
                return _of_logs(found)
        if newest := records.newest_under(path):
            return _from_record(newest, settings)
        raise
    newest = records.newest_under(path, most_depth=1)
    return _with_later_run(subject, newest, settings) if newest else subject


def _is_plainly_a_log(path: Path) -> bool:
    from distobs.aggregator.incidents import bundle_search
    from distobs.unwatched import flight_recorder, logs

    if not logs.is_log(path) or bundle_search.is_meant_as_bundle(path):
        return False
    return bool({".log", ".out", ".err"}.intersection(path.suffixes)) or not flight_recorder.holds_dumps(path)


def _from_logs(targets: Sequence[str]) -> Subject:
    from distobs.unwatched import logs

    with exit_on(logs.LogError):
        return _of_logs(logs.examine(targets))


def _of_logs(found: LogVerdict) -> Subject:
    return Subject(
        found.diagnosis, found.source, notes=found.notes, is_of_logs=True, heading=found.heading, remark=found.remark
    )


def find_subject(target: str | None, pid: int | None, settings: Settings) -> Subject:
    if pid is not None:
        if target is not None:
            raise CannotTell(f"give either --pid or {target}, not both")
        return _from_processes(pid)
    if target is not None and os.path.exists(target):
        subject = _from_disk_or_logs(Path(target), settings)
        if subject.is_of_logs:
            raise CannotTell(f"this command does not read logs. This one does: distobs doctor {shlex.quote(target)}")
        return subject
    if target is not None:
        return _live_or_ended(target, settings)
    from distobs.cli.live_jobs import find_job

    return _from_job(find_job(None, settings))


def with_evidence(subject: Subject, content: bytes) -> Subject:
    """A live job as of the bundle that it has just given, so that the verdict and the evidence agree."""
    from distobs.aggregator.incidents import bundle
    from distobs.diagnosis import diagnose

    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        file.write(content)
        file.flush()
        with exit_on(bundle.BundleError):
            saved = bundle.read(Path(file.name))
    source = f"{subject.source}, {saved.manifest.created}"
    return Subject(
        diagnose(saved.snapshot), source, saved.snapshot, subject.job, stderr=saved.stderr, command=saved.command
    )


def _from_processes(pid: int) -> Subject:
    from distobs.unwatched import attach

    if sys.stderr.isatty():
        print("distobs: watching the job, for 3 s if it moves and up to 18 s if not", file=sys.stderr)
    with exit_on(attach.OutsideError):
        found = attach.examine(pid)
    return Subject(found.diagnosis, f"as seen from outside process {pid}", found.snapshot, notes=found.notes)


def _from_disk(path: Path) -> Subject:
    from distobs.aggregator.incidents import bundle_search

    if path.is_dir() or bundle_search.is_meant_as_bundle(path):
        if saved := _newest_bundle(path):
            return _from_bundle(saved)
        if not path.is_dir():
            raise CannotTell(f"{path} is not an incident bundle, and holds none. Unpack logs and dumps first.")
    from distobs.unwatched import flight_recorder

    with exit_on(flight_recorder.RecordingError):
        if flight_recorder.holds_dumps(path):
            found = flight_recorder.examine(path)
            return Subject(found.diagnosis, f"from the flight recorders in {path}", found.snapshot, notes=found.notes)
    saved = None if path.is_dir() else _newest_bundle(path)
    if saved:
        return _from_bundle(saved)
    raise _NothingSaved(f"there is no incident bundle under {path}, no flight-recorder dump and no job's log")


def _newest_bundle(path: Path) -> Bundle | None:
    from distobs.aggregator.incidents import bundle, bundle_search

    with exit_on(bundle.BundleError):
        return bundle_search.read_newest(path)


def _from_bundle(saved: Bundle) -> Subject:
    from distobs.diagnosis import diagnose

    others = f" and {plural(len(saved.paths) - 1, 'other bundle')}" if len(saved.paths) > 1 else ""
    try:
        diagnosis = diagnose(saved.snapshot)
    except Exception as error:
        raise CannotTell(f"the rules cannot be run on {saved.paths[0]}, which may be damaged: {error!r}") from None
    source = f"as saved at {saved.manifest.created} in {saved.paths[0]}{others}"
    return Subject(diagnosis, source, saved.snapshot, stderr=saved.stderr, command=saved.command, is_past=True)
