"""Reads and writes the records of runs, and keeps their number within its bound."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import tempfile
import time
from pathlib import Path

import msgspec

from distobs.model.runs.record import FORMAT, VERSION, RunRecord
from distobs.runs import address
from distobs.runs.soundness import check_record

FILE_NAME = "run.json"
MAX_FILE_BYTES = 16 << 20  # leaves room for the largest record, indented and in UTF-16
KEPT_RECORDS = 10_000
KEPT_SECONDS = 24 * 3600  # whatever their number; a live run's record is never this old
_PARTIAL = f".{FILE_NAME}.partial-"
_OWN_START = msgspec.json.encode({"format": FORMAT, "version": VERSION})[:-1] + b","
_DECODER = msgspec.json.Decoder(RunRecord)


class RecordError(Exception):
    """Its message names the file and the cause."""


class NewerRecordError(RecordError):
    """A later release wrote it."""


class ForeignFileError(RecordError):
    """It is something else than a record, whatever its name."""


class _Label(msgspec.Struct):
    """What a JSON object says of itself. Any object decodes as one."""

    format: object = None
    version: object = None
    updated: object = None
    wall_seconds: object = None  # only a report has it


def run_folder(root: str, run_id: str) -> Path:
    """Where a run's record and bundles are."""
    return Path(root, plain_name(run_id))


def plain_name(run_id: str) -> str:
    """For a file or a header. A run's id is the user's text, so it is the name only if it is plain."""
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", run_id).lstrip(".-")
    if plain != run_id:
        digest = hashlib.sha256(run_id.encode(errors="surrogateescape")).hexdigest()
        plain = f"{plain[:64]}-{digest[:8]}".lstrip("-")
    return plain


def read(path: Path | str, shown: object = None) -> RunRecord:
    """Messages call it `shown`. Raises RecordError."""
    return parse(_content(path, shown or path), shown or path)


def parse(content: bytes, shown: object) -> RunRecord:
    """A record on which reports, comparisons and pages can rely. Raises RecordError."""
    try:
        if not content.startswith(_OWN_START):  # the fields of another format or version may be anything
            content = _as_utf8(content)
            _check_label(_label(content), shown)
        record = _DECODER.decode(content)
        check_record(record)
    except RecursionError:
        raise RecordError(f"{shown} is damaged: it is nested too deeply") from None
    except ValueError as error:
        raise RecordError(f"{shown} {_problem(content, error)}") from None
    return record


def _content(path: Path | str, shown: object) -> bytes:
    try:
        # Opening a pipe of that name would wait for a writer.
        with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ForeignFileError(f"{shown} is not a file")
            if status.st_size > MAX_FILE_BYTES:
                raise RecordError(f"{shown} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a run's record")
            return file.readall()
    except OSError as error:
        raise RecordError(f"{shown} cannot be read: {error.strerror or error}") from None


def _as_utf8(content: bytes) -> bytes:
    encoding = json.detect_encoding(content)
    return content if encoding == "utf-8" else content.decode(encoding).encode()


def _label(content: bytes) -> _Label:
    try:
        return msgspec.json.decode(content, type=_Label)
    except msgspec.ValidationError:
        return _Label()


def _check_label(label: _Label, shown: object) -> None:
    if label.format != FORMAT:
        if label.wall_seconds is not None:
            raise ForeignFileError(f"{shown} is a report, not a run's record: give that run's id, or its {FILE_NAME}")
        raise ForeignFileError(f"{shown} is not a run's record")
    if isinstance(label.version, int) and label.version > VERSION:
        raise NewerRecordError(
            f"{shown} has format version {label.version}, and this distobs reads up to {VERSION}: upgrade it"
        )


def _problem(content: bytes, error: ValueError) -> str:
    if not content.strip():
        return "is empty"
    if "truncated" in str(error):
        return "is cut short"
    if FORMAT.encode() not in content:
        return "is not a run's record, or is damaged beyond recognition"
    return f"is damaged: {str(error)[:200]}"


def write(record: RunRecord, folder: Path) -> Path:
    """Into the run's own folder. It waits for the disk, so that a node's crash leaves a whole one. Raises OSError."""
    content = msgspec.json.encode(record)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, folder / FILE_NAME)
    finally:
        Path(partial).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return folder / FILE_NAME


def holds_bundles(folder: Path) -> bool:
    """Of a run's folder, by the files' names."""
    try:
        return any(folder.glob("incident-*.zip"))
    except OSError:
        return False


def paths_under(root: Path) -> list[str]:
    """Of the records in the runs' folders. Raises OSError."""
    with os.scandir(root) as entries:
        paths = [f"{entry.path}/{FILE_NAME}" for entry in entries]
    return [path for path in paths if _may_exist(path)]


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def written_at(path: Path) -> float | None:
    """The record's own time, since a copy has another; a damaged one has only its file's. None if it is no record."""
    with contextlib.suppress(RecordError, ValueError, RecursionError):
        label = _label(_as_utf8(_content(path, path)))
        if label.format != FORMAT:
            return None
        if isinstance(label.updated, int | float):
            return label.updated
    try:
        return path.stat().st_mtime if path.is_file() else None
    except OSError:
        return None


def prune(root: Path) -> None:
    """Deletes the records under DISTOBS_DIR that are past their retention. It never raises OSError."""
    try:
        paths = paths_under(root)
    except OSError:
        return
    if len(paths) <= KEPT_RECORDS:
        return
    own = sorted(((written, path) for path in paths if (written := _own_write(path))), reverse=True)
    for written, path in own[KEPT_RECORDS:]:
        if time.time() - written > KEPT_SECONDS:
            with contextlib.suppress(OSError, RecordError):
                _delete(Path(path))


def discard(folder: Path) -> None:
    """Deletes the record of what has turned out to be no run, and its address. Raises OSError."""
    for name in (FILE_NAME, address.FILE_NAME):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # bundles stay
        folder.rmdir()


def _own_write(path: str) -> float | None:
    """The file's time, if it begins just as `write` left it and is reached through no link."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) and not os.path.islink(os.path.dirname(path)):
            with open(path, "rb") as file:
                return status.st_mtime if file.read(len(_OWN_START)) == _OWN_START else None
    return None


def _delete(path: Path) -> None:
    """Spares a copy that somebody keeps under another name, and a run that has just been resumed."""
    record = read(path)
    folder = path.parent
    if folder == run_folder(str(folder.parent), record.run_id) and time.time() - record.updated > KEPT_SECONDS:
        for each in (path, *folder.glob(f"{_PARTIAL}*"), *folder.glob(f"{address.FILE_NAME}*")):
            each.unlink()
        folder.rmdir()  # unless it holds bundles
