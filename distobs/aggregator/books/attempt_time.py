"""Splits one attempt's wall time, from its ranks' ledgers."""

from __future__ import annotations

from typing import NamedTuple

from distobs.aggregator.cluster.roster import Member
from distobs.model.runs.ledger import OWN_PARTS, Ledger, own_seconds
from distobs.model.runs.parts import PARTS, Split
from distobs.model.scale import some_ranks
from distobs.model.snapshot import RankState

MOST_RANKS_READ = 256
_WAITS = ("wait", "evaluation_wait", "exit")
_WAITED_FOR = ("checkpoint", "evaluation", "compile", "input", "gc", "script")
_UNEVEN = ("compute", "wait", "input", "gc", "script")
_PART_OF = {"wait": "communication", "evaluation_wait": "evaluation"}


class RankReading(NamedTuple):
    state: RankState
    ledger: Ledger
    at: float  # by this process's clock

    @property
    def began_at(self) -> float:
        began_at: float = self.at - sum(own_seconds(self.ledger))
        return began_at


class AttemptTime(NamedTuple):
    began_at: float
    until: float
    split: Split  # adds up to the time between the two
    uneven: Split  # how much of each part is beyond what the rank with the least of it has spent itself
    now_in: str


def readings(members: list[Member]) -> list[RankReading]:
    """In the order of the ranks. Of a large job only some, among them rank 0, which often saves or evaluates alone."""
    states = sorted(((s, m) for m in members for s in m.states if s.ledger), key=lambda each: each[0].rank)
    chosen = some_ranks(states, MOST_RANKS_READ)
    return [RankReading(s, s.ledger, member.heard_at - _age(s, s.ledger)) for s, member in chosen if s.ledger]


def _age(state: RankState, ledger: Ledger) -> float:
    return (state.ending.age if state.ending and state.ending.gone else state.uptime) - ledger.clock


def attempt_time(ranks: list[RankReading], not_before: float) -> AttemptTime:
    """The mean over the ranks, once their waits are charged to what they waited for."""
    launched_at = min(rank.began_at - rank.ledger.launch for rank in ranks)
    began_at = min(max(launched_at, not_before), *(rank.began_at for rank in ranks))
    until = max(rank.at for rank in ranks)
    splits = []
    for rank in ranks:
        own = dict(zip(OWN_PARTS, own_seconds(rank.ledger), strict=True))
        own["launch"] = rank.began_at - began_at
        own[rank.ledger.now_in if rank.state.alive else "exit"] += until - rank.at
        splits.append(own)
    least = {_PART_OF.get(part, part): min(own[part] for own in splits) for part in _UNEVEN}
    for cause in _WAITED_FOR:
        slowest = max(splits, key=lambda own: own[cause]).copy()
        for rank, own in zip(ranks, splits, strict=True):
            _charge(own, cause, slowest, rank)
    split = dict.fromkeys(PARTS, 0.0)
    for own in splits:
        for part, seconds in own.items():
            split[_PART_OF.get(part, part)] += seconds / len(splits)
    now_in = ranks[0].ledger.now_in
    uneven = {part: max(0.0, split[part] - seconds) for part, seconds in least.items()}
    return AttemptTime(began_at, until, split, uneven, _PART_OF.get(now_in, now_in))


def _charge(own: Split, cause: str, slowest: Split, rank: RankReading) -> None:
    """A job loses to a cause what the rank with the most of it does, as far as the others have waited that long.

    Waits that the slowest rank has too are the last to be charged: they are more likely communication.
    """
    hidden = []
    if cause in ("checkpoint", "evaluation", "compile"):
        hidden += ["script"] if rank.ledger.on_device else []  # its host waits in whichever line syncs
        # DDP's wait is known only once its backward pass has ended.
        waits_unseen = rank.ledger.on_device or rank.ledger.now_in == "compute" or "collectives" in rank.state.blind
        hidden += ["compute"] if waits_unseen else []
    offers = [(part, slowest[part]) for part in (*_WAITS, *hidden)] + [(part, 0.0) for part in _WAITS]
    for part, kept in offers:
        seconds = min(slowest[cause] - own[cause], own[part] - kept)
        if seconds > 0:
            own[part] -= seconds
            own[cause] += seconds
