"""The agent's entry point. A rank starts it with the node's folder and a lock on that folder."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

from distobs import config
from distobs.model import runtime

_DEAD_RUN_SECONDS = 60.0


def main() -> None:
    folder, lock = Path(sys.argv[-2]), int(sys.argv[-1])
    os.set_inheritable(lock, False)
    _shed_inheritance()
    try:
        asyncio.run(_serve(folder))
    except BaseException as error:
        with contextlib.suppress(OSError):  # the ranks will start it again, and once is enough to say so
            (folder / "agent.failed").touch(exist_ok=False)
            os.write(2, f"distobs: warning: the agent failed: {error!r}. Training goes on.\n".encode())
    os._exit(1)


def _shed_inheritance() -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # so that waking up never preempts a rank
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A scheduler sends these to every process of the job, and the ranks' reaction is what we are here to see.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


async def _serve(folder: Path) -> None:
    from distobs.service import ending
    from distobs.service.agent import Agent

    agent, terminated = Agent(config.load(os.environ), folder), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.set_exception_handler(lambda _, trouble: None)
    await agent.start()
    # From here on only the console writes to the job's stderr, and it can let go of it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for other in runtime.node_folders():
        if other != folder:
            runtime.sweep(other, _DEAD_RUN_SECONDS)
    await ending.wait_for_end(agent, terminated)
    await agent.guarded(lambda: ending.conclude(agent))
    ending.remove_files(agent)
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(agent.server.stop(), 1.0)
    os._exit(0)
