"""Finds a node's slow steps as they end, and keeps the slowest, each with a typical one, before the rings lose them."""

from __future__ import annotations

import time
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import msgspec

from distobs.agent.rank.rank import Rank
from distobs.agent.traces import steps
from distobs.agent.traces.steps import MAX_SPANS, RankStep
from distobs.model.catalogue import STEP_BUCKETS
from distobs.model.spans import SLOWEST_STEPS, SlowStep
from distobs.protocol import layout

SLOW_FACTOR = 1.25
SLOW_EXCESS_SECONDS = 0.02
KEPT_STEPS = SLOWEST_STEPS + 6  # more than the job lists, as nodes differ a little on the order
MOST_REPORTED = 16
TRACED_FACTOR = 2.0
MOST_TRACED = 8
_SEARCHED_STEPS = 64  # for a typical one


class _Looked(NamedTuple):
    steps: int
    counts: Sequence[float]  # of the steps' histogram


class _Found(NamedTuple):
    at: float
    step: SlowStep


def _least_slow(typical: float) -> float:
    return max(SLOW_FACTOR * typical, typical + SLOW_EXCESS_SECONDS)


class SlowStepKeeper:
    """Owns the copies of one node's slowest steps. Used on the agent's event loop."""

    def __init__(self) -> None:
        self._begin("", 0)

    def _begin(self, generation: str, mode: int) -> None:
        self._counting = (generation, mode)
        self._looked: dict[Rank, _Looked] = {}
        self._slowest: dict[int, SlowStep] = {}
        self._latest: deque[_Found] = deque(maxlen=MOST_REPORTED)
        self.traced: deque[int] = deque(maxlen=MOST_TRACED)  # the latest that deserve a trace, one of each look
        self._copies: dict[Rank, dict[int, bytes]] = {}  # empty bytes for a step that the ring had lost

    def look(self, ranks: Collection[Rank], generation: str) -> None:
        mode = max((int(rank.cells[layout.STEP_MODE]) for rank in ranks), default=0)
        counts_anew = any(rank.cells[layout.STEPS] < looked.steps for rank, looked in self._looked.items())
        if (generation, mode) != self._counting or counts_anew:
            self._begin(generation, mode)
        counting = [rank for rank in ranks if rank.cells[layout.STEP_MODE] == mode]
        found: dict[int, tuple[float, Rank]] = {}
        for rank in counting:
            for number, seconds in self._new_slow_steps(rank):
                if number not in found or seconds > found[number][0]:
                    found[number] = (seconds, rank)
        slowest_first = sorted(found.items(), key=lambda item: -item[1][0])
        for place, (number, (seconds, rank)) in enumerate(slowest_first[:KEPT_STEPS]):
            self._note(rank, number, seconds, is_peak=place == 0)
        self._looked = {rank: self._looked[rank] for rank in counting if rank in self._looked}
        self._copies = {rank: self._copy(rank) for rank in counting}

    def latest(self, seconds: float) -> list[SlowStep]:
        """Those found in that time: of each look the slowest, and all that are kept."""
        return [found.step for found in self._latest if time.monotonic() - found.at <= seconds]

    def kept(self, rank: Rank, wanted: Iterable[int]) -> list[RankStep]:
        copies = self._copies.get(rank, {})
        packed = (copies[number] for number in wanted if copies.get(number))
        return [msgspec.msgpack.decode(zlib.decompress(each), type=RankStep) for each in packed]

    def _new_slow_steps(self, rank: Rank) -> list[tuple[int, float]]:
        typical = rank.pace.typical
        if typical is None or typical <= 0:
            return []
        now = _Looked(int(rank.cells[layout.STEPS]), rank.cells[layout.STEP_COUNTS : layout.OP_COUNTS])
        before = self._looked.get(rank, _Looked(0, ()))
        self._looked[rank] = now
        least = _least_slow(typical)
        bucket = bisect_left(STEP_BUCKETS, least)
        if now.counts[bucket:] == before.counts[bucket:]:  # spares the walk over thousands of short steps
            return []
        ends = takewhile(lambda end: end.step > before.steps, rank.file.steps())
        # Also one that is ending right now: it may be in `counts` already, and the next look would then not walk.
        return [(end.step, end.value) for end in ends if end.value >= least]

    def _note(self, rank: Rank, number: int, seconds: float, is_peak: bool) -> None:
        known = self._slowest.get(number)
        if known and known.seconds >= seconds:
            return
        is_kept = len(self._slowest) < KEPT_STEPS or seconds > min(each.seconds for each in self._slowest.values())
        if not (is_kept or is_peak):
            return
        typical = rank.pace.typical or seconds
        beside = known.typical_step if known else _typical_step(rank, number, typical)
        step = SlowStep(number, seconds, typical, beside, rank.number, layout.STEP_MODES[self._counting[1]])
        self._latest.append(_Found(time.monotonic(), step))
        if is_peak and seconds >= TRACED_FACTOR * typical:
            self.traced.append(number)
        ranked = sorted((self._slowest | {number: step}).values(), key=lambda each: -each.seconds)
        self._slowest = {each.step: each for each in ranked[:KEPT_STEPS]}

    def _copy(self, rank: Rank) -> dict[int, bytes]:
        """A rank that has not ended a step yet gets its copy at a later look."""
        wanted = {number for each in self._slowest.values() for number in (each.step, each.typical_step) if number}
        copies = {number: copy for number, copy in self._copies.get(rank, {}).items() if number in wanted}
        due = {number for number in wanted - copies.keys() if number <= rank.cells[layout.STEPS]}
        copies |= dict.fromkeys(due, b"")
        for step in steps.ended_steps(rank, due):
            copies[step.number] = zlib.compress(msgspec.msgpack.encode(step.shortened(MAX_SPANS)), 1)
        return copies


def _typical_step(rank: Rank, before: int, typical: float) -> int:
    """The last step before that one which was not slow, or 0. Nodes that step together choose the same."""
    earlier = islice((end for end in rank.file.steps() if end.step < before), _SEARCHED_STEPS)
    return next((end.step for end in earlier if end.value < _least_slow(typical)), 0)
