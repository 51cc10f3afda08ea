"""How a rank has ended, from its crash report and its exit status."""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

from distobs.host.log import log
from distobs.model.frames.origin import is_probe
from distobs.model.snapshot import Ending
from distobs.protocol.shapes import RawFrame

_CRASH_SIGNALS = {"Segm": "SIGSEGV", "Abort": "SIGABRT", "Bus": "SIGBUS", "Float": "SIGFPE", "Illegal": "SIGILL"}
_CRASH_FRAME = re.compile(r'^\s+File "(.*)", line (\d+) in (.*)$', re.M)


class CrashReport(NamedTuple):
    signal: str | None
    frames: list[RawFrame]


def read_crash(rank_file: Path) -> CrashReport:
    """What faulthandler wrote down beside that file, if native code crashed."""
    try:
        with rank_file.with_suffix(".crash").open(errors="replace") as report:
            text = report.read(1 << 16)
    except OSError as error:
        log.info("a rank has left no crash report", exc_info=error)
        return CrashReport(None, [])
    name = next((name for words, name in _CRASH_SIGNALS.items() if f"error: {words}" in text), None)
    frames = [(file, int(line), function) for file, line, function in _CRASH_FRAME.findall(text) if not is_probe(file)]
    return CrashReport(name, frames)


def add_status(ending: Ending, status: int | None) -> None:
    """Fills in the code or signal from a wait status, or without one from what the rank wrote."""
    if status is not None and os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        ending.code = None
        ending.signal = signal.Signals(number).name if number < signal.SIGRTMIN else str(number)
    elif status is not None:
        ending.code = os.WEXITSTATUS(status)
    elif ending.code is None and ending.error is not None:
        ending.code = 1
    elif ending.code is None and ending.orderly:
        ending.code = 0
