"""Serves our own handlers on a Unix socket. Its one client is the agent, so it speaks just enough HTTP for that.

Its threads are not `threading`'s, so a script that lists or joins its threads does not meet them.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Callable, Mapping
from typing import BinaryIO, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from distobs.probe.hooks.hidden_threads import repeat_hidden, start_hidden, unlist

MAX_LINE_BYTES = 1 << 16
MAX_BODY_BYTES = 16 << 20
_SILENCE_SECONDS = 60.0


class HandlerRequest(NamedTuple):
    arguments: dict[str, str]
    body: bytes = b""


class HandlerReply(NamedTuple):
    status: int
    body: bytes  # JSON if the status is 200, and else the reason


class HandlerServer:
    """Owns the socket, a thread that accepts requests, and one thread for each request."""

    def __init__(self, path: str, handlers: Mapping[str, Callable[[HandlerRequest], HandlerReply]]) -> None:
        self._handlers = handlers
        self._stopped = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(True)  # whatever default timeout the script has set
        self._listener.bind(path)
        self._listener.listen()
        arrivals = select.poll()
        arrivals.register(self._listener, select.POLLIN)
        repeat_hidden(arrivals.poll, self._accept_request)

    def stop(self) -> None:
        self._stopped = True
        self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread

    def let_go(self) -> None:
        """In a forked child, where a shutdown would end the parent's server."""
        self._listener.close()

    def _accept_request(self, _: object) -> bool:
        if self._stopped:
            self._listener.close()
            return False
        try:
            connection, _ = self._listener.accept()
            start_hidden(self._serve, connection)
        except Exception:
            time.sleep(0.5)  # the process is out of descriptors or threads, perhaps only for now
        return True

    def _serve(self, connection: socket.socket) -> None:
        # What a thread lets escape is printed on the script's stderr.
        with contextlib.suppress(Exception), connection, connection.makefile("rb") as stream:
            connection.settimeout(_SILENCE_SECONDS)
            status, body = self._answer(stream)
            kind = "application/json" if status == 200 else "text/plain"
            head = f"HTTP/1.0 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
            # The script may have restored SIGPIPE's default, which ends the process.
            connection.sendall(head.encode() + body, socket.MSG_NOSIGNAL)
        unlist()

    def _answer(self, stream: BinaryIO) -> HandlerReply:
        target = urlsplit(stream.readline(MAX_LINE_BYTES).decode().split()[1])
        name = target.path.removeprefix("/handler/")
        request = HandlerRequest(dict(parse_qsl(target.query)), _read_body(stream))
        if name not in self._handlers:
            return HandlerReply(404, f"the rank has no handler {name}".encode())
        try:
            return self._handlers[name](request)
        except Exception as error:
            return HandlerReply(500, f"{type(error).__name__}: {error}".encode(errors="replace"))


def _read_body(stream: BinaryIO) -> bytes:
    """What follows the headers."""
    length = 0
    while header := stream.readline(MAX_LINE_BYTES).strip():
        name, _, value = header.partition(b":")
        if name.lower() == b"content-length":
            length = min(int(value), MAX_BODY_BYTES)
    return stream.read(length)
