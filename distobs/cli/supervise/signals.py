"""Passes signals on to the command, but never one that it has received itself."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from distobs.host import procfs

CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED = (*CANCELLING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
# A scheduler signals a job's processes one after another.
_SPREAD_SECONDS = 0.03


class SignalWitness:
    """An idle process in our process group, with all signals blocked.

    Ctrl-C, `kill -- -GROUP` and schedulers signal the command as well as us, and a second SIGINT or SIGTERM
    would cut torchrun's orderly shutdown short. If a signal is pending here too, it was one of those.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        reading, self._pipe = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, reading, 0),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
        ]
        try:
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams, setsigmask=signal.valid_signals())
        except OSError:
            self._pid = 0
        os.close(reading)

    def stop(self) -> None:
        os.close(self._pipe)
        if self._pid:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def also_received(self, number: int) -> bool:
        time.sleep(_SPREAD_SECONDS)
        pending = procfs.is_pending(self._pid, number)
        if pending:
            self.stop()
            self._start()
        return pending
