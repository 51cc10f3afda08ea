"""Which nodes make up the job, and which attempt each belongs to."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from distobs.aggregator.cluster import process_limits
from distobs.aggregator.cluster.links import Link
from distobs.aggregator.traces.slowest import Slowest
from distobs.config import MAX_ATTEMPT
from distobs.host.log import log
from distobs.model.ranks import MAX_WORLD_SIZE, name_ranks
from distobs.model.scale import policy_for
from distobs.model.snapshot import LostNode, RankDetail, RankState
from distobs.protocol import deltas, validation
from distobs.protocol.wire import PROTOCOL, Delta, Digest

FRESH_SECONDS = 3.0


class NodeRefusedError(Exception):
    pass


@dataclass(eq=False)
class Member:
    """One node, from one whole digest of it until the next."""

    link: Link
    digest: Digest  # the last whole one; `states` has the ranks as they are now
    heard_at: float
    attempt: int
    evidence: dict[int, RankDetail]
    longest_idle: float  # the longest time for which one of its ranks had made no progress
    delta: Delta | None = None  # until it has been read
    cancelled_at: float = 0.0  # when it first said that it was told to end, if its digest says so

    @cached_property
    def ranks(self) -> list[int]:
        return [state.rank for state in self.digest.ranks]

    @property
    def states(self) -> list[RankState]:
        if self.delta is not None:
            delta = self.delta
            self.delta = None
            try:
                self.digest.ranks = deltas.advance(self.digest.ranks, delta)
            except ValueError as error:
                log.warning("a node's delta cannot be used", exc_info=error)
                self.link.closed = True
        return self.digest.ranks

    def refresh(self, states: list[RankState]) -> None:
        """With whole states, unless its ranks have changed, which its next digest will tell."""
        if [(state.rank, state.pid) for state in states] == [(state.rank, state.pid) for state in self.digest.ranks]:
            self.digest.ranks = states
            self.delta = None

    @cached_property
    def silence_seconds(self) -> float:
        """After this long without a report, nothing is known of its living ranks."""
        return FRESH_SECONDS + policy_for(self.digest.world_size).grace_seconds

    @property
    def is_fresh(self) -> bool:
        return not self.link.closed and time.monotonic() - self.heard_at < self.silence_seconds

    @property
    def is_out_of_sight(self) -> bool:
        """This process's own node never is, however late its report."""
        return self.link.is_remote and not self.is_fresh

    @property
    def is_running(self) -> bool:
        return self.is_fresh and not self.has_ended

    @cached_property
    def has_ended(self) -> bool:
        return not any(state.alive for state in self.digest.ranks)


class RankStates(NamedTuple):
    known: dict[int, RankState]
    lost: list[LostNode]


