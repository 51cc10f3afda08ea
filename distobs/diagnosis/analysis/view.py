"""A snapshot, indexed for the questions that the rules ask."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from distobs.model.origin import MACHINERY, origin
from distobs.model.ranks import from_runs, name_ranks
from distobs.model.snapshot import GIL_HELD_SECONDS, Call, Channel, Frames, Op, RankState, Snapshot, Thread, Thresholds

LEAST_STALL_SECONDS = 3.0
STALL_STEPS = 3.0
_OPERATIONS_FOR_A_PACE = 10
_SOURCES_OF_OPERATIONS = {"collectives", "groups"}
Key = TypeVar("Key", bound=Hashable)


def _site_of(call: Call) -> Hashable:
    return call.op, call.via, tuple((frame.file, frame.line) for frame in call.frames)


@dataclass(eq=False, slots=True)
class Issued:
    """One rank's one operation."""

    rank: int
    op: Op
    call: Call
    site: Hashable = None  # equal for operations of one kind from the same lines

    def __post_init__(self) -> None:
        self.site = self.site or _site_of(self.call)

    @property
    def position(self) -> tuple[int, int]:
        return self.op.step, self.op.batch


Stream = dict[int, Issued]  # one rank's operations on one channel, by number


def is_habit(issued: Issued, stream: Stream) -> bool:
    """Whether the rank whose stream this is has lately issued operations from the same site."""
    return any(
        earlier.site == issued.site and earlier.op.step >= issued.op.step - 2
        for seq, earlier in stream.items()
        if seq < issued.op.seq
    )


class View:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.ranks = snapshot.ranks
        self.thresholds = snapshot.thresholds or Thresholds()
        self._members: dict[Hashable, list[int]] = {}
        self._member_names: dict[int, str] = {}
        self._histories: dict[int, list[Issued]] = {}
        self._streams: dict[int, dict[str, Stream]] = {}

    @cached_property
    def living(self) -> list[RankState]:
        return [state for state in self.ranks.values() if state.ending is None]

    @cached_property
    def pace(self) -> float | None:
        paces = [state.step_seconds for state in self.ranks.values() if state.step_seconds is not None]
        return statistics.median_high(paces) if paces else None

    def pace_of(self, rank: int) -> float | None:
        """The step time. In a job that neither trains nor runs a model, the longest recent gap between operations."""
        ages = [issued.op.age for issued in self.history(rank)[-50:]]
        if self.pace is None and self.ranks[rank].step_mode == "forward" and len(ages) >= _OPERATIONS_FOR_A_PACE:
            return max(earlier - later for earlier, later in pairwise(ages[1:]))
        return self.pace

    def is_gil_held(self, rank: int) -> bool:
        """One of its threads keeps the GIL, so no other can run."""
        detail = self.snapshot.details.get(rank)
        return bool(detail and detail.stacks and min(detail.stacks.gil_age, self.ranks[rank].idle) > GIL_HELD_SECONDS)

    def stall_seconds(self, pace: float | None) -> float:
        """How long no progress must last before it means anything."""
        by_pace = self.thresholds.stall_after or max(LEAST_STALL_SECONDS, STALL_STEPS * (pace or 0))
        return min(by_pace, self.thresholds.hang_after)

    def members(self, rank: int, group: str) -> list[int]:
        """The group's members as that rank knows them."""
        known = self.ranks[rank].groups.get(group)
        key = tuple(known.members) if known else ()
        if key not in self._members:
            self._members[key] = from_runs(key)
        return self._members[key]

    def name_members(self, rank: int, group: str) -> str:
        """Worded once for a group, not for each member."""
        members = self.members(rank, group)
        if id(members) not in self._member_names:
            self._member_names[id(members)] = name_ranks(members)
        return self._member_names[id(members)]

    def sees(self, rank: int) -> bool:
        """Whether that rank's operations are recorded."""
        return rank in self.ranks and _SOURCES_OF_OPERATIONS.isdisjoint(self.ranks[rank].blind)

    def channel(self, issued: Issued) -> Channel | None:
        return self.ranks[issued.rank].channels.get(issued.call.channel)

    def count(self, rank: int, channel: str) -> int:
        found = self.ranks[rank].channels.get(channel)
        return found.issued if found else 0

    def history(self, rank: int) -> list[Issued]:
        """Oldest first, without the operations that the back end refused."""
        if rank not in self._histories:
            detail = self.snapshot.details.get(rank)
            latest: dict[tuple[str, int], Issued] = {}
            sites = {number: _site_of(call) for number, call in detail.calls.items()} if detail else {}
            for op in detail.ops if detail and rank in self.ranks else ():
                call = detail.calls[op.call] if detail else None
                if call is not None:
                    latest.pop((call.channel, op.seq), None)
                    latest[call.channel, op.seq] = Issued(rank, op, call, sites[op.call])
            # A probe that has gone light records no lines, but the stack shows that of the operation it waits in.
            awaited = latest.get(self.ranks[rank].waiting or ("", 0)) if latest else None
            if awaited and not awaited.call.frames:
                own = tuple(frame for frame in self.stack(rank) if origin(frame.file) != MACHINERY)
                awaited.call = replace(awaited.call, frames=own)
            self._histories[rank] = list(latest.values())
        return self._histories[rank]

    def stream(self, rank: int, channel: str) -> Stream:
        if rank not in self._streams:
            streams = self._streams[rank] = {}
            for issued in self.history(rank):
                streams.setdefault(issued.call.channel, {})[issued.op.seq] = issued
        return self._streams[rank].get(channel, {})

    def before(self, issued: Issued) -> Issued | None:
        return self.stream(issued.rank, issued.call.channel).get(issued.op.seq - 1)

    def is_habit(self, issued: Issued) -> bool:
        return is_habit(issued, self.stream(issued.rank, issued.call.channel))

    def threads(self, rank: int, role: str) -> list[Thread]:
        detail = self.snapshot.details.get(rank)
        return [thread for thread in detail.stacks.threads if thread.role == role] if detail and detail.stacks else []

    def stack(self, rank: int) -> Frames:
        """The training thread's."""
        return next((thread.frames for thread in self.threads(rank, "training")), ())


def sides(ranks: Iterable[int], key: Callable[[int], Key]) -> list[list[int]]:
    """The ranks grouped by a key, the largest group first."""
    groups: dict[Key, list[int]] = {}
    for rank in sorted(ranks):
        groups.setdefault(key(rank), []).append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def odd_ones(groups: list[list[int]]) -> list[int]:
    """All but the largest group; everyone, if no group is the largest."""
    odd = groups if len(groups) > 1 and len(groups[0]) == len(groups[1]) else groups[1:]
    return sorted(rank for group in odd for rank in group)
