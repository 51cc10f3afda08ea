"""A drop-in for `torch.distributed.debug`: change the import, and nothing else.

It runs in the script's own thread, and owns the process in which the script's DebugHandlers run.
"""

from __future__ import annotations

import math
import multiprocessing
import os
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from distobs import config
from distobs.debug._debug_handlers import DUMP_NAMES, default_handlers, is_built_in
from distobs.debug._frontend import (
    DebugHandler,
    HTTPRequestHandler,
    NavLink,
    Response,
    Route,
    fetch_all,
    format_fetch_summary,
    format_json,
)
from distobs.host import runtime
from distobs.probe.attachment import attachment
from distobs.probe.log import warn
from distobs.probe.session import session
from distobs.probe.shm.recorder import recorder
from distobs.protocol import slots

__all__ = [
    "DebugHandler",
    "HTTPRequestHandler",
    "NavLink",
    "Response",
    "Route",
    "default_handlers",
    "fetch_all",
    "format_fetch_summary",
    "format_json",
    "start_debug_server",
    "stop_debug_server",
]

_DEFAULT_DUMPS = ("stacks", "fr_trace", "torchcomms_health_check", "c10d_health_check")


@dataclass
class _DebugServer:
    """What `stop_debug_server` must undo. Only the script's own calls use it."""

    is_started: bool = False
    stops_session: bool = False
    host: BaseProcess | None = None


_server = _DebugServer()


def start_debug_server(
    port: int = 25999,
    worker_port: int = 0,
    start_method: Literal["fork", "spawn", "forkserver"] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    dump_interval: float | str = 60.0,
    enabled_dumps: Iterable[str] | None = None,
    handlers: list[DebugHandler] | None = None,
    fetch_timeout: float | str = 60.0,
) -> None:
    """Start distobs on this rank, with the pages on `port` of rank 0's node. Call it on every rank.

    It waits for nothing. The built-in pages are always served. Your own `handlers` run in a process of their
    own, made by `start_method`. With `dump_dir`, the dumps named in `enabled_dumps` are written there every
    `dump_interval` seconds. With `worker_port`, the node's agent answers `/handler/NAME` there for this rank.
    """
    if _server.is_started:
        raise AssertionError("debug server already started")
    _check(port, worker_port, start_method)
    dump_interval = _seconds("dump_interval", dump_interval)
    fetch_timeout = _seconds("fetch_timeout", fetch_timeout)
    was_watched = attachment.folder is not None
    session.start({} if was_watched else {"port": port}, is_rank=True)
    _server.is_started = True
    _server.stops_session = not was_watched
    if attachment.folder is None:
        return
    own = [handler for handler in handlers or () if not is_built_in(handler)] if attachment.rank == 0 else []
    own_dumps = [str(handler.dump_filename()) for handler in own]
    enabled = list(_DEFAULT_DUMPS if enabled_dumps is None else enabled_dumps)
    offered = DUMP_NAMES if handlers is None else [handler.dump_filename() for handler in handlers]
    socket = str(attachment.folder / f"{attachment.file_stem}.pages") if own else None
    request: slots.FrontendRequest = {
        "port": int(port),
        "worker_port": int(worker_port),  # False passes for 0
        "fetch_timeout": fetch_timeout,
        "dump_dir": None if dump_dir is None else os.path.abspath(dump_dir),
        "dump_interval": dump_interval,
        "dumps": [name for name in dict.fromkeys(offered) if name in enabled and name in (*own_dumps, *DUMP_NAMES)],
        "own_dumps": own_dumps,
        "socket": socket,
        "routes": [route.path for handler in own for route in handler.routes()],
        "links": [(link.path, str(link.label)) for handler in own for link in handler.nav_links()],
    }
    if socket:
        _start_host(start_method, own, socket, fetch_timeout)
    if not recorder.publish(slots.FRONTEND, request):
        warn("frontend", "the handlers' routes and links take more than 16 KiB, so they are not served.")


def _seconds(name: str, duration: float | str) -> float:
    try:
        seconds = config.seconds(str(duration))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise config.SettingError(f"{name} must be a duration above 0, {config.DURATION_EXAMPLES}, not {duration!r}")
    return seconds


def _check(port: int, worker_port: int, start_method: str | None) -> None:
    for name, number in (("port", port), ("worker_port", worker_port)):
        if not isinstance(number, int) or not 0 <= number <= 65535:
            raise config.SettingError(f"{name} must be a port from 0 to 65535, not {number!r}")
    if start_method not in (None, "fork", "spawn", "forkserver"):
        raise config.SettingError(f"start_method must be fork, spawn or forkserver, not {start_method!r}")


def _start_host(start_method: str | None, handlers: list[DebugHandler], socket: str, fetch_timeout: float) -> None:
    from distobs.debug import _host

    try:
        context: Any = multiprocessing.get_context(
            start_method or multiprocessing.get_start_method(allow_none=True) or "fork"
        )
        arguments = (handlers, socket, runtime.process_key(os.getpid()), fetch_timeout)
        host = context.Process(target=_host.serve, args=arguments, name="distobs-handlers", daemon=True)
        host.start()
        _server.host = host
    except Exception as error:
        warn("host", f"your DebugHandlers cannot be started: {type(error).__name__}: {error}. Training goes on.")


def stop_debug_server() -> None:
    """Undo `start_debug_server`. Any rank may call it."""
    if _server.host is not None:
        _server.host.kill()
        _server.host.join(5)
        _server.host = None
    recorder.publish(slots.FRONTEND, None)
    if _server.stops_session:
        session.stop()
    _server.is_started = False
    _server.stops_session = False
