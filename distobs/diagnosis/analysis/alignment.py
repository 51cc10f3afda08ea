"""Lines two ranks' operations up, to find where one of them gained or lost some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from distobs.diagnosis.analysis.view import Issued, Stream

MAX_SHIFT = 16
MAX_CANDIDATES = 64
CHECKED_OPERATIONS = 256


@dataclass
class Shift:
    """From `seq` on, one rank's operations are the other's, moved."""

    seq: int
    surplus: Issued  # the first operation that has no counterpart, on whichever rank has it
    steps_after: int  # in how many steps the moved operations lie


def find_shift(first: Stream, second: Stream, until: int | None = None) -> Shift | None:
    """Two ranks may well issue an operation from different lines. Only a shift shows that they are out of step."""
    twins = _twin_sites(first, second)

    def key(issued: Issued) -> tuple[Hashable, Hashable]:
        # Another thread's operations fall into whichever step happens to be running.
        return twins.get(issued.site, issued.site), None if issued.op.background else issued.position

    keys = [{seq: key(issued) for seq, issued in stream.items()} for stream in (first, second)]
    common = [seq for seq in sorted(first.keys() & second.keys()) if until is None or seq <= until]
    differing = [seq for seq in common if keys[0][seq] != keys[1][seq]]
    # A difference at the very start of what is known may have begun anywhere before it.
    if differing and differing[0] == common[0] and common[0] > 1:
        return None
    # Ranks that have never issued an operation in the same step need not, as long as the lines are the same.
    if differing and differing[0] == common[0] and all(keys[0][seq][0] == keys[1][seq][0] for seq in common):
        return None
    for seq in dict.fromkeys(differing[:MAX_CANDIDATES] + differing[-MAX_CANDIDATES:]):
        for distance in range(1, MAX_SHIFT + 1):
            for longer, shorter, stream in ((keys[0], keys[1], first), (keys[1], keys[0], second)):
                moved = [at for at in range(seq, seq + CHECKED_OPERATIONS) if at in shorter and at + distance in longer]
                if moved and all(shorter[at] == longer[at + distance] for at in moved):
                    return Shift(seq, stream[seq], len({stream[at + distance].op.step for at in moved}))
    return None


def _twin_sites(first: Stream, second: Stream) -> dict[Hashable, Hashable]:
    """Two branches of one operation: each rank has only its own, and they have been paired more than once."""
    first_sites, second_sites = ({issued.site for issued in stream.values()} for stream in (first, second))
    pairs = Counter((issued.site, second[seq].site) for seq, issued in first.items() if seq in second)
    twins: dict[Hashable, Hashable] = {}
    for (own, other), count in pairs.items():
        if count > 1 and own not in second_sites and other not in first_sites:
            twins.setdefault(own, other)
    return twins


def guard_of(own: Issued, other: Issued) -> str:
    """A condition on the rank that the one operation is under, and the other is not."""
    theirs = {frame.guard for frame in other.call.frames}
    return next((frame.guard for frame in own.call.frames if frame.guard and frame.guard not in theirs), "")
