"""The key in the job's store that leads to the aggregator."""

from __future__ import annotations

import json
import socket
from typing import NamedTuple

from distobs.agent import tcp_store
from distobs.config import Settings
from distobs.host.addresses import url_of

STORE_KEY = b"distobs/aggregator"


class Published(NamedTuple):
    urls: list[str]  # at one of which the aggregator may be
    token: str


async def publish(address: str, bind: str | None, port: int, token: str) -> None:
    """The store is open to anyone, so the token in it allows only registering and reading."""
    async with tcp_store.connect(address) as client:
        hosts = [bind]
        if bind is None or bind in ("0.0.0.0", "::"):
            # Over loopback the store is on this machine, and the others know best how to reach that.
            beside_store = client.local_address.startswith(("127.", "::1", "::ffff:127."))
            hosts = [None] if beside_store else [client.local_address, socket.gethostname()]
        await client.set(STORE_KEY, json.dumps({"hosts": hosts, "port": port, "token": token}).encode())


async def find(address: str, settings: Settings) -> Published:
    if settings.aggregator:
        return Published([settings.aggregator], settings.token or "")
    if not tcp_store.is_tcp(address):
        raise tcp_store.StoreError("the job has no TCPStore to find it through; set DISTOBS_AGGREGATOR")
    async with tcp_store.connect(address) as client:
        published = await client.get(STORE_KEY)
    if published is None:
        return Published([], "")
    said = json.loads(published)
    hosts = [host or tcp_store.host_of(address) for host in said["hosts"][:4]]
    return Published([url_of(settings, host, int(said["port"])) for host in hosts], str(said["token"]))
