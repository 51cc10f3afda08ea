"""What these pages share: calling one worker handler on each rank, and showing its answers."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from distobs.protocol.wire import Answer
from distobs.web.pages.page import PageRequest, PageResult, by_rank

MAX_SHOWN_CHARACTERS = 200_000


class Documents(NamedTuple):
    by_rank: dict[int, Any]  # JSON, in whatever shape the handler gave it
    failures: dict[int, Answer]


def split(answers: dict[int, Answer]) -> tuple[dict[int, Answer], dict[int, Answer]]:  # SHIM
    failures = {rank: answer for rank, answer in answers.items() if answer.reason}
    return {rank: answer for rank, answer in answers.items() if rank not in failures}, failures


async def fetch_documents(request: PageRequest, handler: str, query: str = "") -> Documents:
    good, failures = split(await request.job.fan_out.handler(handler, request.ranks, request.timeout, query))
    found = {}
    for rank, answer in good.items():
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
    good, failures = split(await request.job.fan_out.handler(handler, request.ranks, request.timeout, query))
    texts = {rank: answer.text for rank, answer in good.items()}
    shown["texts"] = texts
    return PageResult(template, {"ranks": texts}, request.ranks, failures, shown, lambda: by_rank(texts))
