"""A verdict from a job's text logs. Imports no torch, and runs in the calling thread.

`scanning` picks the lines, `formats` turns them into clues, `identities` gives those their ranks, and `findings` weighs
them.
"""

from __future__ import annotations

from collections.abc import Sequence

from distobs.unwatched.logs.clues import ClueStore, Moment
from distobs.unwatched.logs.files import STANDARD_INPUT, LogError, choose, is_log
from distobs.unwatched.logs.formats.ras import RasReader
from distobs.unwatched.logs.reading import LogCourse, LogReader
from distobs.unwatched.logs.verdict import LogVerdict, judge

__all__ = ["STANDARD_INPUT", "LogError", "LogVerdict", "examine", "is_log"]

# Several logs share both of these, but each has the least.
SMALL_BYTES = 4 << 20  # up to this, every line is read
EDGE_BYTES = 48 << 10  # of each end of a larger log
LEAST_BYTES = 4 << 10


def examine(targets: Sequence[str]) -> LogVerdict:
    """Of files, folders and standard input, all taken to be of one job."""
    files, notes = choose(targets)
    store = ClueStore()
    ras = RasReader()
    courses: list[LogCourse] = []
    shares = [max(LEAST_BYTES, each // max(1, len(files))) for each in (SMALL_BYTES, EDGE_BYTES)]
    for number, log in enumerate(files):
        start = Moment(number, courses[-1].end.line if courses else 0, 0, 0, 0)
        courses.append(LogReader(log, start, store, ras).read(*shares))
    if not courses:
        raise LogError(f"there is no text log at {' or '.join(targets[:3])}")
    if all(each.is_empty for each in courses):
        name = courses[0].log.name
        raise LogError(f"{name} cannot be read: {courses[0].problem}" if courses[0].problem else f"{name} is empty")
    verdict = judge(store, courses, ras.reports, targets)
    verdict.notes += notes
    return verdict
