"""Without `distobs run`, the job's last process gives its agent time for the last word.

Once that process has ended, a container or a scheduler kills whatever is left, before any bundle or summary.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from distobs.host import runtime
from distobs.probe import identity

PATIENCE_SECONDS = 5.0
CONTAINER_PATIENCE_SECONDS = 10.0
_LEAVING_SECONDS = 2.0  # that an agent may take to end after the last scrape
_POLL_SECONDS = 0.02


def launched_folders() -> list[Path]:
    """That of the ranks which call this process their launcher, if there are any."""
    name = runtime.folder_name(identity.node_of(runtime.process_key(os.getpid())))
    return [root / name for root in runtime.roots() if runtime.is_private(root / name)]


def wait_for_agent() -> None:
    """At a launcher's exit, where the agent may well outlive it."""
    for folder in launched_folders():
        with contextlib.suppress(OSError, KeyboardInterrupt):
            flag = _ask_for_summary(folder)
            _wait_while(flag.exists, PATIENCE_SECONDS)
            flag.unlink()


def hold_container(folder: Path, linger: float) -> None:
    """At the exit of a process that the container may end with. The last scrape must come before that too."""
    with contextlib.suppress(OSError, KeyboardInterrupt):
        flag = _ask_for_summary(folder)
        _wait_while(flag.exists, CONTAINER_PATIENCE_SECONDS)
        if not flag.exists():
            _wait_while((folder / runtime.AGENT_STATE).exists, linger + _LEAVING_SECONDS)


def _ask_for_summary(folder: Path) -> Path:
    flag = folder / runtime.LAUNCHER_ENDED
    flag.touch()
    runtime.wake_agent(folder)
    return flag


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        # A handler raises to end the process, as torchrun's does when the Pod is deleted, and it is ending already.
        with contextlib.suppress(Exception, SystemExit):
            if not condition():
                return
            time.sleep(_POLL_SECONDS)
