"""Starts a dead agent again where its ranks do not, because all of them are stopped or hold the GIL."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from distobs.host import runtime
from distobs.host.agent_starter import AgentStarter
from distobs.protocol import layout

RANKS_FIRST_SECONDS = 2.0  # an agent that a rank starts has the ranks' limits and control group


class Revival:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = functools.cache(warn)  # each message once
        self._starters: dict[str, AgentStarter] = {}
        self._lost_at: dict[str, float] = {}

    def met(self, folder: str, connection: socket.socket) -> None:
        """An agent has connected. Its successor will need its variables, which hold the script's settings."""
        self._lost_at.pop(folder, None)
        if (environ := _environment_of_equal(connection)) is None:
            self._starters.pop(folder, None)
        else:
            self._starters.setdefault(folder, AgentStarter(Path(folder), environ, self._warn)).environ = environ

    def missed(self, folder: str) -> None:
        """To be called about once a second, for as long as that folder's agent is missing."""
        now, path = time.monotonic(), Path(folder)
        if folder in self._starters and now - self._lost_at.setdefault(folder, now) >= RANKS_FIRST_SECONDS:
            with contextlib.suppress(OSError):
                if runtime.is_private(path) and any(path.glob(f"*{layout.RANK_SUFFIX}")):
                    self._starters[folder].ensure()


def _environment_of_equal(connection: socket.socket) -> dict[str, str] | None:
    """None for another user or a container: a process started here would see other things, and may do more."""
    pid, *owner = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    with contextlib.suppress(OSError, psutil.Error):
        places = (f"ns/{kind}" for kind in os.listdir("/proc/self/ns"))
        alike = all(os.path.samefile(f"/proc/self/{place}", f"/proc/{pid}/{place}") for place in ("root", *places))
        if alike and owner == [os.geteuid(), os.getegid()]:
            return psutil.Process(pid).environ() or None  # that of a dying process reads as empty
    return None
