"""How processes ended, as torchrun, other launchers, the shell and the kernel report it."""

from __future__ import annotations

import contextlib
import re
import signal
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from distobs.model.snapshot import Error
from distobs.unwatched.logs.clues import MAX_SPEAKERS, Blame, ClueStore, Printed, ProcessExit, Raised, Speaker, Topic
from distobs.unwatched.logs.formats.patterns import LogLine, PatternReader, number, on

SIGNAL_TEXTS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Killed": "SIGKILL",
    "Terminated": "SIGTERM",
    "Interrupt": "SIGINT",
    "Hangup": "SIGHUP",
}
TORCHRUN = "torchrun"
TORCHRUN_SUMMARY = "torchrun's summary"
_DEADLY = "Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception|Killed"
_LAUNCHERS_PID = re.compile(r"\d\d:\d\d:\d\d\.\d+ +(\d+) ", re.ASCII)


class ExitStatus(NamedTuple):
    code: int | None
    signal: str | None


def exit_status(code: int) -> ExitStatus:
    """A signal shows as its negative number, or through a shell as 128 more than that."""
    with contextlib.suppress(ValueError):
        if code < 0 or code - 128 in (signal.SIGINT, signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM):
            return ExitStatus(None, signal.Signals(-code if code < 0 else code - 128).name)
    return ExitStatus(code, None)


class _Entry(NamedTuple):
    """Of torchrun's summary."""

    is_first: bool = False
    time: str = ""
    host: str = ""
    about: Speaker | None = None


