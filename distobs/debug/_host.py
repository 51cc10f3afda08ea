"""The process that runs a script's own DebugHandlers, so that they work while rank 0 is frozen."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socketserver
import stat
import sys
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from distobs.debug import _client
from distobs.debug._frontend import BadArgumentError, DebugHandler, FrontendServer, HTTPRequestHandler, fetch_all
from distobs.host import runtime
from distobs.probe.hooks.patching import redirect


def serve(handlers: list[DebugHandler], socket: str, rank_process: str, fetch_timeout: float) -> None:
    _let_go_of_the_job()
    _client.node_folder = Path(socket).parent
    # Handlers may have imported torch's fetch_all, which looks for torch's own servers.
    if torch_frontend := sys.modules.get("torch.distributed.debug._frontend"):
        redirect(torch_frontend.fetch_all, lambda _: fetch_all)
    for handler in handlers:
        handler.fetch_timeout = fetch_timeout
    Path(socket).unlink(missing_ok=True)
    server = socketserver.ThreadingUnixStreamServer(socket, _request_class(handlers))
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while runtime.is_alive(rank_process):
        time.sleep(0.1)
    os._exit(0)


def _let_go_of_the_job() -> None:
    """A forked copy of the job's sockets would hide rank 0's death from its peers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.dup2(nothing, descriptor)


def _request_class(handlers: list[DebugHandler]) -> type[HTTPRequestHandler]:
    from distobs.web.rendering import NAVIGATION_HEADER  # here, so that rank 0 does not load the templates

    routes = {route.path: route.handler for handler in handlers for route in handler.routes()}
    dumps = {runtime.OWN_DUMP_ROUTE + handler.dump_filename(): handler for handler in handlers}

    class ScriptRequestHandler(HTTPRequestHandler):
        frontend = FrontendServer(handlers)

        def log_message(self, format: str, *args: Any) -> None:
            pass

        def do_GET(self) -> None:
            self.frontend._navigation.update(json.loads(self.headers.get(NAVIGATION_HEADER, "{}")))
            path = unquote(self.get_path())
            status = 200
            kind = "text/plain"
            try:
                if path not in dumps:
                    body = bytes(routes[path](self))
                    kind = "text/html"
                elif (text := dumps[path].dump()) is not None:
                    body = text.encode(errors="replace")
                else:
                    status = 204
                    body = b""
            except BadArgumentError as error:
                status = 400
                body = f"distobs: {error}\n".encode()
            except (Exception, SystemExit) as error:
                status = 500
                body = f"the script's handler raised {error!r}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

    return ScriptRequestHandler
