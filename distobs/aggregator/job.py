"""The job as this process knows it: all of it on the aggregator, one node of it elsewhere."""

from __future__ import annotations

import time

from distobs.aggregator.cluster.fanout import FanOut, Tally
from distobs.aggregator.cluster.roster import Roster
from distobs.aggregator.control.coordinator import Coordinator
from distobs.aggregator.profiles import Profiles
from distobs.aggregator.progress import Progress
from distobs.aggregator.watch.episodes import Episodes
from distobs.config import Settings
from distobs.diagnosis import diagnose
from distobs.model import scale
from distobs.model.catalogue import SIZE_BUCKETS
from distobs.model.findings import Diagnosis
from distobs.model.snapshot import LostNode, Snapshot, Thresholds
from distobs.model.spans import Attributes, resource


class Job:
    def __init__(self, settings: Settings, run_id: str, attempt: int, partial: bool) -> None:
        self.settings, self.run_id, self.partial = settings, run_id, partial
        self.roster = Roster(attempt)
        self.fan_out = FanOut(self.roster)
        self.episodes = Episodes()
        self.progress = Progress()
        self.profiles = Profiles()
        self.coordinator: Coordinator | None = None  # made by the first request to change the job
        self.dump_sizes: dict[str, Tally] = {}
        self.started, self.trace_steps_lost = time.time_ns(), 0
        self.lost_aggregator: LostNode | None = None
        self.verdict = diagnose(self.snapshot())

    @property
    def verdict(self) -> Diagnosis:
        return self._verdict

    @verdict.setter
    def verdict(self, verdict: Diagnosis) -> None:
        self._verdict, self.judged_at = verdict, time.monotonic()

    @property
    def all_ranks(self) -> list[int]:
        """Those that a request without `ranks` is about."""
        if self.partial:
            return sorted(rank for member in self.roster.members for rank in member.ranks)
        return list(range(self.roster.world_size))

    @property
    def resource(self) -> Attributes:
        return resource(self.run_id, "job")

    def snapshot(self) -> Snapshot:
        (states, lost), settings = self.roster.states(), self.settings
        return Snapshot(
            run_id=self.run_id,
            world_size=self.roster.world_size,
            attempt=self.roster.attempt,
            cancelled=any(member.digest.cancelled for member in self.roster.members),
            partial=self.partial,
            ranks=states,
            lost=[*lost, self.lost_aggregator] if self.lost_aggregator else lost,
            thresholds=Thresholds(
                settings.hang_after, settings.stall_after, settings.straggler_share, settings.growth_after
            ),
        )

    async def detailed_snapshot(
        self, timeout: float, with_stacks: bool = True, ranks: list[int] | None = None
    ) -> Snapshot:
        """In a large job, the fewer the ranks that are asked, the more each tells."""
        among = {"among": len(ranks)} if ranks and scale.is_large(self.roster.world_size) else {}
        fetched = await self.fan_out.fetch(
            "details", ranks or self.all_ranks, timeout, with_stacks=with_stacks, **among
        )
        snapshot = self.snapshot()
        for rank in fetched.failures:
            if rank in snapshot.ranks and (member := self.roster.holder(rank)) and rank in member.evidence:
                snapshot.details[rank] = member.evidence[rank]
        for state, detail in (pair for result in fetched.results for pair in result):
            if state.rank in snapshot.ranks and state.pid == snapshot.ranks[state.rank].pid:
                snapshot.ranks[state.rank], snapshot.details[state.rank] = state, detail
        return snapshot

    async def refresh_digests(self, timeout: float) -> None:
        """Fetches what deltas leave out. All nodes are asked at once, so that their trends cover the same steps."""
        await self.fan_out.fetch("states", self.all_ranks, timeout)

    def count_dump(self, kind: str, size: int) -> None:
        self.dump_sizes.setdefault(kind, Tally(SIZE_BUCKETS)).add(size)
