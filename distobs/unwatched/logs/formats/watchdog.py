"""The messages of torch's NCCL watchdog about operations that have timed out, and of nccl2's."""

from __future__ import annotations

import re

from distobs.model.snapshot import Frame
from distobs.unwatched.logs.clues import ClueStore, GroupStatus, Speaker, Topic, WatchdogTimeout
from distobs.unwatched.logs.formats.errors import telling_frames
from distobs.unwatched.logs.formats.patterns import LogLine, PatternReader, number, on
from distobs.unwatched.logs.formats.tracebacks import MAX_OPEN, MAX_SOURCE

DEFAULT_GROUP = "0"
# `[PG ID 2 PG GUID 5(mesh_tp) Rank 0]`. The ID is the process's own count; the GUID is the same on all members.
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?([\w:]{1,64}) ?(?:\(([^\s\]]{0,80})\))? Rank (\d{1,6})\]", re.ASCII)
_GROUP_RANK = re.compile(r"\[Rank (\d{1,6})\]", re.ASCII)
_WORK = re.compile(
    r"SeqNum=(\d{1,18}),(?: OpType=(\w{1,40}),)?(?: NumelIn=(\d{1,20}), NumelOut=(\d{1,20}),)?"
    r"(?: Timeout\(ms\)=(\d{1,12})\))?",
    re.ASCII,
)
_FAILED_SEQ = re.compile(r"(?:work sequence id|watchdog at work|Timeout at NCCL work): (\d{1,18})", re.ASCII)
_ALARM = re.compile(r"timeout from +(?:(this local rank)|rank (\d{1,6}))", re.ASCII)
_OPS = {
    "ALLREDUCE": "all_reduce",
    "ALLREDUCE_COALESCED": "all_reduce_coalesced",
    "ALLGATHER": "all_gather",
    "_ALLGATHER_BASE": "all_gather_into_tensor",
    "_REDUCE_SCATTER_BASE": "reduce_scatter_tensor",
    "ALLTOALL": "all_to_all",
    "ALLTOALL_BASE": "all_to_all_single",
}


class WatchdogReader(PatternReader):
    """Remembers each process's timeout, since its group and its stack follow on other lines."""

    def __init__(self, store: ClueStore) -> None:
        super().__init__(store)
        self._latest: dict[Speaker, WatchdogTimeout] = {}
        self._stacks: dict[Speaker, WatchdogTimeout] = {}  # by node: a stack's lines name no rank

    @on("Watchdog caught collective", r"Watchdog caught collective(.*)")
    def _timeout(self, line: LogLine, found: re.Match[str]) -> None:
        group = _GROUP.search(line.text)
        member = _GROUP_RANK.search(line.text)
        clue = WatchdogTimeout(line.speaker, line.at, _name(group), int(member[1]) if member else None)
        if work := _WORK.search(found[1]):
            clue.seq = int(work[1])
            clue.op = _OPS.get(work[2]) or (work[2] or "").lower().lstrip("_")
            clue.elements = (int(work[3]), int(work[4])) if work[3] else None
            clue.seconds = int(work[5] or 0) / 1000
        self._remember(clue)

    @on("[TC]", r"\[TC\]\[rank=(\d{1,6})\](?:\[name=([^\]]{0,80})\])?.{0,200}?timed out after (\d{1,12}) ?ms")
    @on("[TC]", r"\[TC\]\[rank=(\d{1,6})\](?:\[name=([^\]]{0,80})\])? Aborting process due to timeout()")
    def _nccl2_timeout(self, line: LogLine, found: re.Match[str]) -> None:
        self._remember(
            WatchdogTimeout(line.speaker, line.at, found[2], int(found[1]), seconds=int(found[3] or 0) / 1000)
        )

    def _remember(self, clue: WatchdogTimeout) -> None:
        kept = self._store.add(clue)
        assert isinstance(kept, WatchdogTimeout)
        kept.group = kept.group or clue.group
        if len(self._latest) >= MAX_OPEN:
            del self._latest[next(iter(self._latest))]
        self._latest[clue.speaker] = kept

    @on(
        "ast enqueued ",
        r"ast enqueued (?:NCCL )?work: (-?\d{1,20}),.{0,80}?last completed (?:NCCL )?work: (-?\d{1,20})",
    )
    def _status(self, line: LogLine, found: re.Match[str]) -> None:
        group = _GROUP.search(line.text)
        failed = _FAILED_SEQ.search(line.text)
        alarm = _ALARM.search(line.text)
        if not failed and "dump signal" not in line.text:
            return
        member = int(group[3]) if group else None
        clue = GroupStatus(line.speaker, line.at, _name(group), member, _count(found[1]), _count(found[2]))
        clue.failed_seq = int(failed[1]) if failed else None
        if alarm:
            clue.alarmed_by = member if alarm[1] else number(alarm[2])
        self._store.add(clue)

    @on("Stack trace of the failed collective:", r"collective:")
    def _stack(self, line: LogLine, found: re.Match[str]) -> None:
        timeout = self._latest.get(line.speaker)
        self._stacks.pop(line.speaker.node, None)
        if timeout and not timeout.frames and len(self._stacks) < MAX_OPEN:
            self._stacks[line.speaker.node] = timeout

    @on(" from ", r"^ ?#\d{1,4} (\S{1,200}) from (\S.{0,1000}):(\d{1,9})$")
    def _frame(self, line: LogLine, found: re.Match[str]) -> None:
        if timeout := self._stacks.get(line.speaker.node):
            timeout.frames = telling_frames([*timeout.frames, Frame(found[2][-MAX_SOURCE:], int(found[3]), found[1])])

    @on("watchdog got stuck", r"watchdog got stuck for \d+ seconds")
    def _stuck(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(_with_rank(line), Topic.STUCK_WATCHDOG, found[0])

    @on("Could not acquire GIL", r"Could not acquire GIL within")
    def _gil_held(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(_with_rank(line), Topic.GIL_HELD)

    @on(
        "but didn't join",
        r"\[(\d{1,6}(?:, \d{1,6}){0,200})\] finished collective #\d+, but didn't join collective #\d+",
    )
    def _did_not_join(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.DID_NOT_JOIN, found[0], found[1])

    @on(
        "TCPStore",
        r'Failed to check the "should dump" flag on TCPStore|TCPStore\.cpp:\d+\] \[c10d\] (?:send|recv)\w+ failed',
    )
    def _store_lost(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.STORE_LOST)


def _name(group: re.Match[str] | None) -> str | None:
    if group is None:
        return None
    if group[2] == "default_pg":
        return DEFAULT_GROUP
    return f"{group[1]} ({group[2]})" if group[2] and group[2] != "undefined" else group[1]


def _count(text: str) -> int:
    """-1 means none, and some releases print it as an unsigned number."""
    return max(0, int(text)) if len(text) < 19 else 0


def _with_rank(line: LogLine) -> LogLine:
    group = _GROUP.search(line.text)
    if line.speaker.rank is None and group and _name(group) == DEFAULT_GROUP:
        return line._replace(speaker=line.speaker._replace(rank=int(group[3])))
    return line
