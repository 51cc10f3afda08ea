"""A rank's hold on its node's agent: starts it, lets it read the stack, and starts it again if it dies."""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import socket
import time
from pathlib import Path

from distobs import config
from distobs.host import runtime
from distobs.host.agent_starter import AgentStarter
from distobs.host.launchers import TORCH
from distobs.probe.hooks import interrupts
from distobs.probe.log import warn

_PR_SET_PTRACER = 0x59616D61
_TRUSTED_SECONDS = 4.0  # a process id also answers for a zombie


def service_variables(environ: dict[str, str]) -> dict[str, str]:
    """This process's variables, as a process of ours that it starts should have them."""
    paths = [path for path in environ.pop("PYTHONPATH", "").split(os.pathsep) if path != runtime.BOOT_FOLDER]
    environ["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    for name, value in environ.items():  # the agent has another working directory
        if value and name.startswith("OTEL_EXPORTER_OTLP_") and name.endswith(("_CERTIFICATE", "_CLIENT_KEY")):
            environ[name] = os.path.abspath(value)
    environ |= config.absolute_paths(environ)
    # A tool that looks for ranks by their variables must not take the agent for one.
    return {name: value for name, value in environ.items() if name not in (TORCH.rank, TORCH.local_rank)}


def announce(run_socket: str, folder: str) -> None:
    """Tell `distobs run` to expect an agent: a short job may end before that has started."""
    with interrupts.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        if run_socket:
            connection.connect(f"\0{run_socket}")
            connection.send(json.dumps({"expect": folder}).encode() + b"\n", socket.MSG_NOSIGNAL)


class AgentProcess:
    """Owns the starter, and the id of the agent last met. Used while a rank attaches, then by the probe's thread."""

    def __init__(self, folder: Path, node: str, variables: dict[str, str]) -> None:
        self._folder = folder
        self._starter = AgentStarter(
            folder, service_variables(os.environ | variables), lambda text: warn("agent", text, node)
        )
        self._pid = 0
        self._trusted_until = 0.0
        atexit.register(runtime.wake_agent, folder)

    def ensure(self) -> None:
        if self._pid and time.monotonic() < self._trusted_until:
            # Each call below gives the GIL up and must take it from the training thread again. This one does not.
            with interrupts.suppress(OSError):
                os.kill(self._pid, 0)
                return
        if self._starter.ensure():
            self._meet_agent()

    def _meet_agent(self) -> None:
        with interrupts.suppress(OSError, ValueError, KeyError):
            pid = int(json.loads((self._folder / runtime.AGENT_STATE).read_text())["process"].partition("-")[0])
            if pid != self._pid and os.path.exists("/proc/sys/kernel/yama/ptrace_scope"):
                # Under Yama's scope 1, only a named process and its children may read this one's stack.
                ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
            self._pid = pid
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
