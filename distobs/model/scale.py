"""How the work is paced by the job's size, so that the aggregator's share of a core stays about the same."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

LARGE_JOB_RANKS = 256
Item = TypeVar("Item")


@dataclass(frozen=True)
class ScalePolicy:
    """What to do for some number of ranks. The defaults, a small job's, send and judge everything every second."""

    report_seconds: int = 1  # between two reports of one node
    refresh_seconds: float = 0.0  # between two full refreshes of the digests; 0 if every report is a whole digest
    grace_seconds: float = 0.0  # added to deadlines, for the time that the aggregator takes to get through all ranks
    asking_share: float = 1.0  # of a fan-out's time; the rest is for putting the replies together
    # How often a fan-out gives up on nodes that fall silent. Among many, some node always does.
    silence_check_seconds: float = float("inf")
    rations_details: bool = False  # a few ranks are asked first, and the more that are asked, the less each tells

    @property
    def sends_deltas(self) -> bool:
        return self.refresh_seconds > 0


@lru_cache(maxsize=64)
def policy_for(ranks: int) -> ScalePolicy:
    if ranks <= LARGE_JOB_RANKS:
        return ScalePolicy()
    return ScalePolicy(
        report_seconds=max(1, ranks // 8192),
        refresh_seconds=max(4.0, ranks / 1024),
        grace_seconds=ranks / 4096,
        asking_share=0.9,
        silence_check_seconds=0.5,
        rations_details=True,
    )


def some_ranks(ranks: list[Item], about: int) -> list[Item]:
    """From the first on, at an odd stride, so as not to meet the same stage of a pipeline every time."""
    return ranks[:: len(ranks) // about | 1]
