"""What a reporting command looks at: a live job, a bundle, flight-recorder dumps, or a job's processes.

Each kind loads its own code: a live job needs no rules here, and the others need no HTTP client.
"""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from distobs.cli.errors import CannotTell, exit_on
from distobs.config import Settings
from distobs.model.findings import Diagnosis
from distobs.model.snapshot import Snapshot
from distobs.model.text import plural

if TYPE_CHECKING:
    from distobs.aggregator.incidents.bundle import Bundle
    from distobs.cli.live_jobs import LiveJob


@dataclass
class Subject:
    """A verdict, with where it comes from and the evidence that is at hand."""

    diagnosis: Diagnosis
    source: str
    snapshot: Snapshot | None = None
    job: LiveJob | None = None
    notes: list[str] = field(default_factory=list)


def find_subject(target: str | None, pid: int | None, settings: Settings) -> Subject:
    if pid is not None:
        if target is not None:
            raise CannotTell(f"give either --pid or {target}, not both")
        return _from_processes(pid)
    if target is not None and os.path.exists(target):
        return _from_disk(Path(target))
    from distobs.cli.live_jobs import find_job

    job = find_job(target, settings)
    return Subject(job.read("/api/v1/diagnosis", Diagnosis), f"at {job.url}", job=job)


def with_evidence(subject: Subject, content: bytes) -> Subject:
    """A live job as of the bundle that it has just given, so that the verdict and the evidence agree."""
    from distobs.aggregator.incidents import bundle
    from distobs.diagnosis import diagnose

    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        file.write(content)
        file.flush()
        with exit_on(bundle.BundleError):
            saved = bundle.read(Path(file.name))
    return Subject(diagnose(saved.snapshot), f"{subject.source}, {saved.manifest.created}", saved.snapshot, subject.job)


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
            raise CannotTell(f"{path} is not an incident bundle, and holds none. Unpack flight-recorder dumps first.")
    from distobs.unwatched import flight_recorder

    with exit_on(flight_recorder.RecordingError):
        if flight_recorder.holds_dumps(path):
            found = flight_recorder.examine(path)
            return Subject(found.diagnosis, f"from the flight recorders in {path}", found.snapshot, notes=found.notes)
    saved = None if path.is_dir() else _newest_bundle(path)
    if saved:
        return _from_bundle(saved)
    raise CannotTell(f"there is no incident bundle under {path}, and no flight-recorder dump")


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
    return Subject(diagnosis, f"as saved at {saved.manifest.created} in {saved.paths[0]}{others}", saved.snapshot)