class Roster:
    """Owns the members of one job, and knows which of them holds each rank. Used on the event loop."""

    def __init__(self, attempt: int = 0) -> None:
        self.attempt = attempt
        self.origin = ""  # names the first processes that reported in this attempt, which no other job has
        self.slowest = Slowest()
        self._members: dict[str, Member] = {}
        self._holders: dict[int, str] = {}
        self._world_size: int | None = None
        self.is_abandoned = False  # this process has moved on to another job

    @property
    def members(self) -> list[Member]:
        return [member for member in self._members.values() if member.attempt == self.attempt]

    @property
    def world_size(self) -> int:
        if self._world_size is None:
            self._world_size = max((member.digest.world_size for member in self.members), default=0)
        return self._world_size

    @property
    def is_complete(self) -> bool:
        """Every rank has a node, and no node's living ranks are out of sight."""
        return len(self._holders) >= self.world_size and all(
            member.has_ended or not member.is_out_of_sight for member in self.members
        )

    @property
    def own_ranks(self) -> list[int]:
        """Those on the aggregator's own node, which is the first to report."""
        first = next((member for member in self._members.values() if member.attempt == self.attempt), None)
        return first.ranks if first and not first.link.is_remote else []

    def is_at(self, attempt: int) -> bool:
        return self.attempt == attempt and not self.is_abandoned

    def knows(self, node: str) -> bool:
        return node in self._members and self._members[node].attempt == self.attempt

    def holder(self, rank: int) -> Member | None:
        return self._members.get(self._holders.get(rank, ""))

    def falling_silent(self) -> list[Member]:
        """Also those that have missed two reports which the others made, for that is not this process being busy."""
        members = self.members
        gap = max(FRESH_SECONDS, 2 * policy_for(self.world_size).report_seconds)
        usual = statistics.median(member.heard_at for member in members) if members else 0.0
        return [member for member in members if not member.is_fresh or member.heard_at < usual - gap]

    def accept(self, digest: Digest, link: Link) -> None:
        """torchrun's restart count differs between nodes, so an attempt ends when a rank gets a new holder."""
        _check(digest, link)
        known = self._members.get(digest.node)
        ranks = [state.rank for state in digest.ranks]
        if known is not None and known.digest.generation == digest.generation:
            attempt = known.attempt
            evidence = digest.details or known.evidence
        else:
            holders = {rank: self.holder(rank) for rank in ranks}
            rivals = {rank: member for rank, member in holders.items() if member and member is not known}
            if taken := [rank for rank, member in rivals.items() if member.is_running]:
                raise NodeRefusedError(f"another node has {name_ranks(taken)}; do two jobs share one aggregator?")
            if rivals or (known is not None and known.attempt == self.attempt and known.digest.ranks):
                self._next_attempt(digest)
            if not self.origin:
                self.origin = f"{digest.node}/{digest.generation}"
                self.attempt = max(self.attempt, digest.restarts or 0)
            attempt = self.attempt
            evidence = digest.details
        if attempt == self.attempt:
            if known:
                for rank in known.ranks:
                    if self._holders.get(rank) == digest.node:
                        del self._holders[rank]
            self._holders |= dict.fromkeys(ranks, digest.node)
            for mode in {state.step_mode for state in digest.ranks}:
                self.slowest.count_by(mode)
            self.slowest.note(digest.peaks or ())
        longest_idle = deltas.longest_idle(digest.ranks)
        now = time.monotonic()
        cancelled_at = known.cancelled_at if known and known.digest.cancelled else now
        self._members[digest.node] = Member(link, digest, now, attempt, evidence, longest_idle, None, cancelled_at)
        if known is None or (known.attempt, known.digest.world_size) != (attempt, digest.world_size):
            self._world_size = None
        if link.is_remote and policy_for(digest.world_size).sends_deltas:
            process_limits.collect_seldom()

    def accept_delta(self, node: str, delta: Delta, link: Link) -> bool:
        """False if the last digest of that node did not come over this link, as after `distobs serve` has moved on."""
        member = self._members.get(node)
        if member is None or member.link is not link:
            return False
        member.delta = delta
        member.longest_idle = delta.longest_idle
        member.heard_at = time.monotonic()
        member.digest.slow_steps = delta.slow_steps
        if delta.peaks and member.attempt == self.attempt:
            self.slowest.note(delta.peaks)
        return True

    def renumber(self, attempt: int) -> None:
        """Take the aggregator's number for the current attempt."""
        for member in self.members:
            member.attempt = attempt
        self.attempt = attempt
        self._world_size = None

    def _next_attempt(self, first: Digest) -> None:
        # A node that the job has gained takes no rank from another, and may have reported before this one.
        early = [m for m in self.members if m.is_running and m.digest.world_size == first.world_size]
        self.attempt = max(self.attempt + 1, first.restarts or 0)
        self.origin = ""
        self.slowest = Slowest()
        self._world_size = None
        self._holders = {rank: member.digest.node for member in early for rank in member.ranks}
        for member in early:
            member.attempt = self.attempt
        self._members = {name: member for name, member in self._members.items() if not member.link.closed}

    def states(self) -> RankStates:
        """A silent node's living ranks are unknown now. What it said of its dead ones stays true."""
        states: dict[int, RankState] = {}
        lost = []
        for member in self.members:
            reported = member.states
            if not member.is_out_of_sight:
                states.update(zip(member.ranks, reported, strict=True))
                continue
            states |= {state.rank: state for state in reported if state.ending is not None}
            if unknown := [rank for rank in member.ranks if rank not in states]:
                lost.append(LostNode(member.digest.host, unknown, time.monotonic() - member.heard_at))
        return RankStates({rank: states[rank] for rank in sorted(states)}, lost)


def _check(digest: Digest, link: Link) -> None:
    if digest.protocol != PROTOCOL:
        raise NodeRefusedError("its distobs speaks another protocol than the aggregator's")
    size = digest.world_size
    if not 0 <= size <= MAX_WORLD_SIZE or any(not 0 <= state.rank < size for state in digest.ranks):
        raise NodeRefusedError("it reports ranks outside its world size")
    if (digest.restarts or 0) > MAX_ATTEMPT:
        raise NodeRefusedError("it reports too many restarts")
    try:
        if link.is_remote:  # this process made the others
            validation.check_ranks(digest.ranks, digest.details.values())
    except validation.UnsoundError as error:
        raise NodeRefusedError(f"its report is not valid: {error}") from None
