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


class AgentRestarter:
    """Keeps what it takes to start each node folder's agent again. The supervisor's one thread uses it."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = functools.cache(warn)  # each message once
        self._starters: dict[str, AgentStarter] = {}
        self._lost_at: dict[str, float] = {}

    def met(self, folder: str, connection: socket.socket) -> None:
        """Keeps the variables of an agent that has connected: its successor needs the script's settings from them."""
        self._lost_at.pop(folder, None)
        environ = _environment_of_equal(connection)
        if environ is None:
            self._starters.pop(folder, None)
        else:
            self._starters.setdefault(folder, AgentStarter(Path(folder), environ, self._warn)).environ = environ

    def missed(self, folder: str) -> None:
        """Starts the agent if no rank has by now. Call it about once a second, for as long as that is missing."""
        now = time.monotonic()
        path = Path(folder)
        if folder in self._starters and now - self._lost_at.setdefault(folder, now) >= RANKS_FIRST_SECONDS:
            with contextlib.suppress(OSError):
                if runtime.is_private(path) and any(path.glob(f"*{layout.RANK_SUFFIX}")):
                    self._starters[folder].ensure()


def _environment_of_equal(connection: socket.socket) -> dict[str, str] | None:
    """The peer's variables. None for another user or a container: one started here would see and may do more."""
    pid, *owner = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    with contextlib.suppress(OSError, psutil.Error):
        places = (f"ns/{kind}" for kind in os.listdir("/proc/self/ns"))
        alike = all(os.path.samefile(f"/proc/self/{place}", f"/proc/{pid}/{place}") for place in ("root", *places))
        if alike and owner == [os.geteuid(), os.getegid()]:
            return psutil.Process(pid).environ() or None  # that of a dying process reads as empty
    return None
