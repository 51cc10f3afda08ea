"""What the script's source says about two stacks: the branches that they are in, and the loops."""

from __future__ import annotations

from distobs.diagnosis.analysis.view import Issued
from distobs.diagnosis.wording import own_frames
from distobs.model.snapshot import Frames


def guard_of(own: Issued, other: Issued) -> str:
    """A condition on the rank that the one operation is under, and the other is not."""
    theirs = {frame.guard for frame in other.call.frames}
    return next((frame.guard for frame in own.call.frames if frame.guard and frame.guard not in theirs), "")


def is_outside_loop(own: Frames, other: Frames, for_good: bool = False) -> bool:
    """Whether `own` is outside a loop that `other` is in; `for_good`, if no shared loop can bring it back."""
    theirs_inwards = own_frames(other)[::-1]
    shares_a_loop = False
    for depth, (mine, theirs) in enumerate(zip(own_frames(own)[::-1], theirs_inwards, strict=False)):
        if (mine.file, mine.function) != (theirs.file, theirs.function) or mine.loops is None or theirs.loops is None:
            return False
        shares_a_loop |= not set(mine.loops).isdisjoint(theirs.loops)
        if mine.line != theirs.line:
            is_past = mine.line > theirs.line
            loops_in_callee = any(frame.loops for frame in theirs_inwards[depth + 1 :])
            outside = bool(set(theirs.loops) - set(mine.loops)) or (loops_in_callee and is_past)
            return outside and (not for_good or (is_past and not shares_a_loop))
    return False
