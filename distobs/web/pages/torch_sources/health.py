"""The health checks. As in torch, a rank that calls itself unhealthy makes every rank dump its flight recorder."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlencode

from distobs.web.pages.page import Asking, Result, by_rank
from distobs.web.pages.torch_sources.handlers import documents

MAX_BACKENDS = 8


async def torchcomms(asking: Asking) -> Result:
    result = await documents("torchcomms_health_check", "", asking)
    return await _with_dumps(result, asking, "torchcomms_fr_dump_file", [""] if _unhealthy(result) else [])


async def c10d(asking: Asking) -> Result:
    result = await documents("c10d_health_check", "", asking)
    backends: set[str] = set()
    for said in _unhealthy(result).values():
        if isinstance(named := said.get("unhealthy_backends"), list):
            backends.update(backend for backend in named if backend and isinstance(backend, str))
    queries = [urlencode({"backend": backend}) for backend in sorted(backends)[:MAX_BACKENDS]]
    return await _with_dumps(result, asking, "fr_dump_file", queries)


def _unhealthy(result: Result) -> dict[int, dict[str, Any]]:
    answers = result.data["ranks"].items()
    return {rank: said for rank, said in answers if isinstance(said, dict) and not said.get("healthy", True)}


async def _with_dumps(result: Result, asking: Asking, handler: str, queries: list[str]) -> Result:
    """Calls the handler on every rank, once for each query, if the asker may make the ranks write files."""
    said: dict[int, list[str]] = {}
    if asking.may_act:
        for query in queries:
            answers = await asking.job.fan_out.handler(handler, asking.job.all_ranks, asking.timeout, query)
            for rank, answer in answers.items():
                said.setdefault(rank, []).append(f"{query}: {answer.text}" if query else answer.text)
    dumps = {rank: "\n".join(texts) for rank, texts in said.items()}
    result.data |= {"unhealthy": list(_unhealthy(result)), "dumps": dumps}
    result.shown["dump_withheld"] = bool(queries) and not asking.may_act
    result.template = "health.html"
    if dumps:
        health = result.text()
        result.text = lambda: f"{health}\n\nA rank is unhealthy, so the flight recorders were dumped:\n{by_rank(dumps)}"
    return result
