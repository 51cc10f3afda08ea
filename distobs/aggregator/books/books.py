"""The books of one run, from which its record is made."""

from __future__ import annotations

import asyncio
import math
import time

from msgspec.structs import replace

from distobs import __version__
from distobs.aggregator.books import restarts, ways
from distobs.aggregator.books.attempt_time import RankReading, attempt_time, readings
from distobs.aggregator.books.counters import CategoryCounters
from distobs.aggregator.books.history import History, Standing, thinned
from distobs.aggregator.books.limits import MOST_NAME_BYTES, cut, cut_all, within_size
from distobs.aggregator.books.past_findings import PastFindings, Troubles, joined
from distobs.aggregator.books.stalls import Stalls
from distobs.aggregator.cluster.fanout import FanOut
from distobs.aggregator.cluster.roster import Roster
from distobs.aggregator.watch.episodes import Episodes
from distobs.model.findings import Finding
from distobs.model.runs.ledger import RankWays
from distobs.model.runs.parts import Split
from distobs.model.runs.record import LIVE_STATES, MAX_HOSTS, Attempt, Line, Mfu, RunRecord, restarts_after
from distobs.model.snapshot import RankState
from distobs.protocol.requests import ReadEnvironment, ReadWays
from distobs.runs.reporting import furthest_step, total_split
from distobs.runs.work import JobWork, job_work
from distobs.source_list import OPTIONAL_SOURCES

ASKING_SECONDS = 1.0


