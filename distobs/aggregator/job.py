"""The job as this process knows it: all of it on the aggregator, one node of it elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from distobs.aggregator.books.books import Books
from distobs.aggregator.cluster.fanout import BucketCounts, FanOut
from distobs.aggregator.cluster.process_limits import share_frames
from distobs.aggregator.cluster.roster import Member, Roster
from distobs.aggregator.control.coordinator import Coordinator
from distobs.aggregator.profiles import Profiles
from distobs.aggregator.progress import Progress
from distobs.aggregator.roles import AGGREGATOR, Role
from distobs.aggregator.watch.driver import DriverEnd
from distobs.aggregator.watch.episodes import Episodes
from distobs.aggregator.watch.habits import Habits
from distobs.config import Settings
from distobs.diagnosis import diagnose, job_state
from distobs.diagnosis.analysis import endings
from distobs.model.catalogue import SIZE_BUCKETS
from distobs.model.findings import Diagnosis
from distobs.model.flight_recorder import STANDING_STILL_SECONDS
from distobs.model.scale import policy_for
from distobs.model.snapshot import Frames, LostNode, RankDetail, RankState, Snapshot, Thresholds
from distobs.model.spans import Attributes, resource
from distobs.protocol.requests import Details, ReadRecorders, States
from distobs.protocol.wire import Verdict

SIGNAL_NEWS_SECONDS = 1.0  # a script's handler may fail this long before we hear of the signal
Say = Callable[[list[str], list[int]], None]  # takes lines, and the ranks whose nodes should print them too


@dataclass
class AttemptEnd:
    """What `distobs serve` told the agents when all ranks of an attempt had ended."""

    attempt: int
    summary: list[str]
    at: float
    awaits_scrape: bool  # the agents stay until they hear that a last one has come


class Job:
    """All that this process keeps about one job, used on the event loop. `distobs serve` makes one for each job."""

    def __init__(
        self, settings: Settings, run_id: str, attempt: int, role: Role = AGGREGATOR, say: Say = lambda *_: None
    ) -> None:
        self.settings = settings
        self.run_id = run_id
        self.role = role
        self.roster = Roster(attempt)
        self.fan_out = FanOut(self.roster)
        self.episodes = Episodes()
        self.habits = Habits()
        self.driver = DriverEnd()
        self.progress = Progress()
        self.books = Books(run_id, self.roster, self.fan_out, self.episodes)
        self.profiles = Profiles()
        self.coordinator = Coordinator(self.fan_out, lambda line: say([line], [0]))
        self.dump_sizes = {"incident": BucketCounts(SIZE_BUCKETS)}
        self.started = time.time_ns()
        self.trace_steps_lost = 0
        self.ranks_being_scraped = 0  # summed over the scrapes whose replies have not been sent
        self.lost_aggregator: LostNode | None = None
        self.relayed: Verdict | None = None  # the aggregator's last word, if that is elsewhere
        self.has_spokesman = False  # another node tells the log that both write to what concerns the whole job
        self.key: tuple[str, str | None] | None = None  # by which `distobs serve` tells it from the next job
        self.end: AttemptEnd | None = None
        self.verdict = diagnose(self.snapshot())

    @property
    def verdict(self) -> Diagnosis:
        return self._verdict

    @verdict.setter
    def verdict(self, verdict: Diagnosis) -> None:
        self._verdict = verdict
        self.judged_at = time.monotonic()

    @property
    def all_ranks(self) -> list[int]:
        return self.role.ranks(self.roster)

    @property
    def resource(self) -> Attributes:
        return resource(self.run_id, "job")

    def snapshot(self) -> Snapshot:
        states, lost = self.roster.states()
        settings = self.settings
        snapshot = Snapshot(
            run_id=self.run_id,
            world_size=self.roster.world_size,
            attempt=self.roster.attempt,
            cancelled=self._is_cancelled(),
            partial=not self.role.sees_whole_job,
            ranks=states,
            lost=[*lost, self.lost_aggregator] if self.lost_aggregator else lost,
            thresholds=Thresholds(
                settings.hang_after, settings.stall_after, settings.straggler_share, settings.growth_after
            ),
        )
        return self.driver.applied_to(snapshot)

    def _is_cancelled(self) -> bool:
        """Not if a rank had failed before: launchers and schedulers then end the rest of the job."""
        if self.relayed is not None and self.relayed.state == "cancelled":
            return True
        members = self.roster.members
        told_at = min((member.cancelled_at for member in members if member.digest.cancelled), default=None)
        if told_at is None:
            return False
        ended = ((member, state.ending) for member in members for state in member.states if state.ending)
        failed_at = (member.heard_at - ending.age for member, ending in ended if endings.is_own_failure(ending))
        return all(at > told_at - SIGNAL_NEWS_SECONDS for at in failed_at)

    def state(self, snapshot: Snapshot) -> str:
        """A job that is being aborted has failed, whatever its ranks show."""
        return "failed" if self.verdict.state == "failed" else job_state(snapshot)

    async def detailed_snapshot(
        self, timeout: float, with_stacks: bool = True, ranks: list[int] | None = None
    ) -> Snapshot:
        """In a large job, the fewer the ranks that are asked, the more each tells."""
        among = len(ranks) if ranks and policy_for(self.roster.world_size).rations_details else 0
        known_frames: dict[Frames, Frames] = {}

        def shrink(member: Member, reply: list[tuple[RankState, RankDetail]]) -> list[tuple[RankState, RankDetail]]:
            if member.link.is_remote:
                share_frames((detail for _, detail in reply), known_frames)
            return reply

        if any(map(_needs_recorder, self.roster.states().known.values())):
            # Of every rank, as the recorder's numbers can be compared only with each other.
            await self.fan_out.ask(ReadRecorders(), ranks or self.all_ranks, timeout / 2)
        gathered = await self.fan_out.ask(Details(with_stacks, among), ranks or self.all_ranks, timeout, shrink)
        snapshot = self.snapshot()
        for rank in gathered.failures:
            member = self.roster.holder(rank)
            if rank in snapshot.ranks and member and rank in member.evidence:
                snapshot.details[rank] = member.evidence[rank]
        for state, detail in gathered.result:
            if state.rank in snapshot.ranks and state.pid == snapshot.ranks[state.rank].pid:
                snapshot.ranks[state.rank] = state
                snapshot.details[state.rank] = detail
        return self.driver.applied_to(snapshot)

    async def refresh_digests(self, timeout: float) -> None:
        """Fetches what deltas leave out. All nodes are asked at once, so that their trends cover the same steps."""

        def hand_to_member(member: Member, states: list[RankState]) -> list[RankState]:
            member.refresh(states)
            return []

        await self.fan_out.ask(States(), self.all_ranks, timeout, hand_to_member)

    @contextmanager
    def scraping(self, ranks: list[int]) -> Iterator[None]:
        self.ranks_being_scraped += len(ranks)
        try:
            yield
        finally:
            self.ranks_being_scraped -= len(ranks)

    def expect_dumps(self, kinds: Iterable[str]) -> None:
        """Starts their series at 0."""
        for kind in kinds:
            self.dump_sizes.setdefault(kind, BucketCounts(SIZE_BUCKETS))

    def count_dump(self, kind: str, size: int) -> None:
        self.expect_dumps([kind])
        self.dump_sizes[kind].add(size)


def _needs_recorder(state: RankState) -> bool:
    """It stands still, and only torch's flight recorder knows its operations."""
    is_blind = "collectives" in state.blind and state.membership == "joined" and state.ending is None
    return state.from_recorder or (is_blind and state.idle >= STANDING_STILL_SECONDS)
