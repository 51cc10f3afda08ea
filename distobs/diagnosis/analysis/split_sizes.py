"""Compares what the ranks of an all-to-all send each other with what they expect."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from distobs.diagnosis.analysis.view import Issued, Stream, View


class BadSplit(NamedTuple):
    sender: int
    receiver: int
    sent: int  # elements
    expected: int


def bad_splits(view: View, ops: dict[int, Issued]) -> list[BadSplit]:
    """Among those ranks whose sizes are known."""
    first = next(iter(ops.values()))
    members = view.members(first.rank, channel.group) if (channel := view.channel(first)) else []
    sizes = {rank: view.splits(issued) for rank, issued in ops.items()}
    known = [
        (place, rank, own)
        for place, rank in enumerate(members)
        if (own := sizes.get(rank)) and len(own.sends) == len(own.receives) == len(members)
    ]
    return [
        BadSplit(sender, receiver, sent.sends[to], expected.receives[source])
        for source, sender, sent in known
        for to, receiver, expected in known
        if sent.sends[to] != expected.receives[source]
    ]


def to_blame(view: View, bad: list[BadSplit], ops: dict[int, Issued], streams: dict[int, Stream]) -> list[int]:
    """The rank that is in every bad pair; of one pair, the side that has changed its sizes.

    Failing that the senders, since a receiver can know its sizes only from what they have announced.
    """
    involved = Counter(rank for each in bad for rank in {each.sender, each.receiver})
    in_all = [rank for rank, count in involved.items() if count == len(bad)]
    if len(in_all) == 1:
        return in_all
    changed = [rank for rank in in_all if _has_changed(view, ops[rank], streams[rank])]
    return changed if len(changed) == 1 else sorted({each.sender for each in bad})


def _has_changed(view: View, issued: Issued, stream: Stream) -> bool:
    earlier = [each for seq, each in stream.items() if seq < issued.op.seq and each.site == issued.site]
    before = view.splits(earlier[-1]) if earlier else None
    now = view.splits(issued)
    return bool(before and now and (before.sends, before.receives) != (now.sends, now.receives))
