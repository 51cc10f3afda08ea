"""Learns at which lines a job's ranks stand still now and then, and for how long."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from distobs.diagnosis.analysis.habits import lines_of
from distobs.diagnosis.analysis.view import Line
from distobs.model.snapshot import Habit, RankState, Snapshot

MAX_LINES = 512
MAX_FOLLOWED_RANKS = 256
KEPT_STOPS = 8  # of one line
LEAST_SECONDS = 1.0


@dataclass
class _Stop:
    """One rank's, while it lasts."""

    pid: int
    seconds: float = 0.0
    lines: set[Line] = field(default_factory=set)  # all at which it has been seen meanwhile


class Habits:
    """Owns the stops that have ended, by line, and those that go on. It outlives an attempt. Used by the watch loop."""

    def __init__(self) -> None:
        self.known: list[Habit] = []
        self._ended: dict[Line, deque[float]] = {}
        self._open: dict[int, _Stop] = {}

    def learn(self, snapshot: Snapshot) -> None:
        """Takes in one round."""
        longest: dict[Line, float] = {}
        for rank, stop in list(self._open.items()):
            state = snapshot.ranks.get(rank)
            if state is None or state.pid != stop.pid or not _is_running(state):
                del self._open[rank]
            elif state.idle < stop.seconds:
                del self._open[rank]
                longest |= {line: max(stop.seconds, longest.get(line, 0.0)) for line in stop.lines}
            else:
                stop.seconds = state.idle
        for line, seconds in longest.items():
            self._ended[line] = self._ended.pop(line, deque(maxlen=KEPT_STOPS))
            self._ended[line].append(seconds)
        for line in list(self._ended)[:-MAX_LINES]:
            del self._ended[line]
        self._follow(snapshot)
        if longest:
            self.known = [Habit(file, line, round(_usual(stops), 2)) for (file, line), stops in self._ended.items()]

    def _follow(self, snapshot: Snapshot) -> None:
        for rank, detail in snapshot.details.items():
            state = snapshot.ranks[rank]
            has_room = rank in self._open or len(self._open) < MAX_FOLLOWED_RANKS
            if (
                detail.stacks
                and not state.between_calls
                and has_room
                and state.idle >= LEAST_SECONDS
                and _is_running(state)
            ):
                stop = self._open.setdefault(rank, _Stop(state.pid, state.idle))
                if len(stop.lines) < MAX_LINES:
                    stop.lines.update(lines_of(detail.stacks.training_frames))


def _usual(stops: deque[float]) -> float:
    """The longest, as an evaluation may come with a checkpoint every few times. Among many, a single one is chance."""
    return sorted(stops)[-2 if len(stops) > 3 else -1]


def _is_running(state: RankState) -> bool:
    """A stop that a signal has made, or that ends in death, is no habit."""
    return state.ending is None and not state.stopped_for
