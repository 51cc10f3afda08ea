"""Threads that the script cannot notice."""

from __future__ import annotations

import _thread
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# A blocked fault would end the process without faulthandler's report.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _FAULTS}
# `signal` wraps this module in Python, where a handler could raise before the mask is restored.
_signal = sys.modules["_signal"]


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

    It must not call `threading.current_thread()`, which would list it.
    """
    return without_signals(_thread.start_new_thread, function, args)