class ExitReader(PatternReader):
    """Keeps the entry of its summary that each torchrun is printing, and how many workers it has signalled."""

    def __init__(self, store: ClueStore, announce: Callable[[Speaker, Speaker], None]) -> None:
        super().__init__(store)
        self._announce = announce
        self._entries: dict[Speaker, _Entry] = {}
        self._signalled: Counter[tuple[Speaker, str]] = Counter()
        self.last_report = ""  # who has last reported an end; the caller clears it

    @on("closing signal", r"Sending process (\d{1,9}) closing signal")
    def _closing(self, line: LogLine, found: re.Match[str]) -> None:
        self._store.has_launcher = True
        if len(self._signalled) < MAX_SPEAKERS:
            self._signalled[_launcher(line)] += 1
        self._told_to_end(line, found)

    @on("via signal", r"Terminating process (\d{1,9}) via signal")
    @on("Unable to shutdown", r"Unable to shutdown process (\d{1,9}) via")
    def _told_to_end(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line._replace(speaker=line.speaker.node._replace(pid=int(found[1]))), Topic.SIGNALLED)

    @on("death signal", r"Received (?:Signals\.)?(\w{1,12}) death signal")
    def _asked_to_end(self, line: LogLine, found: re.Match[str]) -> None:
        name = exit_status(-int(found[1])).signal if found[1].isdigit() else found[1]
        self._state(line, Topic.CANCELLED, f"torchrun got {name or 'a signal'}")

    @on("failed (exitcode", r"failed \(exitcode: (-?\d{1,10})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
    def _failed(self, line: LogLine, found: re.Match[str]) -> None:
        node = line.speaker.node
        sizes = self._store.node_sizes
        if len(sizes) < MAX_SPEAKERS:
            sizes[node] = max(sizes.get(node, 0), self._signalled.pop(_launcher(line), 0) + 1)
        self._store.has_launcher = True
        self._exit(line, node._replace(local_rank=int(found[2]), pid=int(found[3])), TORCHRUN, int(found[1]))

    @on("Root Cause", r"Root Cause \(first observed failure\)")
    @on("ailures:", r"^ *(?:Other )?[Ff]ailures:$")
    def _heading(self, line: LogLine, found: re.Match[str]) -> None:
        self._enter(line, _Entry(is_first="Root" in found[0]))

    @on("time  ", r"time +: (\d{4}-\d\d-\d\d)_(\d\d:\d\d:\d\d)$")
    def _time(self, line: LogLine, found: re.Match[str]) -> None:
        self._enter(line, _Entry(self._entry(line).is_first, f"{found[1]}T{found[2]}"))

    @on("host  ", r"\bhost {2,8}: (\S{1,253})$")
    def _host(self, line: LogLine, found: re.Match[str]) -> None:
        self._enter(line, self._entry(line)._replace(host=found[1]))

    @on("(local_rank: ", r"rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
    def _rank(self, line: LogLine, found: re.Match[str]) -> None:
        about = line.speaker.node._replace(rank=int(found[1]), local_rank=int(found[2]))
        self._store.has_launcher = True
        self._store.meet(about)
        self._enter(line, self._entry(line)._replace(about=about))

    @on("exitcode ", r"exitcode +: (-?\d{1,10})(?: \(pid: (\d{1,9})\))?")
    def _exit_code(self, line: LogLine, found: re.Match[str]) -> None:
        entry = self._entry(line)
        if entry.about:
            about = entry.about._replace(pid=number(found[2]))
            at = line.at._replace(time=line.at.time or entry.time)
            self._exit(line._replace(at=at), about, TORCHRUN_SUMMARY, int(found[1]), entry.host, entry.is_first)

    @on("traceback : ", r"traceback : (Traceback)?")
    def _traceback(self, line: LogLine, found: re.Match[str]) -> None:
        about = self._entry(line).about
        if about and found[1]:
            self._announce(line.speaker, about)

    def _entry(self, line: LogLine) -> _Entry:
        return self._entries.get(line.speaker, _Entry())

    def _enter(self, line: LogLine, entry: _Entry) -> None:
        if line.speaker in self._entries or len(self._entries) < MAX_SPEAKERS:
            self._entries[line.speaker] = entry

    @on("ProcessExitedException", r"process (\d{1,4}) terminated with (?:signal (SIG\w{1,12})|exit code (\d{1,3}))")
    def _spawned(self, line: LogLine, found: re.Match[str]) -> None:
        about = line.speaker.node._replace(local_rank=int(found[1]))
        self._store.add(ProcessExit(about, line.at, "mp.spawn", number(found[3]), found[2]))

    @on("Child process with PID", r"\[rank: (\d{1,6})\] Child process with PID \d+ terminated with code (-?\d{1,3})")
    def _lightning(self, line: LogLine, found: re.Match[str]) -> None:
        self._exit(line, line.speaker.node._replace(rank=int(found[1])), "Lightning", int(found[2]))

    @on("exits with return code", r"exits with return code = (-?\d{1,3})")
    def _deepspeed(self, line: LogLine, found: re.Match[str]) -> None:
        self._store.has_launcher = True
        self._exit(line, line.speaker.node, "DeepSpeed", int(found[1]))  # it names the last rank, whichever failed

    @on("exited on signal", r"process rank (\d{1,6}) with PID \d+ on node (\S{1,253}) exited on signal (\d{1,2})")
    def _mpirun(self, line: LogLine, found: re.Match[str]) -> None:
        self._exit(line, Speaker(line.speaker.source, rank=int(found[1])), "mpirun", -int(found[3]), found[2])

    @on("A worker died", r"A worker died or was killed.{0,600}?IP address: (\S{1,64}).{0,80}?Worker PID: (\d{1,9})")
    def _ray(self, line: LogLine, found: re.Match[str]) -> None:
        about = Speaker(line.speaker.source, found[1], pid=int(found[2]))
        self._store.add(ProcessExit(about, line.at, "Ray", host=found[1]))

    @on(": line ", rf": line \d+: +(\d{{1,9}}) ({_DEADLY})\b")
    @on("Killed", r"^()(Killed)$")
    @on("(core dumped)", rf"^()({_DEADLY}) +\(core dumped\)")
    @on("Segmentation fault", r"^()(Segmentation fault)$")
    def _shell(self, line: LogLine, found: re.Match[str]) -> None:
        about = line.speaker._replace(pid=int(found[1])) if found[1] else line.speaker
        self._store.add(ProcessExit(about, line.at, "the shell", signal=SIGNAL_TEXTS[found[2]]))

    @on("can't open file", r"can't open file .*")
    @on(".py: error: ", r"[\w-]{1,80}\.py: error: .*")
    def _usage(self, line: LogLine, found: re.Match[str]) -> None:
        """Python and argparse say this and exit, with no traceback."""
        self._store.add(Raised(line.speaker, line.at, Error("SystemExit", found[0][:1000]), Blame.OWN, Printed.BARE))

    @on("Killed process", r"[Oo]ut of memory: Killed process (\d{1,9}) \((.{1,32}?)\)")
    def _oom_killer(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line._replace(speaker=line.speaker.node._replace(pid=int(found[1]))), Topic.OOM_KILL, found[0])

    @on("OOMKilled", r"(?:Reason:|reason\"?:) +\"?OOMKilled")
    @on("due to memory pressure", r"\d+ Workers \(tasks / actors\) killed due to memory pressure \(OOM\)")
    def _container_killed(self, line: LogLine, found: re.Match[str]) -> None:
        self._state(line, Topic.OOM_KILL, " ".join(found[0].split()))

    def _exit(
        self, line: LogLine, about: Speaker, told_by: str, code: int, host: str = "", is_first: bool = True
    ) -> None:
        self._store.meet(about)
        if code:
            self._store.add(ProcessExit(about, line.at, told_by, *exit_status(code), host, is_first))
            self.last_report = told_by


def _launcher(line: LogLine) -> tuple[Speaker, str]:
    """Several may write to one file with no label."""
    pid = _LAUNCHERS_PID.search(line.text)
    return (line.speaker.node, pid[1] if pid else "")
