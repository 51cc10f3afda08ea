"""What srun and slurmstepd say about a job and its tasks."""

from __future__ import annotations

import contextlib
import re

from distobs.model.ranks import MAX_WORLD_SIZE, parse_ranks
from distobs.unwatched.logs.clues import ClueStore, ProcessExit, Speaker, Topic
from distobs.unwatched.logs.formats.exits import SIGNAL_TEXTS, ExitStatus, exit_status
from distobs.unwatched.logs.formats.patterns import LogLine, PatternReader, on

SRUN = "srun"
MAX_TASKS_PER_NODE = 256
_REASONS = {
    "TIME LIMIT": "Slurm ended it at its time limit",
    "PREEMPTION": "Slurm preempted it",
    "JOB REQUEUE": "Slurm requeued it",
}
_STEPD_HOST = re.compile(r"slurmstepd-([\w.-]{1,253}):", re.ASCII)


class SlurmReader(PatternReader):
    """Also tells its caller when the job has been stopped in a way after which Slurm may start it again."""

    def __init__(self, store: ClueStore) -> None:
        super().__init__(store)
        self.may_start_again = False  # the caller clears it

    @on(" CANCELLED AT ", r"\*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT ([\w:.-]{1,40})(?: DUE TO ([A-Z ]*[A-Z]))?")
    def _cancelled(self, line: LogLine, found: re.Match[str]) -> None:
        reason = found[3] or ""
        if reason == "NODE FAILURE":  # the node in this message is the one that writes it
            self._state(line, Topic.NODE_FAILURE)
        elif reason in _REASONS:
            self._state(line, Topic.CANCELLED, f"{_REASONS[reason]}, at {found[2]}", reason)
        elif found[1] == "JOB" and reason != "TASK FAILURE":
            self._state(line, Topic.CANCELLED, f"Slurm was told to cancel it, at {found[2]}", "scancel")
        else:
            self._state(line, Topic.TORN_DOWN, f"Slurm cancelled its step, at {found[2]}")
        self.may_start_again = reason in (*_REASONS, "NODE FAILURE")

    @on("srun: ", r"srun: (?:Terminating (?:StepId|job step)|Job step aborted|[Ff]orce Terminated|forcing job term)")
    def _terminating(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.TORN_DOWN, detail=SRUN)

    @on("Node failure on ", r"error: Node failure on ([\w.,\[\]-]{1,253})")
    def _node_failure(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.NODE_FAILURE, detail=found[1])

    @on("kill event", r"Detected \d+ oom[_-]kill event\S* in \S*\w")
    @on("xceeded ", r"error: (?:Exceeded (?:job|step) memory limit|Job \d+ exceeded memory limit)")
    def _oom_kill(self, line: LogLine, found: re.Match[str]) -> None:
        host = _STEPD_HOST.search(line.text)
        about = line.speaker.node._replace(host=host[1]) if host else line.speaker.node
        self._state(line._replace(speaker=about), Topic.OOM_KILL, found[0])

    @on("srun: error: ", r"srun: error: ([\w.,\[\]-]{1,253}): tasks? ([\d,-]{1,400}): (.+)")
    def _tasks_ended(self, line: LogLine, found: re.Match[str]) -> None:
        how = found[3].removesuffix(" (core dumped)")
        out_of_memory = how == "Out Of Memory"
        status = ExitStatus(None, SIGNAL_TEXTS.get(how))
        if code := re.match(r"Exited with exit code (\d{1,3})", how, re.ASCII):
            status = exit_status(int(code[1]))
        with contextlib.suppress(ValueError):
            ends = [int(each) for each in re.split(r"[,-]", found[2])]
            if max(ends) - min(ends) > MAX_TASKS_PER_NODE * len(ends) and "-" in found[2]:
                return
            for task in parse_ranks(found[2], MAX_WORLD_SIZE)[:MAX_TASKS_PER_NODE]:
                about = Speaker(line.speaker.source, task=task)
                self._store.meet(about)
                self._store.add(ProcessExit(about, line.at, SRUN, *status, found[1], out_of_memory=out_of_memory))
