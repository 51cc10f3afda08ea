"""How an agent's address is written."""

from __future__ import annotations

import socket

from distobs.config import Settings


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(settings: Settings, host: str, port: int) -> str:
    return f"{settings.scheme}://{host_and_port(host, port)}"


def own_url(settings: Settings, port: int, anywhere: str = "") -> str:
    """`anywhere` stands for the host's name if the server listens on all addresses."""
    bind = settings.bind
    host = bind if bind and bind not in ("0.0.0.0", "::") else anywhere or socket.gethostname()
    return url_of(settings, host, port)
