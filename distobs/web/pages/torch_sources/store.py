"""/tcpstore: the keys of the job's store."""

from __future__ import annotations

from distobs.protocol.wire import Answer
from distobs.web.pages.page import Asking, Result


async def store(asking: Asking) -> Result:
    fetched = await asking.job.fan_out.fetch("store", asking.ranks, asking.timeout)
    rows, failures = next(iter(fetched.results), None), fetched.failures
    keys = dict(rows) if isinstance(rows, list) else {}
    if not isinstance(rows, list) and not failures:
        failures = dict.fromkeys(asking.ranks, Answer.failure("absent", rows or "the job has no TCPStore"))
    return Result(
        "store.html",
        {"keys": keys},
        lambda: "".join(f"{key}: {value}\n" for key, value in keys.items()),
        asking.ranks,
        failures,
    )
