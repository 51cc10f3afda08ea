"""Reads a rank's stderr back, if that is a file: why torch's watchdog aborted it, and its last lines for a bundle.

The file is opened anew, so nothing stands between the job and its stream.
"""

from __future__ import annotations

import asyncio
import os
import re
import stat
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple

from distobs.host import storage
from distobs.host.log import tolerating
from distobs.model.masking.secrets import mask_text
from distobs.model.text import printable, without_escapes
from distobs.protocol.requests import StderrTail

TAIL_BYTES = 1 << 20  # the ranks of a node may share the file, and each prints its native stack
MAX_REASON = 500  # characters
MAX_LINES = 200  # of the last ones
MAX_LAST_CHARACTERS = 16 << 10
_MASKED_BYTES = 64 << 10  # more than is kept, since a secret is known by its beginning
_ANSWER_SHARE = 0.8  # of the time, so that a file that hangs does not cost the others
_READ_SECONDS = 0.2
_PREFIX = re.compile(r"(?:\[\w+\]:)+ ?")  # of a rank's traceback, and of torchrun's --tee
# With the error, NCCL's own words follow two lines further down.
_REASON = r"^\[rank%d\]:.*watchdog thread terminated with exception: (.*)(?:\nnccl\w+: .*\nLast error:\n(.*))?"


class StderrPlace(NamedTuple):
    path: str
    opened_as: str


class StderrFile:
    """A rank's stderr. The file may be on the file system that the job hangs on, so only threads touch it."""

    def __init__(self, pid: int) -> None:
        self._link = f"/proc/{pid}/fd/2"
        self._path = ""
        self._start: int | None = None  # what lies before is of earlier attempts
        with tolerating("a rank's stderr is not known", OSError):
            self._path = os.readlink(self._link)
        if self._path.startswith("/"):
            threading.Thread(target=self._note_start, name="stderr", daemon=True).start()

    def _note_start(self) -> None:
        with tolerating("a rank's stderr cannot be read", OSError):
            status = os.stat(self._path)
            self._start = status.st_size if stat.S_ISREG(status.st_mode) else None

    def place(self, is_alive: bool) -> StderrPlace:
        """A script may redirect its stderr later on. Through /proc, a file that was deleted can be read too."""
        if is_alive:
            with tolerating("a rank's stderr is not known", OSError):
                return StderrPlace(os.readlink(self._link), self._link)
        return StderrPlace(self._path, self._path)

    def find_watchdogs_reason(self, rank: int, then: Callable[[str], None]) -> None:
        """Calls `then` if there is one: before it returns, unless the file is slow."""
        if self._start is not None:
            reader = threading.Thread(target=self._read, args=(self._start, rank, then), name="stderr", daemon=True)
            reader.start()
            reader.join(_READ_SECONDS)

    def _read(self, start: int, rank: int, then: Callable[[str], None]) -> None:
        with tolerating("a rank's stderr cannot be read", OSError), open(self._path, "rb") as log:
            log.seek(max(start, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = log.read(TAIL_BYTES).decode(errors="replace")
            # A progress bar leaves its line open, so the watchdog's may begin in the middle of one.
            if found := re.search(_REASON % rank, text.replace("[rank", "\n[rank"), re.M):
                then(" ".join(filter(None, found.groups())).strip()[:MAX_REASON])


async def tails(places: dict[int, StderrPlace], known: list[str], timeout: float) -> list[StderrTail]:
    """Reads each file once, however many of the ranks write to it."""
    writers: dict[str, list[int]] = defaultdict(list)
    for rank, place in sorted(places.items()):
        if place.path.startswith("/"):
            writers[place.path].append(rank)

    async def tail(path: str, ranks: list[int]) -> StderrTail | None:
        read = partial(_last_lines, places[ranks[0]], known)
        try:
            text = await storage.call(path, read, timeout * _ANSWER_SHARE)
        except asyncio.TimeoutError:
            text = "[its file system did not answer in time]"
        except OSError as error:
            text = f"[it cannot be read: {error.strerror}]"
        return None if text is None else StderrTail(ranks, printable(mask_text(path, known)), text)

    found = await asyncio.gather(*(tail(path, ranks) for path, ranks in writers.items()))
    return [each for each in found if each]


def _last_lines(place: StderrPlace, known: list[str]) -> str | None:
    """None if it is no regular file. A named pipe or a terminal is never opened: a reader would take the job's text."""
    name = place.opened_as if os.path.exists(place.opened_as) else place.path  # the rank may just have ended
    if not stat.S_ISREG(os.stat(name).st_mode):
        return None
    with open(name, "rb") as file:
        start = max(0, file.seek(0, os.SEEK_END) - _MASKED_BYTES)
        file.seek(start)
        text = without_escapes(file.read(_MASKED_BYTES).decode(errors="replace").replace("\0", ""))
    if start:  # it may begin within a secret
        text = re.sub(r"^\S*", "", text)
    # A progress bar draws its line over and over.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in _masked(text, known).rstrip().split("\n")]
    return printable("\n".join(lines[-MAX_LINES:]))[-MAX_LAST_CHARACTERS:] or "[it is empty]"


def _masked(text: str, known: list[str]) -> str:
    """Also behind torch's prefixes, which would hide a secret that is known by its line's start or the line before."""
    masked = []
    for prefix, lines in groupby(text.split("\n"), key=_prefix_of):
        bare = "\n".join(line.removeprefix(prefix) for line in lines)
        masked += [prefix + line for line in mask_text(bare, known).split("\n")]
    return mask_text("\n".join(masked), known)


def _prefix_of(line: str) -> str:
    found = _PREFIX.match(line)
    return found[0] if found else ""
