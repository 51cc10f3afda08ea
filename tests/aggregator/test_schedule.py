"""When a large job's nodes are asked for a full refresh, on a simulated node and clock."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request

from distobs import config
from distobs.aggregator.watch import schedule
from distobs.model.scale import policy_for
from distobs.model.snapshot import RankState
from distobs.protocol.wire import Digest
from distobs.service.standalone import Standalone
from distobs.web.context import CONTEXT
from distobs.web.routes.metrics import metrics

RANKS = 512
DUE = policy_for(RANKS).refresh_seconds


@pytest.mark.parametrize(
    ("path", "scrape_is", "seconds", "refreshes"),
    [
        ("/metrics", "waiting", DUE, 0),
        ("/metrics", "waiting", DUE + schedule.LONGEST_DELAY_SECONDS, 1),
        ("/metrics", "answered", DUE, 1),
        ("/metrics", "abandoned", DUE, 1),
        ("/metrics?ranks=0-7", "waiting", DUE, 1),
    ],
)
def test_a_full_refresh_waits_a_while_for_a_scrape_of_the_whole_job(path, scrape_is, seconds, refreshes, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0, process_time=lambda: 0.0)
    monkeypatch.setattr(schedule, "time", clock)

    async def count_refreshes():
        asked, may_answer = asyncio.Event(), asyncio.Event()

        async def ask(*_):
            asked.set()
            await may_answer.wait()
            return []

        service = Standalone(config.load({}))
        digest = Digest("node", "host", 1, "epoch", RANKS, [RankState(rank) for rank in range(RANKS)])
        service.job.roster.accept(digest, mock.Mock(is_remote=False, closed=False, ask=ask))
        service.job.refresh_digests = mock.AsyncMock()
        rounds = schedule.Schedule(service.job)
        assert await rounds.is_due()  # because all nodes now report

        scrape = asyncio.create_task(metrics(make_mocked_request("GET", path, app={CONTEXT: service})))
        await asyncio.wait_for(asked.wait(), 60)
        if scrape_is == "answered":
            may_answer.set()
            assert (await scrape).status == 200
        elif scrape_is == "abandoned":
            scrape.cancel()
            await asyncio.wait([scrape])
        clock.monotonic = lambda: seconds
        await rounds.is_due()
        return service.job.refresh_digests.await_count

    assert asyncio.run(count_refreshes()) == refreshes
