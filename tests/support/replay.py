"""Runs the real watch loop on given snapshots, with no job and on a clock of its own."""

import asyncio
import json
import lzma
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
from msgspec.structs import replace

from distobs import config
from distobs.aggregator.cluster.roster import Roster
from distobs.aggregator.job import Job
from distobs.aggregator.watch import episodes, evidence
from distobs.aggregator.watch import loop as watch
from distobs.aggregator.watch.webhook import request
from distobs.model.snapshot import Snapshot

HEALTHY_RUNS = Path(__file__).parent.parent / "healthy_runs"


class Round(msgspec.Struct):
    at: float
    snapshot: Snapshot


def recorded_rounds(name):
    lines = lzma.decompress((HEALTHY_RUNS / f"{name}.jsonl.xz").read_bytes()).splitlines()
    return [msgspec.json.decode(line, type=Round) for line in lines]


class ShownRoster(Roster):
    """One node, under `distobs run`."""

    members = (
        SimpleNamespace(digest=SimpleNamespace(supervised=True, cancelled=False), link=SimpleNamespace(is_remote=True)),
    )
    world_size = 0

    def states(self):
        return {}, []


class ShownJob(Job):
    """Its digests and details are those of the snapshot that it was last shown."""

    def __init__(self, settings):
        self.shown = Snapshot("replayed", 0)
        super().__init__(settings, "replayed", 0)
        self.roster = ShownRoster()

    def snapshot(self):
        thresholds = super().snapshot().thresholds
        return replace(self.shown, ranks=dict(self.shown.ranks), details={}, proven=[], thresholds=thresholds)

    async def detailed_snapshot(self, timeout, with_stacks=True, ranks=None):
        details = self.shown.details.items()
        details = {rank: replace(detail, stacks=detail.stacks if with_stacks else None) for rank, detail in details}
        return replace(self.snapshot(), details=details)


class Replay:
    """Keeps what the loop has printed, posted and logged, each finding that it made, and why it aborted the job."""

    def __init__(self, folder, **variables):
        self.now = 1000.0
        self.printed, self.posts, self.logged, self.warnings, self.findings = [], [], [], [], []
        self.statuses, self.aborted_for = set(), None
        self._loop = asyncio.new_event_loop()
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now)
        self._patches = [mock.patch.object(module, "time", clock) for module in (episodes, evidence, watch)]
        self._patches.append(mock.patch.object(watch, "SETTLE_SECONDS", 0))
        if "DISTOBS_WEBHOOK" not in variables:
            variables["DISTOBS_WEBHOOK"] = "http://127.0.0.1/never-connected-to"
            self._patches.append(mock.patch.object(request, "post", self._post))
        for patch in self._patches:
            patch.start()
        variables["DISTOBS_DIR"] = str(folder)
        self.job = ShownJob(config.load(variables))
        self.watch = watch.Watch(self.job, lambda lines, _: self.printed.append(lines), self.warnings.append, "node")
        self.watch.tracer.note = lambda episode: self.logged.append(episode.finding)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for patch in self._patches:
            patch.stop()
        self._loop.run_until_complete(self._loop.shutdown_default_executor())
        self._loop.close()

    async def _post(self, url, body, settings):
        self.posts.append(json.loads(body))

    @property
    def headlines(self):
        return [lines[0] for lines in self.printed]

    def show(self, snapshot, after=1.0, final=False):
        """One round of the loop, that many seconds after the last. Returns its findings."""
        self.now += after
        self.job.shown, self.job.roster.world_size = snapshot, snapshot.world_size
        self._loop.run_until_complete(self._look(final))
        self.findings += self.job.verdict.findings
        self.statuses.add(self.job.verdict.status)
        return self.job.verdict.findings

    async def _look(self, final):
        await self.watch.look(final)
        self.aborted_for = self.aborted_for or self.watch.abort_is_due()
        await self.watch.webhook.flush(60)

    def play(self, rounds):
        last = rounds[0].at
        for each in rounds:
            self.show(each.snapshot, after=each.at - last, final=each is rounds[-1])
            last = each.at
