"""The health checks. As in torch, a rank that calls itself unhealthy makes every rank dump its flight recorder."""

from __future__ import annotations

from urllib.parse import urlencode

from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult, by_rank
from distobs.web.pages.torch_sources.handlers import Documents, fetch_documents, show_documents

MAX_BACKENDS = 8


async def torchcomms(request: PageRequest) -> PageResult:
    documents = await fetch_documents(request, "torchcomms_health_check")
    return await _with_dumps(request, documents, "torchcomms_fr_dump_file", [""] if _unhealthy(documents) else [])


async def c10d(request: PageRequest) -> PageResult:
    documents = await fetch_documents(request, "c10d_health_check")
    backends: set[str] = set()
    for rank in _unhealthy(documents):
        named = documents.by_rank[rank].get("unhealthy_backends")
        if isinstance(named, list):
            backends.update(backend for backend in named if backend and isinstance(backend, str))
    queries = [urlencode({"backend": backend}) for backend in sorted(backends)[:MAX_BACKENDS]]
    return await _with_dumps(request, documents, "fr_dump_file", queries)


def _unhealthy(documents: Documents) -> list[int]:
    return [
        rank for rank, said in documents.by_rank.items() if isinstance(said, dict) and not said.get("healthy", True)
    ]


async def _with_dumps(request: PageRequest, documents: Documents, handler: str, queries: list[str]) -> PageResult:
    """Calls the handler on every rank, once for each query, if the asker may make the ranks write files."""
    withheld = bool(queries) and not request.allows(Level.PROFILE)
    said: dict[int, list[str]] = {}
    not_dumped: set[int] = set()
    if not withheld:
        for query in queries:
            answers = await request.job.fan_out.handler(handler, request.job.all_ranks, request.timeout, query)
            for rank, answer in answers.items():
                said.setdefault(rank, []).append(f"{query}: {answer.text}" if query else answer.text)
                if answer.reason:
                    not_dumped.add(rank)
    dumps = {rank: "\n".join(texts) for rank, texts in said.items()}
    result = show_documents(request, documents, "health.html")
    result.data = {**result.data, "unhealthy": _unhealthy(documents), "dumps": dumps}
    result.shown = {**result.shown, "dump_withheld": withheld, "not_dumped": sorted(not_dumped)}
    if dumps:
        health = result.text()
        result.text = lambda: (
            f"{health}\n\nA rank is unhealthy, so all were asked to dump their recorders:\n{by_rank(dumps)}"
        )
    return result


_C10D_MENU = MenuEntry(Heading.TORCH, "c10d health", "of the back ends")
_TORCHCOMMS_MENU = MenuEntry(Heading.TORCH, "Health", "of TorchComms")
ROUTES = [
    Page("/c10d_health_check", "c10d health", c10d, Level.READ, _C10D_MENU),
    Page("/torchcomms_health_check", "TorchComms health", torchcomms, Level.READ, _TORCHCOMMS_MENU),
]
