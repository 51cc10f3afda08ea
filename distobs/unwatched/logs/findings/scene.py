"""One attempt's clues, sorted out: which errors have ended a process, and whose they are."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from typing import TypeVar

from distobs.diagnosis.analysis.endings import ASKED_TO_END
from distobs.model.masking.secrets import mask_text
from distobs.unwatched.logs.clues import (
    Blame,
    Clue,
    ClueStore,
    DumpedStack,
    GroupStatus,
    Printed,
    ProcessExit,
    Raised,
    Statement,
    Topic,
    WatchdogTimeout,
)
from distobs.unwatched.logs.formats.exits import TORCHRUN, TORCHRUN_SUMMARY
from distobs.unwatched.logs.formats.slurm import SRUN
from distobs.unwatched.logs.formats.watchdog import DEFAULT_GROUP
from distobs.unwatched.logs.identities import Identities
from distobs.unwatched.logs.reading import LogCourse

STEPS_OF_A_LIVING_JOB = 3  # a few may have been on their way when a rank died
# Python writes out its buffered standard output as it exits, so many old steps may follow a fatal traceback.
MOST_BUFFERED_STEPS = 600
FEWEST_BUFFERED_STEPS = 30  # fewer before a traceback show that the output is not buffered
CHATTER_OF_A_LIVING_PROCESS = 10  # lines
OF_VICTIMS = (Blame.TIMED_OUT, Blame.LOST_PEER)
_SCHEDULERS_OWN = ("TIME LIMIT", "PREEMPTION", "JOB REQUEUE")
Sort = TypeVar("Sort", bound=Clue)


class Scene:
    """What the findings are drawn from. Every list is in the order of the logs."""

    def __init__(self, clues: list[Clue], who: Identities, courses: list[LogCourse], store: ClueStore) -> None:
        self.is_deduplicated = store.is_deduplicated
        self._last_steps = store.last_steps
        self.who = who
        self.courses = courses
        for clue in clues:
            clue.rank = who.rank_of(clue.speaker)
        self._clues = _before_the_scheduler_ended_it(clues)
        self._statements: dict[Topic, list[Statement]] = defaultdict(list)
        for statement in self._all(Statement):
            self._statements[statement.topic].append(statement)
        self.stacks = self._all(DumpedStack)
        self.exits = _without_repeats(self._all(ProcessExit))
        self.statuses = self._all(GroupStatus)
        self.timeouts = self._all(WatchdogTimeout)
        self._number_the_watchdogs()
        self._signalled = {each.speaker.pid for each in self.said(Topic.SIGNALLED)}
        terminated = [each for each in self.exits if each.signal in ASKED_TO_END]
        has_victims = any(each.blame in OF_VICTIMS for each in self._all(Raised))
        self._all_got_signals = len(terminated) > 1 and not self._signalled and not has_victims
        self._has_failed = bool(self.exits or self.timeouts or has_victims)
        ends = [*self.said(Topic.CANCELLED), *self.said(Topic.TORN_DOWN), *self.said(Topic.NODE_FAILURE)]
        self._first_end = {each.at.file: each.at.line for each in sorted(ends, key=lambda each: -each.at.line)}
        self._reports = sorted([*self._all(ProcessExit), *ends], key=lambda each: each.at.line)
        self._report_lines = [each.at.line for each in self._reports]
        self._finished_files = {each.end.file for each in courses if each.finished_at}
        self.errors: list[Raised] = []
        self.outlived: list[Raised] = []
        self.confirmed: set[int] = set()  # the lines of errors that an exit status shows to have been fatal
        self._sort_errors()

    def _all(self, sort: type[Sort]) -> list[Sort]:
        return [clue for clue in self._clues if isinstance(clue, sort)]

    def said(self, topic: Topic) -> list[Statement]:
        return self._statements[topic]

    def with_blame(self, *blames: Blame) -> list[Raised]:
        return [each for each in self.errors if each.blame in blames]

    def _number_the_watchdogs(self) -> None:
        """Their own numbers count within a group. Those are global only in the default group."""
        has_prefixes = any(each.speaker.rank is not None for each in self.timeouts)
        watched: list[WatchdogTimeout | GroupStatus] = [*self.timeouts, *self.statuses]
        for each in watched:
            if each.rank is None and (each.group == DEFAULT_GROUP or (each.group is None and not has_prefixes)):
                each.rank = each.group_rank
        named = {(each.seq, each.group_rank) for each in self.timeouts if each.rank is not None}
        self.timeouts = [
            each for each in self.timeouts if each.rank is not None or (each.seq, each.group_rank) not in named
        ]

    def was_told_to_end(self, ended: ProcessExit) -> bool:
        """By its launcher or the scheduler, which send SIGTERM first and SIGKILL later."""
        if ended.out_of_memory:
            return False
        if ended.speaker.pid is not None and ended.speaker.pid in self._signalled:
            return True
        is_after_the_end = ended.at.line > self._first_end.get(ended.at.file, ended.at.line)
        if ended.signal not in ASKED_TO_END:
            return ended.signal == "SIGKILL" and is_after_the_end
        is_singled_out = ended.is_first and ended.told_by in (TORCHRUN, TORCHRUN_SUMMARY) and not self._all_got_signals
        return is_after_the_end or not is_singled_out

    def progress_after(self, clue: Clue) -> int:
        """Up to the next report of a process's end: what follows that is another attempt's, or another node's."""
        place = bisect_right(self._report_lines, clue.at.line)
        following = self._reports[place : place + 1]
        end = following[0].at if following and following[0].at.file == clue.at.file else self.courses[clue.at.file].end
        return end.progress - clue.at.progress

    def _sort_errors(self) -> None:
        raised = self._all(Raised)
        spoken = [*self.timeouts, *self.statuses, *(each for each in raised if each.printed is not Printed.ASIDE)]
        last_heard = {each.rank: each.at.line for each in sorted(spoken, key=lambda each: each.at.line)}
        last_heard[None] = max((each.at.line for each in raised if _may_be_a_workers(each)), default=0)
        with_status = {each.rank for each in self.exits if each.code and not self.was_told_to_end(each)}
        has_unexplained_status = bool(with_status - {each.rank for each in raised if each.rank is not None})
        signalled = {each.rank for each in self.exits if each.signal}
        for each in raised:
            is_last = each.at.line == last_heard.get(each.rank)
            if each.rank is None:
                has_status = has_unexplained_status and _may_be_a_workers(each)
                lived_on = False
            else:
                has_status = each.rank in with_status and is_last
                lived_on = not is_last or each.rank in signalled or self._last_steps.get(each.rank, 0) > each.at.line
            is_uncaught = each.printed in (Printed.FATAL, Printed.FROM_THE_TOP) and not each.is_excused
            most_steps = MOST_BUFFERED_STEPS if is_uncaught and is_last else STEPS_OF_A_LIVING_JOB
            if has_status and self.progress_after(each) < most_steps:
                self.confirmed.add(each.at.line)
                self.errors.append(each)
            elif self._was_outlived(each, lived_on):
                self.outlived.append(each)
            else:
                self.errors.append(each)

    def _was_outlived(self, raised: Raised, lived_on: bool) -> bool:
        """For an error that no exit status bears out."""
        if raised.printed is Printed.ASIDE:
            return True
        if raised.is_native or raised.of_launcher:
            return False
        course = self.courses[raised.at.file]
        has_finished = course.finished_at > raised.at.line
        progress = self.progress_after(raised)
        others_failed = self._has_failed and (raised.blame not in OF_VICTIMS or bool(self.exits))
        if raised.printed is Printed.FATAL:
            if has_finished and not others_failed:
                return True
            is_unbuffered = 0 < raised.at.progress < FEWEST_BUFFERED_STEPS
            looks_caught = not others_failed and (raised.is_excused or is_unbuffered or not raised.begins_at_top)
            return progress >= (STEPS_OF_A_LIVING_JOB if lived_on or looks_caught else MOST_BUFFERED_STEPS)
        if raised.printed is Printed.FROM_THE_TOP:
            return has_finished or progress >= (1 if raised.is_excused else 2)
        talks_on = course.end.chatter - raised.at.chatter > CHATTER_OF_A_LIVING_PROCESS
        seems_harmless = raised.is_excused or talks_on or self._finished_elsewhere(raised)
        return has_finished or progress >= 1 or (seems_harmless and not others_failed)

    def _finished_elsewhere(self, raised: Raised) -> bool:
        """A job's standard output may be another file than its errors."""
        return any(file != raised.at.file for file in self._finished_files)

    def is_fatal(self, raised: Raised) -> bool:
        return raised.printed in (Printed.FATAL, Printed.FROM_THE_TOP) or raised.at.line in self.confirmed

    def host_of(self, clue: Clue) -> str:
        if isinstance(clue, ProcessExit) and clue.host:
            return clue.host
        known = self.who.hosts_of([] if clue.rank is None else [clue.rank])
        return known[0] if known else self.who.node_host(clue.speaker)

    def file_of(self, clue: Clue) -> str:
        return self.courses[clue.at.file].log.name


