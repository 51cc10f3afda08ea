"""An aggregator with simulated ranks, for the overview at sizes that one machine cannot run."""

import asyncio
import contextlib
import math
import random
import threading
import time

from distobs import config
from distobs.aggregator.cluster.links import LocalLink
from distobs.model.runs.work import Work, Workload
from distobs.model.snapshot import RankState, Window
from distobs.protocol.wire import Digest
from distobs.service.standalone import Standalone

SECONDS = 90
_LINK = LocalLink(None)


def _state(rank, host, step, slow, noise):
    late = 0.3 if rank == slow else noise.uniform(0, 0.02)
    window = Window(4, 4.0, 4 * (0.36 - late), 4 * (0.04 + late), forward=0.72, backward=1.4, optimizer=0.24)
    return RankState(
        rank=rank,
        host=host,
        node=host,
        pid=1000 + rank,
        uptime=step + 0.04 * math.sin(step) + 60,
        membership="joined",
        steps=step,
        step_seconds=1.0,
        step_age=0.1,
        samples=16 * step,
        loss=repr(2 + 6 / math.sqrt(step) + noise.uniform(0, 0.2)),
        work=Work(step, 16 * step, 16 * 2048 * step, 4e14 * step),
        workload=Workload(device="NVIDIA H100 80GB HBM3"),
        windows=[window] * 8,
        rss=int(noise.uniform(10, 11) * 2**30),
    )


class Fleet:
    """The real server and rules, on a loopback port. Only the digests are made up; rank `slow` has slow input."""

    def __init__(self, world_size, per_node=8, slow=None, host="gpu-{:04}", folder="/nonexistent"):
        self._world_size, self._per_node, self._slow, self._host = world_size, per_node, slow, host
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        variables = {"DISTOBS_BIND": "127.0.0.1", "DISTOBS_RUN_ID": "simulated", "DISTOBS_DIR": str(folder)}
        self.port = self.run(self._start(config.load(variables)))
        self.url = f"http://127.0.0.1:{self.port}"

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, settings):
        self.service = Standalone(settings)
        self.service.console.say = lambda lines: None
        self.job, noise, self._digests = self.service.job, random.Random(0), []
        for first in range(0, self._world_size, self._per_node):
            host = self._host.format(first // self._per_node)
            ranks = range(first, min(first + self._per_node, self._world_size))
            states = [_state(rank, host, SECONDS, self._slow, noise) for rank in ranks]
            self._digests.append(Digest(host, host, 0, "epoch", self._world_size, states))
        self._report()
        past = self.job.snapshot()
        for step in range(1, SECONDS):
            past.ranks = {rank: _state(rank, "", step, self._slow, noise) for rank in range(min(4, self._world_size))}
            for state in past.ranks.values():
                state.work.samples = state.work.samples * self._world_size // len(past.ranks)
                state.work.tokens = state.work.tokens * self._world_size // len(past.ranks)
            self.job.progress.note(past, time.monotonic() - SECONDS + step)
        await self.service.watch.look()
        self.silent = set()  # the hosts that report no more
        self._reporting = asyncio.create_task(self._keep_reporting())
        await self.service.server.start(None)
        return await self.service.server.listen(0)

    def _report(self, silent=()):
        for digest in self._digests:
            if digest.host not in silent:
                self.job.roster.accept(digest, _LINK)

    async def _keep_reporting(self):
        while True:
            self._report(self.silent)
            self.job.verdict = self.job.verdict  # as if the rules had run again
            await asyncio.sleep(1)

    async def _stop(self):
        self._reporting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._reporting
        await self.service.server.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