class Books:
    """Owns the run's attempts, history and findings. Used on the event loop.

    The current attempt is worked out afresh from the ranks' ledgers at each `note`, so a missed one loses nothing.
    """

    def __init__(self, run_id: str, roster: Roster, fan_out: FanOut, episodes: Episodes) -> None:
        self.run_id = run_id
        self.ray_job: str | None = None
        self.state = "starting"
        self.inherited: list[Finding] = []  # of the attempts that another aggregator watched
        self.counters = CategoryCounters()
        self._roster = roster
        self._fan_out = fan_out
        self._episodes = episodes
        self._earlier: list[Attempt] = []
        self._earlier_lines: dict[str, list[Line]] = {}
        self._history = History()
        self._findings = PastFindings()
        self._hosts: dict[str, None] = {}  # an ordered set
        self._command: list[str] = []
        self._variables: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        self._mfu: Mfu | None = None
        self._lost_seconds = 0.0  # to findings, as far as it has been booked
        self._until = -math.inf  # the end of what has been booked, by this process's clock
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._number = self._roster.attempt
        self._not_before = self._until
        self._current: Attempt | None = None  # as if it were the run's first
        self._stalls = Stalls()
        self._ways: dict[int, RankWays] = {}
        self._work = JobWork()
        self._knows_environment = False
        self._history.begin_attempt()

    @property
    def attempts(self) -> list[Attempt]:
        if self._current is None:
            return self._earlier
        seen = self._current.traits
        traits = replace(ways.job_traits(list(self._ways.values())), on_device=seen.on_device, blind=seen.blind)
        earlier = restarts.caught_up(self._earlier, self._current)
        return [*earlier, restarts.after(earlier, replace(self._current, traits=traits))]

    @property
    def restart_count(self) -> int:
        return restarts_after(self._earlier)

    def take_over(self, stored: RunRecord) -> None:
        """Goes on from the record of the run's earlier attempts, or of an aggregator that this one replaces."""
        attempts = list(stored.attempts)
        if attempts and attempts[-1].key in {member.digest.generation for member in self._roster.members}:
            same = attempts.pop()
            self._stalls.inherit(same.seconds.get("stalled", 0.0))
            self._not_before = time.monotonic() - (time.time() - same.started)
        elif attempts:
            attempts = restarts.followed_by(attempts[:-1], attempts[-1])
            if stored.state != "finished":
                self.inherited = [past.finding for past in stored.findings]
        own = self._earlier
        self._earlier = attempts
        for attempt in own:
            self._earlier = restarts.followed_by(self._earlier, restarts.after(self._earlier, attempt))
        self._earlier_lines = ways.joint_lines([stored.lines, self._earlier_lines])
        self._history.points = thinned(stored.history + self._history.points)
        self._findings.settled = joined([Troubles(stored.findings, stored.culprits), self._findings.settled])
        self._hosts = dict.fromkeys(stored.hosts) | self._hosts
        self._mfu = self._mfu or stored.mfu

    def note(self, state: str, closing_seconds: float = 0.0) -> None:
        """`closing_seconds` is the most that the launcher is taken to have needed since the last rank's end."""
        if self._number != self._roster.attempt:
            self._close_attempt()
        members = self._roster.members
        ranks = readings(members)
        if not ranks:
            return
        self.state = state
        spent = attempt_time(ranks, self._not_before)
        closing = min(closing_seconds, max(0.0, time.monotonic() - spent.until))
        spent.split["exit"] += closing
        self._until = spent.until + closing
        pacer = max(ranks, key=lambda rank: rank.ledger.steps).ledger
        lost_seconds = sum(self._episodes.lost_seconds.values())
        newly_lost = lost_seconds - self._lost_seconds
        self._lost_seconds = lost_seconds
        split = self._stalls.note(spent, pacer.steps, self._episodes.open, newly_lost)
        self._count_work([each for member in members for each in member.states])
        has_stepped = self._current is None or pacer.steps != self._current.steps
        self._current = self._attempt(ranks, split, time.time() - (time.monotonic() - spent.began_at))
        attempts = self.attempts
        whole = total_split(attempts)
        step = furthest_step(attempts[:-1]) - attempts[-1].lost_steps + pacer.steps
        cpu_wait = sum(rank.ledger.cpu_wait for rank in ranks) / len(ranks)
        standing = Standing(pacer.steps, pacer.stepped, split, spent.now_in, self._work, cpu_wait)
        self._history.note(standing, sum(whole.values()), step)
        self._findings.note(self._episodes.all, self._until - sum(whole.values()), self._roster.world_size)
        self.counters.note(whole, is_settled=(has_stepped and pacer.steps > 0) or state not in LIVE_STATES)
        self._hosts |= dict.fromkeys(cut(member.digest.host, MOST_NAME_BYTES) for member in members)
        self._versions = ways.versions_in(ranks[0].state.setup) or self._versions

    def _close_attempt(self) -> None:
        if self._current is not None:
            *earlier, last = self.attempts
            if last.state in LIVE_STATES:
                last = replace(last, state="failed")
            self._earlier = restarts.followed_by(earlier, last)
            self._earlier_lines = self._lines()
        self._begin_attempt()

    def _count_work(self, states: list[RankState]) -> None:
        """A node that is lost takes nothing away from what has been counted."""
        if len(states) >= self._roster.world_size or not self._work.steps:
            self._work = job_work(states, self._roster.world_size)
            self._mfu = self._work.mfu or self._mfu

    def _attempt(self, ranks: list[RankReading], split: Split, started: float) -> Attempt:
        first = ranks[0]
        holder = self._roster.holder(first.state.rank)
        steps = max(rank.ledger.steps for rank in ranks)
        weights = first.state.marks[0].weights if first.state.marks else None
        attempt = Attempt(
            key=cut(holder.digest.generation if holder else "", MOST_NAME_BYTES),
            started=round(max(0.0, started), 3),
            state=self.state,
            world_size=self._roster.world_size,
            seconds={part: round(seconds, 4) for part, seconds in split.items() if seconds >= 1e-4},
            steps=steps,
            samples=self._work.samples,
            tokens=self._work.tokens,
            flops=self._work.flops,
            saved_step=min(steps, max(rank.ledger.saved_step for rank in ranks)),
            first_step=first.ledger.first_step,
            first_weights=weights[0] if weights and math.isfinite(weights[0]) else None,
        )
        attempt.traits.on_device = any(rank.ledger.on_device for rank in ranks)
        attempt.traits.blind = [name for name in OPTIONAL_SOURCES if any(name in rank.state.blind for rank in ranks)]
        return attempt

    async def ask_ranks(self, timeout: float) -> None:
        """For what no digest has. What a rank has last said stands if it does not answer."""
        number = self._number
        asked = ways.ranks_to_ask(self._roster)
        said, environments = await asyncio.gather(
            self._fan_out.ask(ReadWays(), asked, timeout),
            self._fan_out.ask(ReadEnvironment(), [] if self._knows_environment else asked[:1], timeout),
        )
        if self._roster.is_at(number):
            self._ways |= said.result
            for command, variables in environments.result.values():
                self._knows_environment = True
                launchers = [each.command for each in said.result.values() if each.command]
                self._command = cut_all(next(iter(launchers), command)) or self._command
                self._variables = ways.telling_variables(variables) if variables else self._variables

    def _lines(self) -> dict[str, list[Line]]:
        return ways.joint_lines([self._earlier_lines, *(each.lines for each in self._ways.values())])

    async def record(self) -> RunRecord:
        """With the lines as they are now."""
        await self.ask_ranks(ASKING_SECONDS)
        return self.latest_record()

    def latest_record(self) -> RunRecord:
        attempts = self.attempts
        troubles = self._findings.all
        record = RunRecord(
            writer=f"distobs {__version__}",
            run_id=self.run_id,
            ray_job=self.ray_job,
            state=self.state,
            started=attempts[0].started if attempts else round(time.time(), 3),
            updated=round(time.time(), 3),
            world_size=self._roster.world_size,
            attempts=attempts,
            traits=restarts.joint_traits([attempt.traits for attempt in attempts]),
            mfu=self._mfu,
            culprits=troubles.culprits,
            findings=troubles.findings,
            host_count=len(self._hosts),
            hosts=list(self._hosts)[-MAX_HOSTS:],
            command=self._command,
            versions=self._versions,
            variables=self._variables,
            lines=self._lines(),
            history=self._history.points,
        )
        return within_size(record)