def _may_be_a_workers(raised: Raised) -> bool:
    is_candidate = raised.rank is None and not raised.of_launcher and not raised.is_native
    return is_candidate and raised.blame is not Blame.ECHO and raised.printed is not Printed.ASIDE


def _before_the_scheduler_ended_it(clues: list[Clue]) -> list[Clue]:
    """What a job prints once its time is up, or it is preempted, comes of that."""
    ended_at: dict[int, int] = {}
    for clue in clues:
        if isinstance(clue, Statement) and clue.topic is Topic.CANCELLED and clue.detail in _SCHEDULERS_OWN:
            ended_at.setdefault(clue.at.file, clue.at.line)
    return [clue for clue in clues if clue.at.line <= ended_at.get(clue.at.file, clue.at.line)]


def _without_repeats(exits: list[ProcessExit]) -> list[ProcessExit]:
    """torchrun reports its first failure twice, and says more the second time."""
    summarised = {(each.speaker.pid, each.speaker.local_rank) for each in exits if each.told_by == TORCHRUN_SUMMARY}
    kept = [
        each
        for each in exits
        if each.told_by != TORCHRUN or (each.speaker.pid, each.speaker.local_rank) not in summarised
    ]
    # A launcher that has reported a failure then exits with 1 itself.
    has_report = any(each.told_by != SRUN for each in kept)
    return [each for each in kept if not (each.told_by == SRUN and each.rank is None and each.code and has_report)]


def quoted(text: str, most: int = 300) -> str:
    """A log's text, for a finding: one line, masked before it is cut."""
    line = " ".join(mask_text(text).split())
    return line if len(line) <= most else f"{line[:most]}..."
