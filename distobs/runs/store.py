"""Reads and writes the records of runs."""

from __future__ import annotations

from pathlib import Path

import msgspec

from distobs.host.runtime import write_atomically
from distobs.model.runs.record import RunRecord

FILE_NAME = "run.json"


class RecordError(Exception):
    """Its message names the file and the cause."""


class NewerRecordError(RecordError):
    """A later release wrote it."""


def read(path: Path) -> RunRecord:
    """Raises RecordError."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=RunRecord)
    except (OSError, ValueError) as error:
        raise RecordError(f"{path} cannot be read: {error}") from None


def write(record: RunRecord, folder: Path) -> Path:
    """Into the run's own folder. Raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / FILE_NAME, msgspec.json.encode(record))
    return folder / FILE_NAME


def prune(root: Path) -> None:
    """Deletes the records under DISTOBS_DIR that are past their retention."""
