"""Writes the agent's log to the file that `DISTOBS_LOG` names, which other agents may be writing too."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import platform
import queue
import re
import socket
import stat
import sys
import threading
import time
import traceback
from datetime import datetime, timezone

from distobs import __version__
from distobs.config import Settings
from distobs.host.log import log
from distobs.model.masking import secrets
from distobs.model.text import printable

MAX_FILE_BYTES = 10 << 20  # then it becomes FILE.1
MAX_ENTRY_LENGTH = 16_000
MAX_QUEUED = 1000
REPEAT_SECONDS = 60.0
_MAX_KINDS_COUNTED = 1000
_OWN_BEGINNING = re.compile(rb"\d{4}-\S+ distobs\[")


class LogFile(logging.Handler):
    """Queues entries from any thread. Only its own touches the file, or a traceback's source files: either may hang."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.trouble = ""  # why the last entry was not written
        self._writer = f"distobs[{socket.gethostname()}:{os.getpid()}]"
        self._queue: queue.Queue[tuple[logging.LogRecord, str]] = queue.Queue(MAX_QUEUED)
        self._repeats: dict[object, tuple[float, int]] = {}  # when each was last written, and how often it came since
        self._dropped = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        kind = _kind_of(record)
        now = time.monotonic()
        written_at, repeats = self._repeats.get(kind, (-REPEAT_SECONDS, 0))
        if now - written_at < REPEAT_SECONDS:
            self._repeats[kind] = (written_at, repeats + 1)
            return
        note = f" [repeats since it was last written: {repeats}]" if repeats else ""
        if self._dropped:
            note += f" [entries dropped before this one: {self._dropped}]"
        try:
            self._queue.put_nowait((record, note))
        except queue.Full:
            self._dropped += 1
            return
        if len(self._repeats) >= _MAX_KINDS_COUNTED:
            self._repeats.clear()
        self._repeats[kind] = (now, 0)
        self._dropped = 0

    def drain(self, timeout: float) -> None:
        """Blocks until all is written, or for that long."""
        with self._queue.all_tasks_done:
            self._queue.all_tasks_done.wait_for(lambda: not self._queue.unfinished_tasks, timeout)

    def _write_forever(self) -> None:
        while True:
            try:
                append(self.path, self._entry(*self._queue.get()))
                self.trouble = ""
            except Exception as error:
                self.trouble = getattr(error, "strerror", None) or str(error)
            self._queue.task_done()

    def _entry(self, record: logging.LogRecord, note: str) -> bytes:
        """Its further lines are indented, so that no text of the job can pass for an entry."""
        text = record.getMessage() + note
        if record.exc_info and record.exc_info[1]:
            text += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
        text = secrets.mask_text(text)
        if len(text) > MAX_ENTRY_LENGTH:
            text = f"{text[: MAX_ENTRY_LENGTH // 2]}\n[...]\n{text[-MAX_ENTRY_LENGTH // 2 :]}"
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        body = printable(text).rstrip().replace("\n", "\n    ")
        return f"{moment} {self._writer} {record.levelname} {body}\n".encode()


def _kind_of(record: logging.LogRecord) -> object:
    """Equal for the same message about an exception of the same type from the same lines."""
    error = record.exc_info[1] if record.exc_info else None
    lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__)) if error else ()
    return hash((str(record.msg), repr(record.args), type(error), lines))


def append(path: str, entry: bytes) -> None:
    """Opens the file anew each time, since another agent may have moved it aside. Raises OSError."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode) or _lock_and_rotate(descriptor, path, len(entry)):
                os.write(descriptor, entry)
                return
        finally:
            os.close(descriptor)


def _lock_and_rotate(descriptor: int, path: str, size: int) -> bool:
    """Locks the file, and moves it aside if `size` more bytes do not fit. False if it must be opened again."""
    with contextlib.suppress(OSError):  # some shared file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    status = os.fstat(descriptor)
    try:
        if not os.path.samestat(status, os.stat(path)):
            return False
    except FileNotFoundError:
        return False
    if status.st_size == 0:
        return True
    if not _OWN_BEGINNING.match(os.pread(descriptor, 64, 0)):
        raise OSError("it holds something other than a log of distobs")
    if status.st_size + size <= MAX_FILE_BYTES:
        return True
    target = os.path.realpath(path)
    os.replace(target, f"{target}.1")
    return False


def start(settings: Settings, role: str) -> LogFile | None:
    """Sends this process's log, its libraries' warnings and its threads' deaths to the file, if there is one."""
    secrets.remember([*secrets.secret_values(os.environ), settings.token or "", settings.webhook or ""])
    secrets.remember([settings.webhook_key or ""])
    if settings.log is None:
        return None
    file = LogFile(settings.log)
    log.setLevel(logging.INFO)
    log.addHandler(file)
    logging.getLogger().addHandler(file)
    threading.excepthook = lambda death: log.error("a thread has died", exc_info=death.exc_value)
    sys.unraisablehook = lambda ignored: log.error("Python has ignored an exception", exc_info=ignored.exc_value)
    python = f"Python {platform.python_version()} ({sys.executable})"
    log.info("%s of distobs %s starts, on %s and Linux %s", role, __version__, python, platform.release())
    return file
