"""What a process prints as it dies in native code: faulthandler's stacks, and the C++ runtime's last words."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from distobs.diagnosis.wording import own_frames
from distobs.model.snapshot import Error, Frame
from distobs.unwatched.logs.clues import MAX_TEXT, ClueStore, DumpedStack, Printed, Raised, Speaker, Topic
from distobs.unwatched.logs.formats.errors import blame_of, telling_frames
from distobs.unwatched.logs.formats.exits import SIGNAL_TEXTS
from distobs.unwatched.logs.formats.patterns import LogLine, PatternReader, on
from distobs.unwatched.logs.formats.tracebacks import MAX_OPEN, MAX_SOURCE, is_more_of, with_more

_NEAR_LINES = 6


@dataclass
class _Dump:
    clue: DumpedStack
    last_line: int
    thread: list[Frame] = field(default_factory=list)  # the one that is being printed
    is_current: bool = False
    is_settled: bool = False  # the thread that crashed was in the script


class CrashReader(PatternReader):
    """Keeps the dump that each process is printing, and the C++ exception whose message may go on."""

    def __init__(self, store: ClueStore) -> None:
        super().__init__(store)
        self._dumps: dict[Speaker, _Dump] = {}
        self._thrown = "exception"
        self._latest: Raised | None = None

    def read(self, line: LogLine) -> bool:
        latest = self._latest
        is_near = latest and line.at.line - latest.at.line <= _NEAR_LINES and line.speaker.node == latest.speaker.node
        if latest and is_near and is_more_of(latest.error.message, line.text.strip()):
            latest.error = replace(latest.error, message=with_more(latest.error.message, line.text.strip()))
            latest.blame = blame_of(latest.error)
            return True
        return super().read(line)

    @on("Fatal Python error: ", rf"Fatal Python error: ({'|'.join(SIGNAL_TEXTS)})")
    def _crash(self, line: LogLine, found: re.Match[str]) -> None:
        self._begin(line, SIGNAL_TEXTS[found[1]])

    @on(
        "(most recent call first)",
        r"(Current thread|Thread|Stack)(?: 0x\w+(?: \[.{0,40}\])?)? \(most recent call first",
    )
    def _thread(self, line: LogLine, found: re.Match[str]) -> None:
        dump = self._dumps.get(line.speaker)
        if dump is None or line.at.line - dump.last_line > _NEAR_LINES * 10:
            dump = self._begin(line, None)
        dump.thread = []
        dump.is_settled = dump.is_settled or (dump.is_current and bool(own_frames(dump.clue.frames)))
        dump.is_current = found[1] != "Thread"

    @on('File "', r'File "([^"]{1,1000})", line (\d{1,9}) in (\S{1,200})')
    def _frame(self, line: LogLine, found: re.Match[str]) -> None:
        dump = self._dumps.get(line.speaker)
        if dump is None:
            return
        dump.last_line = line.at.line
        if not dump.is_settled:  # the main thread is printed last
            dump.thread = list(telling_frames([*dump.thread, Frame(found[1][-MAX_SOURCE:], int(found[2]), found[3])]))
            dump.clue.frames = tuple(dump.thread)

    def _begin(self, line: LogLine, signal: str | None) -> _Dump:
        if len(self._dumps) >= MAX_OPEN:
            del self._dumps[next(iter(self._dumps))]
        clue = DumpedStack(line.speaker, line.at, signal)
        self._store.add(clue)
        self._dumps[line.speaker] = _Dump(clue, line.at.line)
        return self._dumps[line.speaker]

    @on("terminate called ", r"terminate called after throwing an instance of '(?:\w{1,40}::){0,4}(\w{1,80})'")
    def _terminate(self, line: LogLine, found: re.Match[str]) -> None:
        self._thrown = found[1]

    @on(
        "with exception: ",
        r"(?:PG GUID 0\(default_pg\) Rank (\d{1,6})\] )?Process group watchdog thread terminated with exception: (.*)",
    )
    def _watchdog_died(self, line: LogLine, found: re.Match[str]) -> None:
        if found[1] and line.speaker.rank is None:
            line = line._replace(speaker=line.speaker._replace(rank=int(found[1])))
        self._native_error(line, "DistBackendError", found[2])

    @on("async exception: ", r"raised the following async exception: (.*)")
    @on("[TC]", r"\[TC\].{0,200}?Aborting process due to error(?: on rank \d+ -|:) (.*)")
    def _async_error(self, line: LogLine, found: re.Match[str]) -> None:
        self._native_error(line, "DistBackendError", found[1].replace("nccl hit async error", "NCCL error"))

    @on("event query: ", r"CUDA error during (?:start|end) event query: (.*)")
    def _event_failed(self, line: LogLine, found: re.Match[str]) -> None:
        self._native_error(line, "DistBackendError", f"CUDA error: {found[1]}")

    @on("what():", r"what\(\):  ?(.+)")
    def _what(self, line: LogLine, found: re.Match[str]) -> None:
        self._native_error(line, self._thrown, found[1])

    def _native_error(self, line: LogLine, name: str, message: str) -> None:
        error = Error(name, message[:MAX_TEXT])
        self._latest = Raised(line.speaker, line.at, error, blame_of(error), Printed.FATAL, is_native=True)
        self._store.add(self._latest)

    @on("Assertion `", r"([\w.]{1,80}:\d+): .{0,400}?thread: \[[\d,]+\] (Assertion `.*` failed)")
    def _kernel_assertion(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.DEVICE_DETAIL, f"{found[1]}: {found[2]}", "assertion")

    @on("NVRM: Xid", r"NVRM: Xid.*")
    @on("NCCL WARN", r"NCCL WARN (?:Cuda failure|NET/|Error while creating shared memory).*")
    def _driver_said(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.DEVICE_DETAIL, found[0], found[0][:4])
