"""A snapshot, indexed for the questions that the rules ask."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

from msgspec.structs import replace

from distobs.diagnosis.analysis import endings
from distobs.model.frames.origin import MACHINERY, origin
from distobs.model.ranks import from_runs, name_ranks
from distobs.model.snapshot import (
    GIL_HELD_SECONDS,
    Call,
    Channel,
    Frames,
    Op,
    RankDetail,
    RankState,
    Snapshot,
    Splits,
    Thread,
    Thresholds,
)

LEAST_STALL_SECONDS = 3.0
STALL_STEPS = 3.0
_OPERATIONS_FOR_A_PACE = 10
_SOURCES_OF_OPERATIONS = {"collectives", "groups"}
_NO_DETAIL = RankDetail()


@dataclass(eq=False, slots=True)
class Issued:
    """One rank's one operation."""

    rank: int
    op: Op
    call: Call
    site: Hashable = None  # in a view's history, equal for operations of one kind from the same lines

    @property
    def position(self) -> tuple[int, int]:
        """Step and batch, to compare how far ranks had got. A plain tuple, since it is made for every operation."""
        return (self.op.step, self.op.batch)


Stream = dict[int, Issued]  # one rank's operations on one channel, by number

Line = tuple[str, int]  # a file, and a line of it


def is_routine(issued: Issued, stream: Stream) -> bool:
    """Whether the rank whose stream this is has lately issued operations from the same site."""
    return any(
        earlier.site == issued.site and earlier.op.step >= issued.op.step - 2
        for seq, earlier in stream.items()
        if seq < issued.op.seq
    )


