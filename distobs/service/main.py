"""The agent's entry point. A rank starts it with the node's folder and a lock on that folder."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import NoReturn

from distobs import config
from distobs.host.log import hint, log
from distobs.model.masking.secrets import mask_text
from distobs.service.output import log_file

_LOG_SECONDS = 1.0


def main() -> None:
    folder = Path(sys.argv[-2])
    lock = int(sys.argv[-1])
    os.set_inheritable(lock, False)
    # The ranks will start it again, and once is enough to say so.
    run_service("the agent", partial(_serve, folder), lambda: (folder / "agent.failed").touch(exist_ok=False))


def run_service(
    name: str,
    serve: Callable[[config.Settings, log_file.LogFile | None], Coroutine[None, None, None]],
    claim_warning: Callable[[], None] = lambda: None,
) -> NoReturn:
    """`serve` ends the process itself. `claim_warning` raises OSError if a failure has been told of before."""
    _shed_inheritance()
    file = None
    try:
        settings = config.load(os.environ)
        file = log_file.start(settings, name)
        asyncio.run(serve(settings, file))
    except BaseException as error:
        log.error("%s has failed", name, exc_info=error)
        with contextlib.suppress(OSError):
            claim_warning()
            warning = f"{name} failed: {mask_text(repr(error))}. Training goes on."
            os.write(2, f"distobs: warning: {warning} {hint(file.path if file else None)}\n".encode())
    end_process(1, file)


def end_process(status: int, file: log_file.LogFile | None) -> NoReturn:
    log.info("the agent ends")
    if file is not None:
        file.drain(_LOG_SECONDS)
    os._exit(status)


def _shed_inheritance() -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # so that waking up never preempts a rank
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A scheduler sends these to every process of the job, and the ranks' reaction is what we are here to see.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)


async def _serve(folder: Path, settings: config.Settings, file: log_file.LogFile | None) -> None:
    from distobs.service import ending
    from distobs.service.agent import Agent
    from distobs.service.output.state_file import tidy

    agent = Agent(settings, folder)
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    agent.report_faults(file)
    await agent.start()
    # From here on only the console writes to the job's stderr, and it can let go of it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    await tidy(lambda: ending.sweep_dead_runs(folder))
    await ending.wait_for_end(agent, terminated)
    await agent.guard.run(lambda: ending.conclude(agent))
    await ending.remove_files(agent)
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(agent.server.stop(), 1.0)
    end_process(0, file)
