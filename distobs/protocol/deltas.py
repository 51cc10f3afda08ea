"""Turns a large job's digests into deltas, and back. A delta has only what changes from one second to the next."""

from __future__ import annotations

import math
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from distobs.model.scale import policy_for
from distobs.model.snapshot import RankState
from distobs.protocol import validation
from distobs.protocol.wire import Delta, Digest, Position

_position_of = attrgetter(*Position.__struct_fields__[:-1])
_with_work = attrgetter(*Position.__struct_fields__)
_identity_of = attrgetter(
    "rank", "pid", "membership", "blind", "from_recorder", "step_mode", "model", "setup", "workload", "worker"
)
_POSITIONS = msgspec.msgpack.Decoder(list[Position])


class DeltaEncoder:
    """Decides what one connection carries, from the last whole digest that it sent. Used on the event loop."""

    def __init__(self) -> None:
        self._shape: object = None
        self._skipped = 0

    def is_due(self, world_size: int) -> bool:
        return self._skipped + 1 >= policy_for(world_size).report_seconds

    def shorten(self, digest: Digest) -> Digest | Delta | None:
        """The digest itself if it has news that a delta cannot carry; None if it is too soon for a delta."""
        if not policy_for(digest.world_size).sends_deltas:
            return digest
        ranks = [(_identity_of(s), s.ending and s.ending.gone, list(s.groups)) for s in digest.ranks]
        shape = (replace(digest, ranks=[], details={}, slow_steps=[], peaks=[]), list(digest.details), ranks)
        if shape != self._shape:
            self._shape = shape
            return digest
        if not self.is_due(digest.world_size):
            self._skipped += 1
            return None
        self._skipped = 0
        positions = msgspec.msgpack.encode([_with_work(s) if s.work else _position_of(s) for s in digest.ranks])
        return Delta(longest_idle(digest.ranks), msgspec.Raw(positions), digest.slow_steps, digest.peaks)


def longest_idle(states: list[RankState]) -> float:
    """The longest time for which one of these ranks has made no progress. Infinite if one is stopped or has ended."""
    at_work = (state for state in states if state.stopped_for or not state.between_calls)
    return max((math.inf if s.stopped_for or s.ending else s.idle for s in at_work), default=0.0)


def advance(states: list[RankState], delta: Delta) -> list[RankState]:
    """The states as of that delta. Raises ValueError if it does not fit them."""
    advanced = [
        replace(
            state,
            uptime=at.uptime,
            stopped_for=at.stopped_for,
            ending=at.ending,
            steps=at.steps,
            step_seconds=at.step_seconds,
            step_age=at.step_age,
            batch=at.batch,
            epochs=at.epochs,
            samples=at.samples,
            loss=at.loss,
            phase=at.phase,
            idle=at.idle,
            waiting=at.waiting,
            channels=at.channels,
            non_finite=at.non_finite,
            work=at.work,
        )
        for state, at in zip(states, _POSITIONS.decode(delta.positions), strict=True)
    ]
    for state in advanced:
        validation.check_position(state)
    return advanced
