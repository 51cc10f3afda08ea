"""Finds the record of a run, live or ended, by whatever names the run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from distobs.cli.errors import CannotTell, exit_on
from distobs.config import Settings
from distobs.model.runs.record import RunRecord
from distobs.runs import store

if TYPE_CHECKING:
    from distobs.cli.live_jobs import LiveJob

MAX_FOLDER_DEPTH = 3
_NO_TIMES = "do not say where a run's time went. That takes the record of a run under distobs"


class FoundRecord(NamedTuple):
    record: RunRecord
    source: str
    now: float  # against which the record's age is judged; a live job's own time, whose clock may differ from ours
    path: Path | None = None


def find_record(target: str | None, settings: Settings) -> FoundRecord:
    """Without a target, of the job on this machine, or else the newest."""
    if target and is_pipe(target):
        raise CannotTell(f"a pipe cannot be read as a run: give its id, its folder or its {store.FILE_NAME}")
    if target is not None and os.path.exists(target):
        return _from_disk(Path(target), settings)
    if path := unless_live(target, settings):
        return read(path)
    if folder := bundles_without_record(target, settings):
        return _from_disk(folder, settings)  # which says what is missing
    from distobs.cli.live_jobs import find_job, local_jobs

    if target is None and not settings.aggregator and not local_jobs():
        raise CannotTell(
            f"no job of yours is being watched on this machine, and {settings.state_dir} holds no run's record.\n"
            "  Start one:  distobs run -- torchrun --nproc-per-node 4 train.py"
        )
    return _from_job(find_job(target, settings), settings)


def is_pipe(target: str) -> bool:
    """`is_fifo` alone raises for a run id that is too long to be a file's name."""
    return target == "-" or (os.path.exists(target) and Path(target).is_fifo())


def unless_live(run_id: str | None, settings: Settings) -> Path | None:
    """That run's record, or without an id the newest one. None if a live job is meant."""
    from distobs.cli.live_jobs import job_elsewhere, local_jobs, run_meant

    jobs = local_jobs()
    if run_id is None:
        return None if jobs or settings.aggregator else newest_under(Path(settings.state_dir), most_depth=1)
    run_id = run_meant(run_id, settings)
    path = None if any(job.run_id == run_id for job in jobs) else of_run(run_id, settings)
    if path and not os.access(path, os.R_OK) and path.stat().st_uid != os.geteuid():
        raise CannotTell(f"run {run_id} under {settings.state_dir} is another user's, and only its owner can read it")
    return None if path is None or job_elsewhere(path.parent) else path


def bundles_without_record(run_id: str | None, settings: Settings) -> Path | None:
    """That run's folder, if it holds bundles but no record, and the run does not answer."""
    from distobs.cli.live_jobs import job_elsewhere, local_jobs

    if not run_id or of_run(run_id, settings) or any(job.run_id == run_id for job in local_jobs()):
        return None
    folder = store.run_folder(settings.state_dir, run_id)
    return folder if store.holds_bundles(folder) and not job_elsewhere(folder) else None


def of_run(run_id: str, settings: Settings) -> Path | None:
    path = store.run_folder(settings.state_dir, run_id) / store.FILE_NAME
    return path if run_id and os.path.exists(path) else None


def newest_under(folder: Path, most_depth: int = MAX_FOLDER_DEPTH) -> Path | None:
    """The record that was written last, of those that are the fewest folders down."""
    for depth in range(most_depth + 1):
        with contextlib.suppress(OSError):
            paths = folder.glob("*/" * depth + store.FILE_NAME)
            if found := [(written, path) for path in paths if (written := store.written_at(path)) is not None]:
                return max(found)[1]
    return None


def read(path: Path, shown: Path | None = None) -> FoundRecord:
    with exit_on(store.RecordError):
        return FoundRecord(store.read(path, shown), f"as recorded in {shown or path}", time.time(), path)