class View:
    """One snapshot, with caches of what has been worked out from it. Each caller makes its own, for one thread."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.ranks = snapshot.ranks
        self.thresholds = snapshot.thresholds or Thresholds()
        self.from_dumps = snapshot.recorded  # of the flight recorder: operations, and no steps, stacks or durations
        # Worked out once for a group, not for each member.
        self._members = cache(from_runs)
        self._member_names = cache(lambda runs: name_ranks(from_runs(runs)))
        self._histories: dict[int, list[Issued]] = {}
        self._streams: dict[int, dict[str, Stream]] = {}
        self._splits: dict[int, dict[tuple[str, int], Splits]] = {}

    @cached_property
    def living(self) -> list[RankState]:
        return [state for state in self.ranks.values() if state.ending is None]

    @cached_property
    def failed(self) -> list[RankState]:
        return [state for state in self.ranks.values() if endings.failed(state.ending)]

    @cached_property
    def lost_ranks(self) -> set[int]:
        return {rank for node in self.snapshot.lost for rank in node.ranks}

    @cached_property
    def habits(self) -> dict[Line, float]:
        return {(habit.file, habit.line): habit.seconds for habit in self.snapshot.habits}

    @cached_property
    def pace(self) -> float | None:
        """The typical step time."""
        paces = [state.step_seconds for state in self.ranks.values() if state.step_seconds is not None]
        return statistics.median_high(paces) if paces else None

    def pace_of(self, rank: int) -> float | None:
        """The job's step time, or this rank's own if its role gives it a longer one.

        In a job that neither trains nor runs a model, the longest recent gap between its operations.
        """
        ages = [issued.op.age for issued in self.history(rank)[-50:]]
        if self.pace is None and self.ranks[rank].step_mode == "forward" and len(ages) >= _OPERATIONS_FOR_A_PACE:
            return max(earlier - later for earlier, later in pairwise(ages[1:]))
        return self.pace and max(self.pace, self.ranks[rank].step_seconds or 0.0)

    def longest_idle(self, ranks: Iterable[int]) -> float:
        return max((self.ranks[rank].idle for rank in ranks), default=0.0)

    def seconds_in(self, issued: Issued) -> float:
        """How long its rank has stood still since this operation; 0 if it has gone on, or that is not known."""
        state = self.ranks[issued.rank]
        return state.idle if state.alive and not self.from_dumps and issued is self.history(issued.rank)[-1] else 0.0

    def detail(self, rank: int) -> RankDetail:
        """Empty if it has not been fetched."""
        return self.snapshot.details.get(rank, _NO_DETAIL)

    def is_gil_held(self, rank: int) -> bool:
        """One of its threads keeps the GIL, so no other can run."""
        stacks = self.detail(rank).stacks
        return stacks is not None and min(stacks.gil_age, self.ranks[rank].idle) > GIL_HELD_SECONDS

    def stall_seconds(self, pace: float | None) -> float:
        """How long no progress must last before it means anything."""
        return self.patience(max(LEAST_STALL_SECONDS, STALL_STEPS * (pace or 0)))

    def patience(self, seconds: float) -> float:
        """A rule's own time to wait, unless the user has set another, and never past the time for a hang."""
        return min(self.thresholds.stall_after or seconds, self.thresholds.hang_after)

    def members(self, rank: int, group: str) -> list[int]:
        """The group's members as that rank knows them."""
        return self._members(self._runs_of(rank, group))

    def name_members(self, rank: int, group: str) -> str:
        """As `ranks 0-3`."""
        return self._member_names(self._runs_of(rank, group))

    def _runs_of(self, rank: int, group: str) -> Hashable:
        known = self.ranks[rank].groups.get(group)
        return tuple(known.members) if known else ()

    def sees(self, rank: int) -> bool:
        """Whether that rank's operations are recorded."""
        state = self.ranks.get(rank)
        return state is not None and (state.from_recorder or _SOURCES_OF_OPERATIONS.isdisjoint(state.blind))

    def channel(self, issued: Issued) -> Channel | None:
        return self.ranks[issued.rank].channels.get(issued.call.channel)

    def count(self, rank: int, channel: str) -> int:
        found = self.ranks[rank].channels.get(channel)
        return found.issued if found else 0

    def history(self, rank: int) -> list[Issued]:
        """Oldest first, without the operations that the back end refused."""
        if rank not in self._histories:
            self._histories[rank] = self._read_history(rank) if rank in self.ranks else []
        return self._histories[rank]

    def _read_history(self, rank: int) -> list[Issued]:
        detail = self.detail(rank)
        sites = {
            number: (call.op, call.via, tuple((frame.file, frame.line) for frame in call.frames))
            for number, call in detail.calls.items()
        }
        latest: dict[tuple[str, int], Issued] = {}
        for op in detail.ops:
            call = detail.calls[op.call]
            latest.pop((call.channel, op.seq), None)  # the number of a refused operation is used again
            latest[call.channel, op.seq] = Issued(rank, op, call, sites[op.call])
        # The flight recorder's JSON has no lines, but the stack shows that of the operation it waits in.
        waiting = self.ranks[rank].waiting
        awaited = latest.get(waiting) if waiting else None
        if awaited and not awaited.call.frames:
            own = tuple(frame for frame in self.stack(rank) if origin(frame.file) != MACHINERY)
            awaited.call = replace(awaited.call, frames=own)
        return list(latest.values())

    def stream(self, rank: int, channel: str) -> Stream:
        if rank not in self._streams:
            self._streams[rank] = {}
            for issued in self.history(rank):
                self._streams[rank].setdefault(issued.call.channel, {})[issued.op.seq] = issued
        return self._streams[rank].get(channel, {})

    def splits(self, issued: Issued) -> Splits | None:
        if issued.rank not in self._splits:
            self._splits[issued.rank] = {(each.channel, each.seq): each for each in self.detail(issued.rank).splits}
        return self._splits[issued.rank].get((issued.call.channel, issued.op.seq))

    def before(self, issued: Issued) -> Issued | None:
        return self.stream(issued.rank, issued.call.channel).get(issued.op.seq - 1)

    def is_routine(self, issued: Issued) -> bool:
        return is_routine(issued, self.stream(issued.rank, issued.call.channel))

    def threads(self, rank: int, role: str) -> list[Thread]:
        stacks = self.detail(rank).stacks
        return [thread for thread in stacks.threads if thread.role == role] if stacks else []

    def stack(self, rank: int) -> Frames:
        """The training thread's."""
        stacks = self.detail(rank).stacks
        return stacks.training_frames if stacks else ()

    def current_line(self, rank: int) -> str:
        """The text of the line that the training thread is at."""
        stack = self.stack(rank)
        return stack[0].text if stack else ""

    def is_asleep(self, rank: int) -> bool:
        return "sleep(" in self.current_line(rank)


def group_by(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The ranks grouped by a key, the largest group first."""
    groups: dict[Hashable, list[int]] = {}
    for rank in sorted(ranks):
        groups.setdefault(key(rank), []).append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def minority(groups: list[list[int]]) -> list[int]:
    """The ranks outside the largest group; everyone, if no group is the largest."""
    smaller = groups if len(groups) > 1 and len(groups[0]) == len(groups[1]) else groups[1:]
    return sorted(rank for group in smaller for rank in group)
