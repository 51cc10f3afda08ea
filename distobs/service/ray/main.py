"""The hub's entry point and its life, which is as long as the driver's and a last word."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from functools import partial

from distobs import config
from distobs.host import launchers, runtime, storage, tasks, tls
from distobs.model.masking.secrets import remember
from distobs.service.guard import Guard
from distobs.service.main import end_process, run_service
from distobs.service.output import log_file
from distobs.service.output.console import Console
from distobs.service.ray.hub import STORAGE_SECONDS, Hub
from distobs.service.ray.messages import MAX_LINE_BYTES
from distobs.service.run_names import new_run_id

STATUS_SECONDS = 1.0  # for `distobs run` to tell how the driver has ended, unless its command goes on
LAST_WORD_SECONDS = 10.0
_MAX_NODE_NAME = 64


def main() -> None:
    driver, submission_id, is_own_cluster, *descriptors = sys.argv[-6:]
    sockets = [socket.socket(fileno=int(each)) for each in descriptors]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends soon after the driver, which gets that too
    run_service("the hub", partial(_serve, driver, submission_id, is_own_cluster == "True", sockets))


async def _serve(
    driver: str,
    submission_id: str,
    is_own_cluster: bool,
    sockets: list[socket.socket],
    settings: config.Settings,
    file: log_file.LogFile | None,
) -> None:
    listener, bell, to_driver = sockets
    loop = asyncio.get_running_loop()
    token = os.environ[launchers.HUB_TOKEN]
    remember([token])
    console = Console(runtime.hub_name(driver), lambda: hub.tell({"cancelled": True}), lambda: None)
    loop.set_exception_handler(Guard(console.warn, settings.log).handle_exception)
    job = settings.run_id or submission_id or launchers.job_name(os.environ) or new_run_id()
    hub = Hub(settings, "".join(filter(str.isprintable, job)), token, console)
    await console.connect(os.environ.get(runtime.RUN_SOCKET_VARIABLE, ""))
    is_asked_for = bool(console.runs)  # with variables alone, a job that has no ranks hears nothing of distobs
    for run in console.runs.values():
        run.send({"patience": STATUS_SECONDS + LAST_WORD_SECONDS})
    if is_asked_for and not is_own_cluster:
        console.say([f"watching the workers of Ray job {hub.groups.job}. Their nodes need {_installation()}"])
    secure = None
    if settings.tls_cert:
        secure = await storage.call(settings.tls_cert, partial(tls.server_context, settings), STORAGE_SECONDS)
    await asyncio.start_server(hub.serve, sock=listener, limit=MAX_LINE_BYTES, ssl=secure, backlog=socket.SOMAXCONN)
    bell.setblocking(False)
    loop.add_reader(bell, _answer_bell, bell, hub)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    status = await _end_of_driver(driver, to_driver, console)
    hub.tell({"status": status, "pid": 0})
    await tasks.until(lambda: hub.is_done, LAST_WORD_SECONDS)
    _sum_up(hub, console, is_asked_for, has_failed=bool(status) and not hub.was_told_to_end)
    linger = max((line.linger for line in hub.lines), default=0.0)
    for run in console.runs.values():
        run.send({"done": True, "linger": linger})
    await console.let_go()
    to_driver.close()
    await tasks.until(lambda: not any(line.linger for line in hub.lines), linger)
    end_process(0, file)


def _installation() -> str:
    return f"distobs in {os.path.dirname(runtime.BOOT_FOLDER)}"


def _answer_bell(bell: socket.socket, hub: Hub) -> None:
    with contextlib.suppress(OSError):
        hub.expect(bell.recv(_MAX_NODE_NAME).decode(errors="replace"))


async def _end_of_driver(driver: str, to_driver: socket.socket, console: Console) -> int | None:
    """Its wait status, if that is known."""
    to_driver.setblocking(False)
    while runtime.is_alive(driver):
        with contextlib.suppress(OSError):
            if said := to_driver.recv(1):
                return 1 << 8 if said == b"1" else None
        await asyncio.sleep(0.1)
    runs = list(console.runs.values())
    await tasks.until(lambda: all(run.ended_at is not None for run in runs), STATUS_SECONDS)
    return runs[0].status if runs else None


def _sum_up(hub: Hub, console: Console, is_asked_for: bool, has_failed: bool) -> None:
    if hub.has_unheard_agents:
        console.warn(
            "some workers' agents have not reached the driver's node. What they say is in those workers' logs."
        )
    lines = hub.summary()
    if lines and has_failed:  # its groups may have ended well all the same
        lines = [*lines, "  The Ray job's driver failed."]
    if lines is None and is_asked_for and not hub.has_unheard_agents:
        lines = [
            f"no worker of Ray job {hub.groups.job} was seen to train.",
            f"  If one did: its node needs {_installation()}, and its own runtime_env must not set PYTHONPATH.",
        ]
    if lines and not console.runs:
        console.say(lines)
    for run in console.runs.values():
        run.send({"summary": lines})
