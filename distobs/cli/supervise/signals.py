"""Passes signals on to the command, but never one that it has received itself."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distobs.host import procfs, runtime

_NOTIFYING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGCONT)
# Where Slurm tracks processes by cgroup, it signals only the task that it started, which is this process.
PASSED = (*runtime.CANCELLING_SIGNALS, *_NOTIFYING)
# A scheduler signals a job's processes one after another.
_SPREAD_SECONDS = 0.03
_MOST_ROUNDS = 20


class _Idler:
    """Owns an idle child with all signals blocked, so that each stays pending. It ends when this process does."""

    def __init__(self, is_apart: bool) -> None:
        reading, self._pipe = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, reading, 0),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
        ]
        blocked = signal.valid_signals()
        place: dict[str, Any] = {"setpgroup": 0} if is_apart else {}
        try:
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams, setsigmask=blocked, **place)
        except OSError:
            self._pid = 0
        os.close(reading)

    def got(self, *numbers: int) -> bool:
        return procfs.is_pending(self._pid, *numbers)

    def stop(self) -> None:
        os.close(self._pipe)
        if self._pid:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


class _Pair(NamedTuple):
    in_our_group: _Idler
    apart: _Idler  # gets only what is sent to every process of the job


def _new_pair() -> _Pair:
    return _Pair(_Idler(is_apart=False), _Idler(is_apart=True))


class SignalWitness:
    """Tells the signals that only this process got from those that the command got too. Owns the idlers that show it.

    Ctrl-C, `kill -- -GROUP` and schedulers signal the command as well as us, and a second SIGINT or SIGTERM
    would cut torchrun's orderly shutdown short.
    """

    def __init__(self) -> None:
        self._pair = _new_pair()

    def stop(self) -> None:
        for idler in self._pair:
            idler.stop()

    def ours_alone(self, numbers: list[int], later: Callable[[], list[int]], shares_group: bool) -> list[int]:
        """Of these and of the `later` ones. An idler shows each number once, so it serves until a burst is over."""
        used: list[_Pair] = []
        for _ in range(_MOST_ROUNDS):
            time.sleep(_SPREAD_SECONDS)
            if self._pair.in_our_group.got(*PASSED):
                used.append(self._pair)
                self._pair = _new_pair()
            elif used and (more := later()):
                numbers = numbers + more
            else:
                break
        alike = [pair.in_our_group if shares_group else pair.apart for pair in used]
        ours = [number for number in numbers if not any(idler.got(number) for idler in alike)]
        for pair in used:
            for idler in pair:
                idler.stop()
        return ours
