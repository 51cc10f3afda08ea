"""Finds the logs among what the user has named, and opens each as UTF-8."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from distobs.model.text import first_few, plural

STANDARD_INPUT = "-"
MAX_DEPTH = 5
MAX_ENTRIES = 200_000
MAX_ERROR_FILE_BYTES = 1 << 20
SAME_RUN_SECONDS = 3600  # the nodes of one job end within their timeouts of each other
DAMAGE = (OSError, EOFError, zlib.error, UnicodeError)
_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 4096
_LOG_NAME = re.compile(
    r"(\.(log|out|err|txt|stdout|stderr|[oe]\d+)|^(std(out|err)|log|output)[^.]*)([.-]\d+)*(\.gz)?$", re.I
)
_NAMED_RANK = re.compile(r"(?<!local)(?<!local[_-])(?<!node)(?<!node[_-])rank[_=.-]?(\d{1,6})(?!\d)", re.I)
_TORCHRUN_FILE = re.compile(r"(?P<run>.*)/attempt_(?P<attempt>\d{1,6})/(?P<local_rank>\d{1,4})/[^/]+")
_SLURM_FILE = re.compile(r"slurm[-_](\d{1,12})")
_CONTROL_BYTES = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class LogError(Exception):
    """The logs cannot be examined. The message is for the user."""


@dataclass(frozen=True)
class JobLog:
    path: Path | None  # None for standard input
    name: str  # as it is shown
    node: str  # equal for the files of one torchrun
    attempt: int | None = None  # this and the next come from torchrun's --log-dir layout
    local_rank: int | None = None
    rank: int | None = None  # by its name
    number: int | None = None  # the last in its name, which may be a rank


class Chosen(NamedTuple):
    files: list[JobLog]
    notes: list[str]


def is_log(path: Path) -> bool:
    """Whether it holds text, or is a pipe, which cannot be looked at twice."""
    if not path.is_file():
        return path.is_fifo()
    with contextlib.suppress(*DAMAGE), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(_GZIP):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        is_document = ".json" in path.suffixes and path.name != "error.json" and b'"nccl_version"' not in head
        return _is_text(head) and not is_document and (bool(head) or not path.stat().st_size)
    return False


def _is_text(head: bytes) -> bool:
    return len(_CONTROL_BYTES.findall(head)) <= len(head) // 32


def choose(targets: Sequence[str]) -> Chosen:
    """Every file that is named, and of each folder the logs of its newest job."""
    files: list[JobLog] = []
    notes: list[str] = []
    for target in dict.fromkeys(targets):
        path = Path(target)
        if target == STANDARD_INPUT:
            files.append(JobLog(None, "standard input", target))
        elif path.is_dir():
            found = [_described(each, str(each.relative_to(path))) for each in _logs_under(path)]
            newest = _of_newest_job(found)
            files += newest
            if others := sorted({file.name for file in found} - {file.name for file in newest}):
                notes.append(
                    f"Left out as of earlier jobs or attempts: {plural(len(others), 'file')} "
                    f"({first_few(others, 3)}). Name a file or its folder to read it."
                )
        elif not path.exists():
            raise LogError(f"{target} does not exist")
        elif not os.access(path, os.R_OK):
            raise LogError(f"{target} cannot be read: permission denied")
        elif is_log(path):
            files.append(_described(path, target))
        else:
            notes.append(f"{target} is no text log, and was skipped.")
    return Chosen(files, notes)


def _logs_under(root: Path) -> Iterator[Path]:
    entries = 0
    for folder, folders, names in os.walk(root):
        deeper = len(Path(folder).parts) - len(root.parts) < MAX_DEPTH
        folders[:] = sorted(name for name in folders if deeper and not name.startswith("."))
        entries += len(names) + 1
        if entries > MAX_ENTRIES:
            raise LogError(f"{root} holds more than {MAX_ENTRIES:,} files; name the logs, or their folder")
        for name in sorted(names):
            path = Path(folder, name)
            is_wanted = _LOG_NAME.search(name) or name == "error.json" or ("." not in name and _NAMED_RANK.search(name))
            if is_wanted and not name.startswith(".") and path.is_file() and is_log(path):
                yield path


def _described(path: Path, name: str) -> JobLog:
    if layout := _TORCHRUN_FILE.fullmatch(str(path.absolute())):
        return JobLog(path, name, layout["run"], int(layout["attempt"]), int(layout["local_rank"]))
    named = _NAMED_RANK.search(path.name) or _NAMED_RANK.fullmatch(path.parent.name)
    numbers = re.findall(r"(?<![0-9])[0-9]{1,6}(?![0-9])", path.name)
    return JobLog(
        path, name, str(path), rank=int(named[1]) if named else None, number=int(numbers[-1]) if numbers else None
    )


def _of_newest_job(files: list[JobLog]) -> list[JobLog]:
    slurm_jobs = {file: int(job[1]) for file in files if file.path and (job := _SLURM_FILE.match(file.path.name))}
    written: dict[str, float] = {}
    last_attempt: dict[str, int] = {}
    for file in files:
        if file.path and file.attempt is not None:
            written[file.node] = max(written.get(file.node, 0.0), file.path.stat().st_mtime)
            last_attempt[file.node] = max(last_attempt.get(file.node, 0), file.attempt)
    newest_job = max(slurm_jobs.values(), default=0)
    newest_run = max(written, key=written.__getitem__, default="")

    def is_newest(file: JobLog) -> bool:
        if file.attempt is None:
            return slurm_jobs.get(file, newest_job) == newest_job
        is_recent = written[newest_run] - written[file.node] <= SAME_RUN_SECONDS
        return file.attempt == last_attempt[file.node] and is_recent and _run_id(file.node) == _run_id(newest_run)

    return list(filter(is_newest, files))


def _run_id(folder: str) -> str:
    """torchrun names the folder by the run's id, an underscore and eight random characters."""
    return re.sub(r"_\w{8}$", "", os.path.basename(folder)) if re.search(r"_\w{8}$", folder) else ""


def chunks(log: JobLog, size: int) -> Generator[bytes, None, None]:
    """Its text as UTF-8, in pieces of about that size. Raises one of DAMAGE."""
    with log.path.open("rb") if log.path else io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer)) as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        if log.path and log.path.name == "error.json":
            yield _recorded_traceback(file.read(MAX_ERROR_FILE_BYTES)).encode(errors="replace")
            return
        head = file.read1(_HEAD_BYTES)
        if not _is_text(head):
            raise UnicodeError("it is not text")
        # `read` would lose what a gzip file has given before its damage.
        pieces = itertools.chain([head], iter(partial(file.read1, size), b""))
        encoding = json.detect_encoding(head[:4].lstrip(b"\0"))
        if encoding.startswith("utf-8"):
            yield from pieces
        else:
            yield from map(str.encode, codecs.iterdecode(pieces, encoding, "replace"))


def _recorded_traceback(content: bytes) -> str:
    """What torch's `@record` has written down, which may be all that a --log-dir holds."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(content)["message"]["extraInfo"]["py_callstack"])
    return ""