def is_meant_as_record(path: Path) -> bool:
    """Of a file, whatever it has been renamed to."""
    if path.name == store.FILE_NAME:
        return True
    try:
        store.read(path)
    except store.RecordError as error:
        return isinstance(error, store.NewerRecordError)
    return True


def report_command(found: FoundRecord, settings: Settings) -> str:
    """What to type for its report. The id is enough if it is plain, and leads there without this command's --dir."""
    run_id = found.record.run_id
    usual = of_run(run_id, dataclasses.replace(settings, dir=os.environ.get("DISTOBS_DIR")))
    assert found.path
    if usual and usual.parent.name == run_id and usual.samefile(found.path) and not os.path.exists(run_id):
        return f"distobs report {run_id}"
    return f"distobs report {shlex.quote(os.path.abspath(found.path))}"


def _from_job(job: LiveJob, settings: Settings) -> FoundRecord:
    try:
        content = job.get("/api/v1/report?format=record")
    except CannotTell:
        # Its agent may have left since it was listed, or may have lost its aggregator.
        left = Path(job.run_folder, store.FILE_NAME) if job.run_folder else of_run(job.run_id, settings)
        if left and os.path.exists(left):
            return read(left)
        raise
    with exit_on(store.RecordError):
        record = store.parse(content, f"the answer of {job.url}")
    return FoundRecord(record, f"at {job.url}", record.updated)


def _from_disk(path: Path, settings: Settings) -> FoundRecord:
    if path.is_dir():
        if newest := newest_under(path):
            return read(newest)
    elif is_meant_as_record(path):
        return read(path)
    from distobs.aggregator.incidents import bundle_search
    from distobs.unwatched import flight_recorder, logs

    may_hold_bundle = path.is_dir() or bundle_search.is_meant_as_bundle(path)
    if may_hold_bundle and (found := _from_archive(path) or _from_bundle(path, settings)):
        return found
    if flight_recorder.holds_dumps(path):
        raise CannotTell(f"flight-recorder dumps, as in {path}, {_NO_TIMES}; `distobs doctor` reads dumps")
    if path.is_dir():
        raise CannotTell(f"there is no run's record ({store.FILE_NAME}) under {path}. Logs {_NO_TIMES}")
    if path.suffix != ".json" and logs.is_log(path):
        raise CannotTell(f"logs, such as {path}, {_NO_TIMES}; `distobs doctor` reads logs")
    return read(path)  # which says what is wrong with it


def _from_archive(path: Path) -> FoundRecord | None:
    """A zipped or tarred folder of runs, as a CI system hands it over."""
    from distobs.aggregator.incidents import archives

    if not path.is_file() or archives.kind_of(path) is None:
        return None
    with tempfile.TemporaryDirectory(prefix="distobs-record-") as name:
        scratch = Path(name)
        unpacker = archives.Unpacker(lambda member: member == store.FILE_NAME)
        inner = scratch / archives.GZIP_CONTENT
        try:
            unpacker.unpack(path, scratch)
            if archives.kind_of(inner) == "tar":
                unpacker.unpack(inner, scratch)
        except archives.ArchiveError as error:
            raise CannotTell(f"{path} {error}") from None
        newest = newest_under(scratch, most_depth=16)
        return read(newest, path / newest.relative_to(scratch)) if newest else None


def _from_bundle(path: Path, settings: Settings) -> FoundRecord | None:
    from distobs.aggregator.incidents import bundle, bundle_search

    with exit_on(bundle.BundleError):
        saved = bundle_search.read_newest(path)
    if saved is None:
        return None
    run_id = saved.snapshot.run_id
    beside = saved.paths[0].absolute().parent / store.FILE_NAME
    if os.path.exists(beside) and store.written_at(beside) is not None:
        found = read(beside)
        if found.record.run_id == run_id:
            return found
    if kept := of_run(run_id, settings):
        return read(kept)
    raise CannotTell(
        f"{saved.paths[0]} is an incident of run {run_id}, and a bundle holds only one moment. That run's record "
        f"({store.FILE_NAME}) is neither beside it nor under {settings.state_dir}"
    )
