"""How a rank has ended, from its crash report and its exit status."""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

from distobs.host.log import log
from distobs.model.frames.origin import is_actor_runtime, is_probe
from distobs.model.snapshot import Ending, Error
from distobs.protocol.shapes import RawFrame

_CRASH_SIGNALS = {"Segm": "SIGSEGV", "Abort": "SIGABRT", "Bus": "SIGBUS", "Float": "SIGFPE", "Illegal": "SIGILL"}
_CRASH_FRAME = re.compile(r'^\s+File "(.*)", line (\d+) in (.*)$', re.M)
# A driver that an exception has reached ends its workers within this time. One that keeps them longer has caught it.
FATAL_WITHIN_SECONDS = 60.0
_FROM_OUTSIDE = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", None)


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


def settle_worker(ending: Ending, is_idle: bool, error: Error | None, error_age: float) -> None:
    """A worker's exit status is its framework's: Ray ends a healthy one with 1, and one that has failed with 0.

    So unless it has ended itself, what counts is how its calls stood. `error` has left the latest, that long ago.
    """
    if ending.error is not None or ending.out_of_memory or ending.signal not in _FROM_OUTSIDE:
        return
    how = ending.signal or ("an unknown cause" if ending.code is None else f"status {ending.code}")
    if error is not None and error_age <= FATAL_WITHIN_SECONDS:
        _end_by(ending, error)
        ending.age = error_age
    elif is_idle:
        ending.code = 0
        ending.signal = None
    elif ending.code == 0 and (ending.orderly or ending.called_exit):
        return
    else:
        ending.mid_call = True
    ending.dismissed_by = how


def _end_by(ending: Ending, error: Error) -> None:
    ending.signal = None
    ending.code = 1
    if error.type != "SystemExit":
        ending.error = error
        return
    ending.exit_frames = tuple(frame for frame in error.frames if not is_actor_runtime(frame.file))
    # Ray's handler turns the signal into an exit.
    if any(frame.function == "sigterm_handler" for frame in error.frames):
        ending.code = None
        ending.signal = "SIGTERM"
        ending.mid_call = True
    else:
        ending.called_exit = True
        ending.code = int(error.message) if re.fullmatch(r"[1-9]\d{0,2}", error.message, re.A) else 1
