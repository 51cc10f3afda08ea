"""Tells the attempts of a job that was started again from the logs of several nodes that follow each other."""

from __future__ import annotations

from collections import defaultdict

from distobs.unwatched.logs.clues import Clue, ProcessExit
from distobs.unwatched.logs.formats.exits import TORCHRUN_SUMMARY
from distobs.unwatched.logs.reading import LogCourse


def split(clues: list[Clue], courses: list[LogCourse]) -> list[list[Clue]]:
    """The clues of each attempt, the last attempt last. It may have none."""
    stretches: list[dict[int, list[Clue]]] = [defaultdict(list) for _ in courses]
    for clue in clues:
        stretches[clue.at.file][clue.at.attempt].append(clue)
    by_file = [_attempts_of(own, course) for own, course in zip(stretches, courses, strict=True)]
    attempts: list[list[Clue]] = [[] for _ in range(max(map(len, by_file)))]
    for own in by_file:
        for back, attempt in enumerate(reversed(own), 1):
            attempts[-back] += attempt
    return attempts


def _attempts_of(stretches: dict[int, list[Clue]], course: LogCourse) -> list[list[Clue]]:
    """After torchrun's summary, it takes a rank that dies again, or a job that finishes, to show a restart."""
    attempts: list[list[Clue]] = []
    dead: set[int | None] = set()
    sure = set(course.sure_restarts)
    for number in sorted({*stretches, course.end.attempt}):
        clues = stretches.get(number, [])
        ended = {
            each.speaker.rank for each in clues if isinstance(each, ProcessExit) and each.told_by == TORCHRUN_SUMMARY
        }
        last_line = attempts[-1][-1].at.line if attempts and attempts[-1] else 0
        has_finished = number == course.end.attempt and not ended and course.finished_at > last_line
        if not attempts or number in sure or has_finished or not dead.isdisjoint(ended):
            attempts.append([])
            dead = set()
        attempts[-1] += clues
        dead |= ended
    return attempts
