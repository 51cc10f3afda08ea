"""What these pages share: calling one worker handler on each rank, and showing its answers."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from distobs.protocol.requests import CallHandler
from distobs.protocol.wire import Answer
from distobs.web.pages.page import PageRequest, PageResult, by_rank

MAX_SHOWN_CHARACTERS = 200_000


class Documents(NamedTuple):
    by_rank: dict[int, Any]  # JSON, in whatever shape the handler gave it
    failures: dict[int, Answer]


async def fetch_documents(request: PageRequest, handler: str, query: str = "") -> Documents:
    gathered = await request.job.fan_out.ask(CallHandler(handler, query), request.ranks, request.timeout)
    found = {}
    failures = dict(gathered.failures)
    for rank, answer in sorted(gathered.result.items()):
        try:
            found[rank] = msgspec.json.decode(answer.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            failures[rank] = Answer.failure("error", f"its answer is not JSON: {error}")
    return Documents(found, failures)


def _shortened(text: str) -> str:
    if len(text) <= MAX_SHOWN_CHARACTERS:
        return text
    half = MAX_SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters left out; the JSON has them all]\n\n{text[-half:]}"


def show_documents(request: PageRequest, documents: Documents, template: str = "texts.html") -> PageResult:
    found, failures = documents
    texts = {rank: msgspec.json.format(msgspec.json.encode(document)).decode() for rank, document in found.items()}
    shown = {"texts": {rank: _shortened(text) for rank, text in texts.items()}}
    return PageResult(template, {"ranks": found}, request.ranks, failures, shown, lambda: by_rank(texts))


async def show_texts(request: PageRequest, handler: str, query: str, template: str, **shown: object) -> PageResult:
    gathered = await request.job.fan_out.ask(CallHandler(handler, query), request.ranks, request.timeout)
    texts = {rank: answer.text for rank, answer in sorted(gathered.result.items())}
    shown["texts"] = texts
    return PageResult(template, {"ranks": texts}, request.ranks, gathered.failures, shown, lambda: by_rank(texts))
