"""/tcpstore: the keys of the job's store."""

from __future__ import annotations

from distobs.protocol.requests import ListStore
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult


async def store(request: PageRequest) -> PageResult:
    gathered = await request.job.fan_out.ask(ListStore(), request.ranks, request.timeout)
    failures = gathered.failures
    keys = {}
    if isinstance(gathered.result, list):
        keys = dict(gathered.result)
    elif not failures:
        reason = gathered.result or "the job has no TCPStore"
        failures = dict.fromkeys(request.ranks, Answer.failure("absent", reason))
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
