"""What the server needs from the process that it runs in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from aiohttp import web

from distobs.aggregator.cluster.links import Link
from distobs.aggregator.job import Job
from distobs.aggregator.watch.loop import Watch
from distobs.config import Settings
from distobs.protocol.wire import Digest, Welcome

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class Frontend:
    """What a script has asked for through `start_debug_server`."""

    fetch_timeout: float = 10.0
    socket: Path | None = None  # of the process that runs its own handlers
    routes: list[str] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    worker_ports: dict[int, int] = field(default_factory=dict)  # port: rank


class ServerContext(Protocol):
    """The part of `service.base.Service` that routes may use. `job` and `watch` change when a new job begins."""

    settings: Settings
    job: Job
    watch: Watch
    frontend: Frontend
    node_name: str
    control_token: str
    token_file: Path | None  # has the control token
    read_token: str
    aggregator_url: str | None

    @property
    def sibling_links(self) -> list[tuple[str, str]]: ...

    def on_scrape(self) -> None: ...

    def admit(self, digest: Digest, link: Link) -> Welcome: ...

    def say(self, lines: list[str], ranks: list[int]) -> None: ...


CONTEXT: web.AppKey[ServerContext] = web.AppKey("context")
