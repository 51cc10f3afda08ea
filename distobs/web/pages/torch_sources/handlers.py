"""Pages that show what one handler says on each rank."""

from __future__ import annotations

from typing import Any

import msgspec

from distobs.protocol.wire import Answer
from distobs.web.pages.page import Asking, Result, by_rank, split

MAX_SHOWN_CHARACTERS = 200_000


def parsed(answers: dict[int, Answer]) -> tuple[dict[int, Any], dict[int, Answer]]:
    good, failures = split(answers)
    found = {}
    for rank, answer in good.items():
        try:
            found[rank] = msgspec.json.decode(answer.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            failures[rank] = Answer.failure("error", f"its answer is not JSON: {error}")
    return found, failures


def _pretty(document: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(document)).decode()


def _shortened(text: str) -> str:
    if len(text) <= MAX_SHOWN_CHARACTERS:
        return text
    half = MAX_SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters left out; the JSON has them all]\n\n{text[-half:]}"


async def documents(handler: str, query: str, asking: Asking) -> Result:
    found, failures = parsed(await asking.job.fan_out.handler(handler, asking.ranks, asking.timeout, query))
    texts = {rank: _pretty(document) for rank, document in found.items()}
    shown = {"texts": {rank: _shortened(text) for rank, text in texts.items()}}
    return Result("texts.html", {"ranks": found}, lambda: by_rank(texts), asking.ranks, failures, shown)


async def wait_counters(asking: Asking) -> Result:
    result = await documents("wait_counter_values", "", asking)
    result.template = "wait_counters.html"
    return result


async def pyspy(asking: Asking) -> Result:
    asking.query.flag("nonblocking")  # accepted as torch does; only `native` ever pauses a rank
    options = {name: asking.query.flag(name) for name in ("native", "subprocesses")}
    query = "&".join(f"{name}=1" for name, wanted in options.items() if wanted)
    good, failures = split(await asking.job.fan_out.handler("pyspy_dump", asking.ranks, asking.timeout, query))
    texts = {rank: answer.text for rank, answer in good.items()}
    return Result(
        "pyspy.html", {"ranks": texts}, lambda: by_rank(texts), asking.ranks, failures, {"texts": texts, **options}
    )
