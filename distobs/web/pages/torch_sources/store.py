"""/tcpstore: the keys of the job's store."""

from __future__ import annotations

from distobs.model.snapshot import RankState
from distobs.protocol.requests import TORCHRUN_HOSTS_STORE, ListStore, SilentStoreError
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult

_SILENT = f"{SilentStoreError.__name__}: "


async def store(request: PageRequest) -> PageResult:
    gathered = await request.job.fan_out.ask(ListStore(), request.ranks, request.timeout)
    failures = gathered.failures
    keys = {}
    silence = ""
    if isinstance(gathered.result, list):
        keys = dict(gathered.result)
    elif said := next((each.text for each in failures.values() if each.text.startswith(_SILENT)), ""):
        silence = said.removeprefix(_SILENT)
        if not silence.endswith(TORCHRUN_HOSTS_STORE):
            silence += f". {_host(request.job.snapshot().ranks.get(0))}"
        failures = dict.fromkeys(request.ranks, Answer.failure("unreachable", silence))
    elif not failures:
        reason = gathered.result or "the job has no TCPStore"
        failures = dict.fromkeys(request.ranks, Answer.failure("absent", reason))
    text = "".join(f"{key}: {value}\n" for key, value in keys.items())
    return PageResult("store.html", {"keys": keys}, request.ranks, failures, {"silence": silence}, lambda: text)


def _host(first: RankState | None) -> str:
    """Where to look. The rank through which the store was asked has nothing to do with its silence."""
    usual = "Rank 0 hosts the store, unless the script has made its own"
    if first and not first.alive:
        return f"{usual}, and rank 0 has ended."
    return f"{usual}, and rank 0 is stopped." if first and first.stopped_for else f"{usual}."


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
