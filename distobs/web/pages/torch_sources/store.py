"""/tcpstore: the keys of the job's store."""

from __future__ import annotations

from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult


async def store(request: PageRequest) -> PageResult:
    fetched = await request.job.fan_out.fetch("store", request.ranks, request.timeout)
    rows = next(iter(fetched.results), None)
    failures = fetched.failures
    keys = dict(rows) if isinstance(rows, list) else {}
    if not isinstance(rows, list) and not failures:
        failures = dict.fromkeys(request.ranks, Answer.failure("absent", rows or "the job has no TCPStore"))
    text = "".join(f"{key}: {value}\n" for key, value in keys.items())
    return PageResult("store.html", {"keys": keys}, request.ranks, failures, text=lambda: text)


ROUTES = [
    Page(
        path="/tcpstore",
        title="TCPStore",
        build=store,
        level=Level.READ,
        menu=MenuEntry(Heading.TORCH, "TCPStore", "the store's keys"),
        most_ranks=1,
    )
]
