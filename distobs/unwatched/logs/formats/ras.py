"""Reports of NCCL's RAS, as `ncclras` prints them in text and in JSON."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from distobs.unwatched.logs.formats.patterns import LogLine

MAX_ENTRIES = 50_000  # ranks, processes and counts of one report
_MAX_STRAY_LINES = 30
_TEXT = re.compile(
    r"""(?x) [ ]* (?:
      (?:\d+[ ]+){2} (?:\d+[ ]+\d+[ ]+)? (?P<gpus>\d{1,6}) $
    | (?P<group>\d{1,6}) [ ]+ \d+ [ ]+ \d+ [ ]+ [\d-]+ [ ]+ (?P<size>\d{1,6}) [ ]+ \d+ [ ]+ [A-Z]+
    | (?:\#(?P<of_group>\d{1,6})-\d+[ ]\((?P<hash>\w{1,32})\)[ ])? (?P<section>MISMATCH|INCOMPLETE|DEAD|ERROR|TIMEOUT) $
    | Communicator[ ]ranks[ ]have[ ]different[ ] (?:status | (?P<op>\w{1,32})[ ]operation[ ]counts)
    | (?:(?P<many>\d{1,6})[ ]ranks | Rank[ ](?P<rank>\d{1,6})\b) [ ]?
      (?: ha(?:ve|s)[ ](?:launched[ ]up[ ]to[ ]operation[ ](?P<count>\d{1,18}) | (?P<none>not[ ]launched)[\w ]* )
        | (?:ha(?:ve|s)[ ]status | reported)[ ](?P<state>[\w ]{0,79}\w) )?
      (?:[ ]?--[ ]GPU[ ].{1,40}?[ ]managed[ ]by[ ]process[ ](?P<pid>\d{1,9})[ ]on[ ]node[ ](?P<host>\S{1,253}))?
    | Process[ ](?P<lone_pid>\d{1,9})[ ]on[ ]node[ ](?P<lone_host>\S{1,253})[ ]managing
    )""",
    re.ASCII,
)
_JSON = re.compile(r' *"(\w{1,32})": "?([\w.:-]{0,253})', re.ASCII)
_JSON_OPS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
_RESULTS = {"1": "Unhandled CUDA error", "2": "System error", "3": "Internal error", "6": "Remote process error"}
_NO_ERROR = ("0", "7")  # success, and in progress


class RasMember(NamedTuple):
    rank: int | None  # within its communicator
    host: str
    pid: int | None


@dataclass
class RasCohort:
    """Ranks that share a count or a state. A text report lists them only if they are few."""

    size: int = 0
    members: list[RasMember] = field(default_factory=list)


@dataclass
class Communicator:
    size: int = 0
    counts: dict[str, dict[int, RasCohort]] = field(default_factory=dict)  # by operation and count
    states: dict[str, RasCohort] = field(default_factory=dict)
    errors: dict[str, RasCohort] = field(default_factory=dict)
    missing: list[RasMember] = field(default_factory=list)


@dataclass
class RasReport:
    gpus: int = 0
    communicators: dict[str, Communicator] = field(default_factory=dict)
    dead: list[RasMember] = field(default_factory=list)
    silent: list[RasMember] = field(default_factory=list)
    is_whole: bool = False


class RasReader:
    """Keeps the last two reports of all files: only counts that stay the same prove a hang."""

    def __init__(self) -> None:
        self.reports: list[RasReport] = []
        self._stray_lines = _MAX_STRAY_LINES
        self._entries = 0
        self._sizes: dict[str, int] = {}  # of the communicators of each group in the report's table
        self._section = ""
        self._communicator = Communicator()
        self._op = ""
        self._cohort = RasCohort()
        self._member = RasMember(None, "", None)

    def read(self, line: LogLine) -> bool:
        text = line.text.strip()
        is_excerpt = self._stray_lines >= _MAX_STRAY_LINES and text.startswith("#") and _TEXT.fullmatch(text)
        if text == "Job summary" or text.startswith('"nccl_version": "') or is_excerpt:
            self.reports = [*self.reports[-1:], RasReport()]
            self._stray_lines = 0
            self._entries = 0
            self._sizes = {}
        if self._stray_lines >= _MAX_STRAY_LINES or self._entries >= MAX_ENTRIES:
            return False
        report = self.reports[-1]
        report.is_whole = report.is_whole or text == "Warnings" or text.startswith('"timeouts_count"')
        if found := _JSON.match(text):
            self._read_json(report, found[1], found[2])
        elif found := _TEXT.match(text):
            self._entries += 1
            self._read_text(report, found)
        else:
            self._stray_lines += 1
            return False
        self._stray_lines = 0
        return True

    def _read_text(self, report: RasReport, found: re.Match[str]) -> None:
        if found["gpus"] and not self._sizes:
            report.gpus = int(found["gpus"])
        elif found["group"]:
            self._sizes[found["group"]] = int(found["size"])
        elif found["section"]:
            self._section = found["section"]
            self._cohort = RasCohort()
            if found["hash"]:
                size = self._sizes.get(found["of_group"], 0)
                self._communicator = report.communicators.setdefault(found["hash"], Communicator(size))
        elif found["lone_pid"]:
            listed = report.dead if self._section == "DEAD" else report.silent
            listed.append(RasMember(None, found["lone_host"], int(found["lone_pid"])))
        elif found["many"] or found["rank"]:
            self._read_ranks(found)
        else:
            self._op = found["op"] or ""

    def _read_ranks(self, found: re.Match[str]) -> None:
        communicator = self._communicator
        cohort = RasCohort(int(found["many"] or 1))
        if found["count"] or found["none"]:
            self._cohort = communicator.counts.setdefault(self._op, {}).setdefault(int(found["count"] or 0), cohort)
        elif found["state"]:
            by_state = communicator.errors if self._section == "ERROR" else communicator.states
            self._cohort = by_state.setdefault(found["state"], cohort)
        if found["rank"]:
            member = RasMember(int(found["rank"]), found["host"] or "", int(found["pid"]) if found["pid"] else None)
            listed = communicator.missing if self._section == "INCOMPLETE" else self._cohort.members
            listed.append(member)

    def _read_json(self, report: RasReport, key: str, value: str) -> None:
        communicator = self._communicator
        count = int(value) if value.isdigit() and len(value) < 19 else None
        if key == "hash":
            self._entries += 1
            self._communicator = report.communicators.setdefault(value, Communicator())
        elif key == "size" and count and count < 10**6:
            communicator.size = count
            report.gpus = max(report.gpus, count)
        elif key == "rank" and count is not None and count < 10**6:
            self._member = RasMember(count, "", None)
        elif key == "host":
            self._member = self._member._replace(host=value)
        elif key == "pid":
            self._member = self._member._replace(pid=count)
        elif key in ("async_error", "init_state") and value not in _NO_ERROR:
            self._join(communicator.errors.setdefault(_RESULTS.get(value, "Invalid usage"), RasCohort()))
        elif key in _JSON_OPS and count is not None:
            self._join(communicator.counts.setdefault(key, {}).setdefault(count, RasCohort()))
        elif key == "considered_dead":
            self._entries += 1
            communicator.missing.append(self._member)
            if value == "true":
                report.dead.append(self._member._replace(rank=None))

    def _join(self, cohort: RasCohort) -> None:
        self._entries += 1
        cohort.size += 1
        cohort.members.append(self._member)
