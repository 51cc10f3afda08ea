"""How an agent's address is written."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket

from distobs.config import Settings


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(settings: Settings, host: str, port: int) -> str:
    return f"{settings.scheme}://{host_and_port(host, port)}"


def own_host() -> str:
    """What other machines can reach this one by. A Pod's name resolves only inside it."""
    name = socket.gethostname()
    return numeric_address(name) if "KUBERNETES_SERVICE_HOST" in os.environ else name


@functools.cache
def numeric_address(name: str) -> str:
    """The name itself if it has none that is of use elsewhere. It may wait for DNS, but a Pod has a hosts file."""
    with contextlib.suppress(OSError, ValueError):
        for *_, address in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM):
            found = ipaddress.ip_address(address[0])
            if not found.is_loopback and not found.is_link_local:
                return str(found)
    return name


def own_url(settings: Settings, port: int, anywhere: str = "") -> str:
    """`anywhere` stands for the host's name if the server listens on all addresses."""
    bind = settings.bind
    host = bind if bind and bind not in ("0.0.0.0", "::") else anywhere or own_host()
    return url_of(settings, host, port)


def pages_url(settings: Settings, port: int) -> str:
    """The aggregator's address for people. Agents and commands use its own."""
    return settings.public_url or own_url(settings, port)
