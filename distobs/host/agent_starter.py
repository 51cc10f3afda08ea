"""Starts a node's agent unless it has one. Ranks do that, and `distobs run` when they cannot."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from distobs.host import runtime

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_FORK_POLLS = 400
_POLL_SECONDS = 0.005
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
# It forks, so that the agent is no child of a rank, which may wait for or kill its children. The paths that it is
# given come last: the agent may run under the script's interpreter, and must then find this same copy of distobs.
_MAIN = (
    "import os, sys; os.fork() and os._exit(0); "
    "sys.path[:] = [path for path in sys.path + sys.argv[1].split(os.pathsep) if path]; "
    "from {module} import main; main()"
)


class AgentStarter:
    """Starts one folder's agent, ever more slowly while it keeps dying. One thread at a time uses it."""

    def __init__(self, folder: Path, environ: dict[str, str], warn: Callable[[str], None]) -> None:
        self.environ = environ
        self._folder = folder
        self._warn = warn
        self._child: subprocess.Popen[bytes] | None = None
        self._pause = 0.0
        self._started_at = 0.0

    def ensure(self) -> bool:
        """True if there was one already. It holds a lock on the folder, so whoever gets that knows there is none."""
        if self._child and self._child.poll() is not None:
            self._child = None
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            runtime.lock(descriptor)
        except BlockingIOError:
            return True
        else:
            self._start(descriptor)
            return False
        finally:
            os.close(descriptor)

    def _start(self, lock: int) -> None:
        now = time.monotonic()
        if now < self._started_at + self._pause:
            return
        if self._started_at or (self._folder / runtime.AGENT_STATE).exists():
            self._warn("the agent ended and is being started again. Training goes on.")
        died_soon = self._pause > 0 and now - self._started_at <= 5
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS) if died_soon else _FIRST_PAUSE_SECONDS
        self._started_at = now
        arguments = ["distobs-agent", str(self._folder), str(lock)]
        self._child = start_detached("distobs.service.main", arguments, self.environ, [lock])


def start_detached(
    module: str, arguments: list[str], environ: dict[str, str], descriptors: list[int]
) -> subprocess.Popen[bytes]:
    """Runs that module's `main` in a session of its own. Returns the child that has forked it, as a rule reaped."""
    child = subprocess.Popen(
        [*_command(_MAIN.format(module=module), environ), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=environ,
        cwd="/",
        pass_fds=descriptors,
        start_new_session=True,
    )
    # Reap it, or the script's own `os.wait()` would. `wait` with a timeout calls `time.sleep`, which tests mock.
    for _ in range(_FORK_POLLS):
        if child.poll() is not None:
            break
        select.select([], [], [], _POLL_SECONDS)
    return child


def _command(main: str, environ: dict[str, str]) -> list[str]:
    python = environ.get(runtime.PYTHON_VARIABLE)
    if not python:
        return [sys.executable, "-c", main, _PACKAGE_PARENT]
    # The job's PYTHONHOME and PYTHONPATH are meant for the job's interpreter, and must not win over this one's.
    return [python, "-E", "-c", main, os.pathsep.join([_PACKAGE_PARENT, environ.get("PYTHONPATH", "")])]
