"""Reaches the aggregator from a rank or from the handlers' process, with the standard library alone."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict
from urllib.parse import quote, urlsplit

from distobs.host import runtime, tls
from distobs.probe.attachment import attachment

if TYPE_CHECKING:
    from distobs.service.output.state_file import AgentState

node_folder: Path | None = None  # set in the handlers' process, where the probe is quiet


class RankReplyText(TypedDict):
    """An item of what /api/v1/handler/NAME answers."""

    rank: int
    status: int
    text: str


class HandlerReplies(NamedTuple):
    base: str  # the address of the server that was asked
    replies: list[RankReplyText]


def _agent(folder: Path, deadline: float) -> AgentState:
    """The agent's state. Right after `start_debug_server`, the agent may still be starting."""
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            state: AgentState = json.loads((folder / runtime.AGENT_STATE).read_text())
            if runtime.is_alive(state["process"]):
                return state
        time.sleep(0.05)
    raise RuntimeError("distobs's agent is not running")


def call_all(endpoint: str, args: str, timeout: float) -> HandlerReplies:
    folder = node_folder or attachment.folder
    if folder is None:
        raise RuntimeError("fetch_all needs start_debug_server() or distobs.start() first")
    state = _agent(folder, time.monotonic() + max(timeout, 5))
    parts = urlsplit(state["aggregator"] or "http://localhost")
    connection = http.client.HTTPConnection(parts.netloc, timeout=timeout + 5)
    if parts.scheme == "https":
        trust = tls.client_context(*state["trust"])
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout + 5, context=trust)
    with contextlib.closing(connection):
        if not state["aggregator"]:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(timeout + 5)
            connection.sock.connect(str(folder / runtime.AGENT_SOCKET))
        headers = {"Authorization": f"Bearer {state['read_token']}", "X-Distobs-Timeout": str(min(timeout, 3600))}
        connection.request(
            "POST", f"{parts.path}/api/v1/handler/{quote(endpoint)}?{quote(args, safe='=&%+')}", headers=headers
        )
        reply = connection.getresponse()
        body = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"HTTP {reply.status}: {body.decode(errors='replace')}")
    return HandlerReplies(state["aggregator"] or state["url"], json.loads(body))
