"""What Prometheus asks for."""

from __future__ import annotations

import asyncio
import gzip
import re
import zlib

from aiohttp import web

from distobs.aggregator.metrics import federation
from distobs.export import prometheus
from distobs.host.addresses import host_and_port
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.query import Query, rank_in_path
from distobs.web.responses import as_json

DEFAULT_TIMEOUT_SECONDS = 10.0
LONGEST_FETCH_SECONDS = 5.0
# A larger exposition is sent bit by bit, since each copy of it would take the memory that rank 0 has to spare.
STREAMED_BYTES = 4 << 20
PARTS_PER_WRITE = 128
MAX_STREAMED_BYTES = 400 << 20  # to all scrapers at once; the first is served at any size
STREAM_SECONDS = 60.0
_streams: list[int] = []  # their sizes; they share this process's memory, whichever job they are of


def _timeout(request: web.Request) -> float:
    """Part of the scraper's time, so that the reply still arrives."""
    try:
        allowed = float(request.headers.get("X-Prometheus-Scrape-Timeout-Seconds", DEFAULT_TIMEOUT_SECONDS))
    except ValueError:
        allowed = DEFAULT_TIMEOUT_SECONDS
    return min(LONGEST_FETCH_SECONDS, 0.7 * allowed) if allowed > 0 else LONGEST_FETCH_SECONDS


def _wants_openmetrics(request: web.Request) -> bool:
    return prometheus.wants_openmetrics(request.headers.get("Accept", ""))


async def _exposition(request: web.Request, parts: list[bytes]) -> web.StreamResponse:
    headers = {
        "Content-Type": prometheus.OPENMETRICS if _wants_openmetrics(request) else prometheus.CLASSIC,
        "Vary": "Accept, Accept-Encoding",
    }
    if re.search(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", request.headers.get("Accept-Encoding", "")):
        headers["Content-Encoding"] = "gzip"
    size = sum(map(len, parts))
    if size > STREAMED_BYTES:
        return await _stream(request, parts, size, headers)
    body = b"".join(parts)
    return web.Response(body=gzip.compress(body, 1) if "Content-Encoding" in headers else body, headers=headers)


async def _stream(request: web.Request, parts: list[bytes], size: int, headers: dict[str, str]) -> web.StreamResponse:
    if _streams and sum(_streams) + size > MAX_STREAMED_BYTES:
        text = f"distobs: over {MAX_STREAMED_BYTES >> 20} MiB of metrics are being sent; scrape the agents at /sd\n"
        raise web.HTTPTooManyRequests(text=text, headers={"Retry-After": "1"})
    response = web.StreamResponse(headers=headers)
    packer = zlib.compressobj(1, wbits=16 + zlib.MAX_WBITS) if "Content-Encoding" in headers else None

    async def write() -> None:
        await response.prepare(request)
        for start in range(0, len(parts), PARTS_PER_WRITE):
            chunk = b"".join(parts[start : start + PARTS_PER_WRITE])
            await response.write(packer.compress(chunk) if packer else chunk)
            await asyncio.sleep(0)
        await response.write_eof(packer.flush() if packer else b"")

    _streams.append(size)
    try:
        await asyncio.wait_for(write(), STREAM_SECONDS)
    except asyncio.TimeoutError:
        if request.transport is not None:
            request.transport.abort()
    finally:
        _streams.remove(size)
    return response


async def metrics(request: web.Request) -> web.StreamResponse:
    context = request.app[CONTEXT]
    job = context.job
    query = Query(request.query, ("level", "ranks"))
    rank = rank_in_path(request, job)
    level = query.choice("level", ("rank", "job"))
    if rank is None:
        ranks = [] if level == "job" else query.ranks(job) or job.all_ranks
        context.on_scrape()
    else:
        ranks = [rank]
    with job.scraping(ranks):
        parts = await federation.federate(job, ranks, _timeout(request), _wants_openmetrics(request), rank is None)
        return await _exposition(request, parts)


async def node_metrics(request: web.Request) -> web.StreamResponse:
    level = Query(request.query, ("level",)).choice("level", ("rank", "job"))
    context = request.app[CONTEXT]
    context.on_scrape()
    ranks = [] if level == "job" else federation.ranks_of_node(context.job, context.node_name)
    parts = await federation.federate(context.job, ranks, _timeout(request), _wants_openmetrics(request))
    return await _exposition(request, parts)


async def service_discovery(request: web.Request) -> web.Response:
    """The aggregator is named as the asker reached it, and the other agents by the address that they came from."""
    targets = [request.host]
    for member in request.app[CONTEXT].job.roster.members:
        if member.link.is_remote and member.digest.port and not (member.link.closed and member.has_ended):
            targets.append(host_and_port(member.link.address.removeprefix("::ffff:"), member.digest.port))
    labels = {"__metrics_path__": "/node/metrics"}
    if request.app[CONTEXT].settings.tls_cert:
        labels["__scheme__"] = "https"
    return as_json([{"targets": [target], "labels": labels} for target in targets])


_MENU = MenuEntry(Heading.CONTROL, "Metrics", "what Prometheus scrapes")
ROUTES = [
    Endpoint("/metrics", metrics, Level.METRICS, quota="scrapes", polled=True, per_rank=True, menu=_MENU),
    Endpoint("/node/metrics", node_metrics, Level.METRICS, quota="scrapes", polled=True),
    Endpoint("/sd", service_discovery, Level.METRICS, quota="scrapes", polled=True),
]
