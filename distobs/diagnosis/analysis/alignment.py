"""Lines two ranks' operations up, to find where one of them gained or lost some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from distobs.diagnosis.analysis.view import Issued, Stream

MAX_SHIFT = 16
MAX_CANDIDATES = 64
CHECKED_OPERATIONS = 256


class Shift(NamedTuple):
    """From `seq` on, one rank's operations are the other's, moved."""

    seq: int
    surplus: Issued  # the first operation that has no counterpart, on whichever rank has it
    steps_after: int  # in how many steps the moved operations lie


def find_shift(first: Stream, second: Stream, until: int | None = None) -> Shift | None:
    """The first place, up to `until`, from which one stream is the other one, moved.

    Two ranks may well issue an operation from different lines. Only a shift shows that they are out of step.
    """
    twins = _twin_sites(first, second)
    first_keys = _keys(first, twins)
    second_keys = _keys(second, twins)
    common = [seq for seq in sorted(first.keys() & second.keys()) if until is None or seq <= until]
    differing = [seq for seq in common if first_keys[seq] != second_keys[seq]]
    if differing and differing[0] == common[0]:
        if common[0] > 1:  # a difference at the very start of what is known may have begun anywhere before it
            return None
        # Ranks that have never issued an operation in the same step need not, as long as the lines are the same.
        if all(first_keys[seq][0] == second_keys[seq][0] for seq in common):
            return None
    for seq in dict.fromkeys(differing[:MAX_CANDIDATES] + differing[-MAX_CANDIDATES:]):
        for distance in range(1, MAX_SHIFT + 1):
            for longer, shorter, stream in ((first_keys, second_keys, first), (second_keys, first_keys, second)):
                moved = [at for at in range(seq, seq + CHECKED_OPERATIONS) if at in shorter and at + distance in longer]
                if moved and all(shorter[at] == longer[at + distance] for at in moved):
                    return Shift(seq, stream[seq], len({stream[at + distance].op.step for at in moved}))
    return None


def _keys(stream: Stream, twins: dict[Hashable, Hashable]) -> dict[int, tuple[Hashable, Hashable]]:
    """Site and position, equal for operations that correspond. Plain tuples, since this may run for every rank."""
    # Another thread's operations fall into whichever step happens to be running.
    return {
        seq: (twins.get(issued.site, issued.site), None if issued.op.background else issued.position)
        for seq, issued in stream.items()
    }


def _twin_sites(first: Stream, second: Stream) -> dict[Hashable, Hashable]:
    """Two branches of one operation: each rank has only its own, and they have been paired more than once."""
    first_sites = {issued.site for issued in first.values()}
    second_sites = {issued.site for issued in second.values()}
    pairs = Counter((issued.site, second[seq].site) for seq, issued in first.items() if seq in second)
    twins: dict[Hashable, Hashable] = {}
    for (own, other), count in pairs.items():
        if count > 1 and own not in second_sites and other not in first_sites:
            twins.setdefault(own, other)
    return twins
