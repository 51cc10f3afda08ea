"""Reads one log: hands its lines to the readers of each format, and follows whether training goes on."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from distobs.unwatched.logs.clues import MAX_SPEAKERS, ClueStore, Moment, Speaker
from distobs.unwatched.logs.files import JobLog, chunks
from distobs.unwatched.logs.formats.crashes import CrashReader
from distobs.unwatched.logs.formats.exits import TORCHRUN, ExitReader
from distobs.unwatched.logs.formats.introductions import IntroductionReader
from distobs.unwatched.logs.formats.patterns import LogLine
from distobs.unwatched.logs.formats.prefixes import utterances
from distobs.unwatched.logs.formats.ras import RasReader
from distobs.unwatched.logs.formats.slurm import SlurmReader
from distobs.unwatched.logs.formats.tracebacks import HEADER, TracebackReader
from distobs.unwatched.logs.formats.watchdog import WatchdogReader
from distobs.unwatched.logs.scanning import CHUNK_BYTES, LineScanner

RESUMED_AFTER = 3  # advances of training, since a few lines may have been on their way
MAX_RESTARTS = 1000
_STEP = re.compile(
    r"(?:step|iter(?:ation)?|epoch|batch)(?:_idx|_num)?['\"]?[ :=#\[(]{0,12}\d+|loss['\"]?[ :=]{1,3}-?\d[\d.]*", re.I
)
_BAR = re.compile(r"(?<!\d)\d{1,12}/\d{1,12} \[[\d:]{1,12}<")
_FINISHED = re.compile(
    r"\b(?:training|run|job) (?:is |has )?(?:finished|completed?|done)\b(?! with err)|\bfinished training"
    r"|(?:finished|completed) successfully|^\W*(?:all )?(?:done|finished)\W*$|`max_\w+=\d+` reached|'train_runtime'",
    re.I,
)


@dataclass
class LogCourse:
    """What one file shows of the job's course, apart from its clues."""

    log: JobLog
    end: Moment
    finished_at: int = 0  # the last line that says that training is over
    last_progress: str = ""
    sure_restarts: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_RESTARTS))  # the attempts they began
    is_empty: bool = True
    problem: str = ""


class LogReader:
    """Reads one file into the store, in the calling thread."""

    def __init__(self, log: JobLog, start: Moment, store: ClueStore, ras: RasReader) -> None:
        self._course = LogCourse(log, start)
        self._store = store
        self._default = Speaker(log.node, local_rank=log.local_rank)
        self._tracebacks = TracebackReader(store)
        self._exits = ExitReader(store, self._tracebacks.announce)
        self._slurm = SlurmReader(store)
        self._introductions = IntroductionReader(store)
        self._readers = (self._slurm, WatchdogReader(store), CrashReader(store), ras)
        self._line = start.line
        self._attempt = 0
        self._progress = 0
        self._chatter = 0
        self._previous = ""
        self._recent_steps: deque[object] = deque(maxlen=8)
        self._bars_since_clue = 0
        self._ended_at_progress: int | None = None
        self._restart_is_sure = False

    def read(self, small_bytes: int, edge_bytes: int) -> LogCourse:
        course = self._course
        scanner = LineScanner(self._read_line, small_bytes, edge_bytes)
        self._store.meet(self._default)
        scanner.scan(chunks(course.log, CHUNK_BYTES))
        self._tracebacks.finish()
        course.problem = scanner.damage
        course.end = self._moment("")
        return course

    def _moment(self, time: str) -> Moment:
        return Moment(self._course.end.file, self._line, self._attempt, self._progress, self._chatter, time)

    def _read_line(self, raw: str) -> bool:
        told = False
        for speaker, text, time, is_repeated in utterances(raw, self._default):
            if not text or text.isspace():
                continue
            self._line += 1
            self._course.is_empty = False
            self._store.meet(speaker)
            self._store.is_deduplicated |= is_repeated
            line = LogLine(speaker, text, self._moment(time))
            if self._read_clue(line):
                told = True
                self._bars_since_clue = 0
                self._note_end()
            else:
                self._chatter += 1
                self._introductions.read(line)
                self._note_progress(text, speaker.rank)
            if "<" not in text or not _BAR.search(text):
                self._previous = text
        return told

    def _read_clue(self, line: LogLine) -> bool:
        # A launcher's report may be a traceback's first or last line as well.
        is_exit = self._exits.read(line)
        if is_exit and HEADER not in line.text and "Exception" not in line.text:
            return True
        if line.text.lstrip().startswith(("frame #", "Exception raised from ")):
            return True
        is_raised = "DistBackendError: " in line.text and "what():" not in line.text
        if not is_raised and any(reader.read(line) for reader in self._readers):
            return True
        return self._tracebacks.read(line, self._previous) or is_exit

    def _note_end(self) -> None:
        """torchrun prints its summary only when it gives up. What follows that may be another node's log."""
        if self._exits.last_report or self._slurm.may_start_again:
            self._ended_at_progress = self._progress
            self._restart_is_sure = self._slurm.may_start_again or self._exits.last_report == TORCHRUN
            self._exits.last_report = ""
            self._slurm.may_start_again = False

    def _note_progress(self, text: str, rank: int | None) -> None:
        shown = text[:400]
        if len(text) < 200 and _FINISHED.search(text):
            self._course.finished_at = self._line
        bar = _BAR.search(shown) if "<" in shown else None
        step = bar[0].partition(" ")[0] if bar else _STEP.findall(shown)
        if step and not bar and rank is not None and len(self._store.last_steps) < MAX_SPEAKERS:
            self._store.last_steps[rank] = self._line
        if not step or step in self._recent_steps:
            return
        self._recent_steps.append(step)
        self._course.last_progress = text.strip()
        if bar:
            self._bars_since_clue += 1
            if self._bars_since_clue == 1:  # a bar is drawn once more as its process ends
                return
        self._progress += 1
        if self._ended_at_progress is not None and self._progress - self._ended_at_progress >= RESUMED_AFTER:
            self._attempt += 1
            self._ended_at_progress = None
            if self._restart_is_sure:
                self._course.sure_restarts.append(self._attempt)
