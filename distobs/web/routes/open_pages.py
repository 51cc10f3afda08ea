"""What live.js asks for a page that is open: whether it is out of date, and how the job has ended.

The agent goes right after the job, and waits for no browser. So a page asks beforehand, and is answered at the end.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from aiohttp import web

from distobs.aggregator.job import Job
from distobs.aggregator.overview import ENDINGS, caveats, how_it_ended
from distobs.model.ranks import name_ranks
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint
from distobs.web.pages.overview import home
from distobs.web.query import Query
from distobs.web.rendering import standing
from distobs.web.responses import as_json

HOLD_SECONDS = 25.0  # proxies give up on a silent request after 30 s or more
SHARED_SECONDS = 1.0  # the server may stay for a last scrape, and learn more meanwhile


@dataclass
class Closing:
    """Whether the server is about to go, and the last overview, which is made once for all. Used on the event loop."""

    announced: asyncio.Event = field(default_factory=asyncio.Event)
    overview: str | None = None
    made_at: float = 0.0


CLOSING = web.AppKey("closing", Closing)


def _status(job: Job) -> dict[str, object]:
    return {
        "run_id": job.run_id,
        "attempt": job.roster.attempt,
        "status": job.verdict.status,
        "standing": standing(job.verdict),
        "caveats": caveats(job),
        "ended": how_it_ended(job),
    }


async def status(request: web.Request) -> web.Response:
    Query(request.query, ())
    return as_json(_status(request.app[CONTEXT].job))


async def last_status(request: web.Request) -> web.Response:
    """The status and the overview, once the server is about to go. Until then a 204, after a wait."""
    Query(request.query, ())
    closing = request.app[CLOSING]
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(closing.announced.wait(), HOLD_SECONDS)
    if not closing.announced.is_set() or request.transport is None:
        return web.Response(status=204)
    if closing.overview is None or time.monotonic() - closing.made_at > SHARED_SECONDS:
        closing.overview = (await home(request.clone(rel_url="/"))).text
        closing.made_at = time.monotonic()
    job = request.app[CONTEXT].job
    response = as_json(_status(job) | {"farewell": how_it_ended(job) or _left_early(job), "overview": closing.overview})
    response.enable_compression()  # what the socket has not taken when the process ends is lost
    return response


def _left_early(job: Job) -> str:
    """This node's ranks have ended before the others', or `distobs serve` was stopped."""
    living = [rank for rank, state in job.snapshot().ranks.items() if state.alive]
    what = f"The job {ENDINGS[job.verdict.state]}" if job.verdict.state in ENDINGS else "distobs has stopped here"
    return f"{what}, and the end of {name_ranks(living)} was not seen" if living else what


ROUTES = [
    Endpoint("/api/v1/status", status, Level.READ, polled=True),
    Endpoint("/api/v1/status/last", last_status, Level.READ, quota="open pages", traced=False),
]
