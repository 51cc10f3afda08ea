"""Threads that the script cannot notice."""

from __future__ import annotations

import _thread
import gc
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from types import CodeType, FrameType
from typing import Any, TypeVar

from distobs.probe.hooks import interrupts

Result = TypeVar("Result")

# A blocked fault would end the process without faulthandler's report.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _FAULTS}
# `signal` wraps this module in Python, where a handler could raise before the mask is restored.
_signal = sys.modules["_signal"]
_NEVER: Any = object()
_ONCE = ((),)  # for `starmap`: one call, with no arguments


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


def current_frames() -> dict[int, FrameType]:
    """In Python 3.11, a collection that starts inside `sys._current_frames` can deadlock the process."""
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        # No bytecode runs between these, so no other thread and no signal handler finds the collector off.
        calls: tuple[Callable[[], Any], ...] = (gc.disable, sys._current_frames, gc.enable)
        frames: dict[int, FrameType] = list(map(operator.call, calls))[1]
        return frames
    return sys._current_frames()


def places_of(thread: int) -> list[tuple[CodeType, int | None]]:
    """A thread's stack, innermost first."""
    innermost = map(operator.methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return _read_at_once(map(operator.attrgetter("f_code", "f_lineno"), takewhile(bool, accumulate(links, getattr))))


def running_threads() -> list[int]:
    """Those that are in Python code."""
    return _read_at_once(chain.from_iterable(starmap(sys._current_frames, _ONCE)))


def _read_at_once(reading: Iterator[Result]) -> list[Result]:
    """Within one call of C, with the collector off.

    If a thread ran while we held one of its frames, the frame's variables could be finalized late, and on ours.
    """
    was_collecting: list[bool] = []
    steps: Iterator[Any] = chain(
        map(was_collecting.append, starmap(gc.isenabled, _ONCE)),
        starmap(gc.disable, _ONCE),
        reading,
        starmap(gc.enable, compress(_ONCE, was_collecting)),
    )
    try:
        return list(filter(None, steps))
    except Exception:  # as from an audit hook
        if any(was_collecting):
            gc.enable()
        raise


def repeat_hidden(wait: Callable[[], Result], work: Callable[[Result], bool]) -> int:
    """A hidden thread that waits, and gives the result to `work`, until that returns False.

    `wait` is a C function. The thread then has no Python frame while it waits, so `sys._current_frames()` leaves it
    out: scripts look each of its keys up among the threads that `threading` lists.
    """
    return start_hidden(all, map(work, iter(wait, _NEVER)))


class Bell:
    """Something for `repeat_hidden` to wait on. Unlike `time.sleep`, no script replaces it with a mock."""

    def __init__(self, longest_wait: float) -> None:
        self._silent = _thread.allocate_lock()
        self._silent.acquire()
        self.wait: Callable[[], bool] = partial(self._silent.acquire, True, longest_wait)  # True if it has rung

    def ring(self) -> None:
        if self._silent.locked():
            with interrupts.suppress(RuntimeError):  # another thread was first
                self._silent.release()
