"""Lets the agent hear the signals that a script handles, where no `distobs run` gets them first.

Python's own handler writes each signal's number to the wakeup descriptor, also while the main thread is stuck in a
collective. So no handler is replaced, and none of our code runs.
"""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path

from distobs.host import launchers, procfs
from distobs.probe import identity
from distobs.probe.hooks import interrupts


def _is_needed() -> bool:
    """For a process that a launcher started as a rank. A framework's pool may signal its workers for other reasons."""
    if launchers.placement(procfs.environ(os.getpid())) is None or "RAY_RAYLET_PID" in os.environ:
        return False
    return not identity.is_supervised(os.environ)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class SignalPipe:
    """Owns the writing end of a named pipe beside the rank's file. Only the main thread can put it in place."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def open(self, path: Path) -> None:
        if not _is_main_thread() or os.path.exists(path) or not _is_needed():
            return
        self.close()
        with interrupts.suppress(OSError, ValueError):
            os.mkfifo(path, 0o600)
            # For reading too, so that a write never finds the pipe without a reader.
            self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            self._replace(-1, self._descriptor)

    def close(self) -> None:
        """In a forked child too, whose signals are not its parent's."""
        if self._descriptor is not None and _is_main_thread():
            with interrupts.suppress(OSError, ValueError):
                self._replace(self._descriptor, -1)
            self._descriptor = None  # it stays open, as an event loop may have kept its number to restore it

    @staticmethod
    def _replace(expected: int, descriptor: int) -> None:
        """The script's own descriptor wins, such as an event loop's."""
        found = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if found != expected:
            signal.set_wakeup_fd(found, warn_on_full_buffer=False)
