"""Threads that the script cannot notice."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# A blocked fault would end the process without faulthandler's report.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _FAULTS}
# `signal` wraps this module in Python, where a handler could raise before the mask is restored.
_signal = sys.modules["_signal"]
_NEVER = object()


def without_signals(function: Callable[..., Result], *args: Any) -> Result:
    """For a call that starts threads, which inherit the mask.

    The kernel hands a signal to any thread that takes it. Ours would take one that the script blocks to wait for it.
    """
    before = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        return function(*args)
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_hidden(function: Callable[..., object], *args: Any) -> int:
    """A daemon thread that `threading.enumerate()` does not list. Returns its identifier.

    One that runs other people's code calls `unlist` afterwards.
    """
    return without_signals(_thread.start_new_thread, function, args)


def unlist() -> None:
    """`threading` lists any thread that has asked for its own name, as each call of `logging` does."""
    vars(threading)["_active"].pop(_thread.get_ident(), None)


def repeat_hidden(wait: Callable[[], object], work: Callable[[], bool]) -> int:
    """A hidden thread that waits and works in turn, until `work` returns False.

    `wait` is a C function. The thread then has no Python frame while it waits, so `sys._current_frames()` leaves it
    out: scripts look each of its keys up among the threads that `threading` lists.
    """
    rounds = map(lambda _: work(), iter(wait, _NEVER))  # noqa: C417  # a generator would keep a frame
    return start_hidden(all, rounds)
