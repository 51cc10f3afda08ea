"""The names of `torch.distributed.debug._frontend` that handlers are written with."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from distobs.debug import _client


@dataclass(slots=True)
class Response:
    status_code: int
    text: str

    def raise_for_status(self) -> None:
        if self.status_code != 200:
            raise RuntimeError(f"HTTP {self.status_code}: {self.text}")

    def json(self) -> Any:
        return json.loads(self.text)


@dataclass(slots=True)
class NavLink:
    path: str
    label: str


@dataclass(slots=True)
class Route:
    path: str
    handler: Callable[[HTTPRequestHandler], bytes]


class DebugHandler(ABC):
    """Adds pages, and optionally a periodic dump."""

    fetch_timeout: float = 60.0

    @abstractmethod
    def routes(self) -> list[Route]: ...

    @abstractmethod
    def nav_links(self) -> list[NavLink]: ...

    def templates(self) -> dict[str, str]:
        """Jinja templates by name. They may extend `base.html`, and are autoescaped."""
        return {}

    def dump(self) -> str | None:
        """The text of a periodic dump, or None for no file."""
        return None

    def dump_filename(self) -> str:
        return type(self).__name__.lower()


class FrontendServer:
    """What a route's handler finds as `request.frontend`. It owns the templates, which the requests' threads share."""

    def __init__(self, handlers: list[DebugHandler]) -> None:
        from distobs.web import rendering

        links = [(link.path, link.label) for handler in handlers for link in handler.nav_links()]
        self._templates = rendering.environment({n: t for handler in handlers for n, t in handler.templates().items()})
        self._navigation: dict[str, object] = {}
        self._templates.globals.update(own_links=links, navigation=self._navigation)
        self._templates.globals.update(zip=zip, enumerate=enumerate, format_json=format_json)

    def render_template(self, template: str, **kwargs: object) -> bytes:
        return self._templates.get_template(template).render(**kwargs).encode()


class HTTPRequestHandler(BaseHTTPRequestHandler):
    """What a route's handler is called with."""

    frontend: FrontendServer

    def get_path(self) -> str:
        return urlsplit(self.path).path

    def get_raw_query(self) -> str:
        return urlsplit(self.path).query

    def get_query(self) -> dict[str, list[str]]:
        return parse_qs(self.get_raw_query())

    def get_query_arg(self, name: str, default: object = None, type: Callable[[str], object] = str) -> object:
        values = self.get_query().get(name)
        try:
            return default if values is None else type(values[0])
        except ValueError as error:
            raise BadArgumentError(f"bad argument {name!r}: {error}") from None


class BadArgumentError(ValueError):
    pass


def fetch_all(endpoint: str, args: str = "", *, timeout: float = 60.0) -> tuple[list[str], list[Response]]:
    """Call a worker handler on every rank. Returns each rank's address and reply, in order of rank, as torch's does."""
    fetched = _client.call_all(endpoint, args, timeout)
    addresses = [f"{fetched.base}/ranks/{reply['rank']}/handler/{endpoint}?{args}" for reply in fetched.replies]
    return addresses, [Response(reply["status"], reply["text"]) for reply in fetched.replies]


def format_json(blob: str) -> str:
    return json.dumps(json.loads(blob), indent=2)


def format_fetch_summary(addrs: list[str], resps: list[Response]) -> str | None:
    """Which ranks failed and why, or None if none did."""
    reasons = [f"  Rank {rank}: {reply.text}" for rank, reply in enumerate(resps) if reply.status_code != 200]
    headline = f"PARTIAL DATA: {len(addrs) - len(reasons)}/{len(addrs)} workers responded"
    return "\n".join([headline, *reasons]) if reasons else None
