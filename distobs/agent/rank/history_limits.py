"""Shortens a rank's details when the aggregator has to hold and judge those of thousands of ranks at once."""

from __future__ import annotations

from collections import Counter

from distobs.agent.rank import history
from distobs.agent.rank.rank import Rank
from distobs.model import scale
from distobs.model.snapshot import RankDetail

OPS_IN_ALL = 1 << 17
LEAST_KEPT = 8  # of operations, events and group creations
AROUND_UNFINISHED = 3


def detail_among(rank: Rank, among: int) -> RankDetail:
    """A rank's details. `among` is the number of ranks that are asked."""
    # The whole job's history stays of a size that the rules get through quickly.
    detail = history.detail(rank, most_ops=max(32, min(4096, 32768 // max(1, among))))
    if scale.policy_for(among).rations_details:
        latest = len(detail.ops) - max(LEAST_KEPT, OPS_IN_ALL // among)
        blocking = _oldest_unfinished(detail)
        detail.ops = [op for at, op in enumerate(detail.ops) if at >= latest or abs(at - blocking) <= AROUND_UNFINISHED]
        detail.calls = {op.call: detail.calls[op.call] for op in detail.ops}
        detail.events = detail.events[-LEAST_KEPT:]
        detail.creations = dict(list(detail.creations.items())[-LEAST_KEPT:])
    return detail


def _oldest_unfinished(detail: RankDetail) -> int:
    """Its place among the operations. The host may have run far ahead of the one that its device waits in."""
    left = Counter(detail.incomplete)
    oldest = len(detail.ops)
    for at, op in reversed(list(enumerate(detail.ops))):
        channel = detail.calls[op.call].channel
        if op.reached is False or left[channel] > 0:
            oldest = at
        left[channel] -= 1
    return oldest
