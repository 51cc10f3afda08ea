"""Without `distobs run`, the process that launched the ranks gives their agent time for its last word.

Once that process has ended, a container or a scheduler kills whatever is left, before any bundle or summary.
"""

from __future__ import annotations

import contextlib
import os
import time

from distobs.host import runtime
from distobs.probe import identity

PATIENCE_SECONDS = 5.0


def wait_for_agent() -> None:
    """At exit. Returns at once if no rank calls this process its launcher."""
    name = runtime.folder_name(identity.node_of(runtime.process_key(os.getpid())))
    deadline = time.monotonic() + PATIENCE_SECONDS
    for folder in filter(runtime.is_private, (root / name for root in runtime.roots())):
        with contextlib.suppress(OSError, KeyboardInterrupt):
            flag = folder / runtime.LAUNCHER_ENDED
            flag.touch()
            runtime.wake_agent(folder)
            while flag.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            flag.unlink()
