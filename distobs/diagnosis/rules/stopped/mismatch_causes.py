"""Why two ranks' operations diverged, from their place in the loop, their habits and their source lines."""

from __future__ import annotations

from distobs.diagnosis.analysis.alignment import guard_of
from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.wording import own_frames
from distobs.model.snapshot import Error, Frames


def cause_of(view: View, divergence: Divergence) -> str | None:
    odd, typical, shift = divergence.odd, divergence.typical, divergence.shift
    if shift is not None:
        return "extra_collective" if shift.surplus.rank == odd.rank else "skipped_collective"
    if not _are_meant_to_match(view, odd, typical):
        return cause_in_loop(view, odd, typical) or _extra_or_skipped(view, odd, typical)
    if odd.op.dtype != typical.op.dtype:
        return "dtype"
    return "shape" if odd.op.elements != typical.op.elements else None


def _are_meant_to_match(view: View, odd: Issued, typical: Issued) -> bool:
    """Two ends of a transfer, the same line, or two branches that are both new."""
    if {odd.call.op, typical.call.op} == {"send", "recv"}:
        return True
    branches = odd.call.op == typical.call.op and not view.is_habit(odd) and not view.is_habit(typical)
    return (odd.site == typical.site or branches) and odd.op.step == typical.op.step


def cause_in_loop(view: View, odd: Issued, typical: Issued) -> str | None:
    """The causes that lie in the training loop, and hold whichever groups the two operations are in."""
    if _ran_out_first(odd, typical) or _ran_out_first(typical, odd):
        return "uneven_inputs"
    if odd.call.handling is None and _skipped_a_step(view, odd, typical):
        return "skipped_step"
    if guard_of(odd, typical) or guard_of(typical, odd):
        return None
    if _left_the_loop(view, odd, typical):
        return "left_loop_early"
    goes_on_alone = view.is_habit(odd) and not view.is_habit(typical) and odd.op.batch > typical.op.batch
    return "uneven_inputs" if goes_on_alone and is_outside_loop(typical.call.frames, odd.call.frames) else None


def _ran_out_first(own: Issued, other: Issued) -> bool:
    return own.op.epochs > other.op.epochs and own.op.batch < other.op.batch


def _skipped_a_step(view: View, odd: Issued, typical: Issued) -> bool:
    def drew_more(own: Issued | None, other: Issued | None) -> bool:
        return bool(own and other and own.op.step == other.op.step and own.op.batch > other.op.batch)

    if drew_more(view.before(odd), view.before(typical)):
        return True
    # It drew another batch, though its peers have yet to finish the gradients of the last one.
    if typical.call.via in ("DDP", "FSDP") and drew_more(odd, typical):
        return True
    return (
        odd.op.step <= typical.op.step
        and view.is_habit(typical)
        and bool(swallowed_error(view, odd.rank, typical.rank))
    )


def _left_the_loop(view: View, odd: Issued, typical: Issued) -> bool:
    if not view.is_habit(typical) or not is_outside_loop(odd.call.frames, typical.call.frames):
        return False
    before = view.before(odd)
    both_ended_an_epoch = before is not None and before.op.epochs < odd.op.epochs == typical.op.epochs
    strayed = odd.op.batch < typical.op.batch or not view.is_habit(odd)
    return strayed and odd.position <= typical.position and not both_ended_an_epoch


def _extra_or_skipped(view: View, odd: Issued, typical: Issued) -> str:
    ddp_gradients = typical.call.via == "DDP" and typical.call.op == "all_reduce"
    # Had the rank gone on to another forward pass with gradients unreduced, DDP would have raised.
    if ddp_gradients and odd.op.step > typical.op.step and odd.call.via != "DDP":
        return "unused_parameters"
    return "extra_collective" if _is_extra(view, odd, typical) else "skipped_collective"


def _is_extra(view: View, odd: Issued, typical: Issued) -> bool:
    """The rank that is behind has an operation too many; the one that is ahead has left one out."""
    habit = view.is_habit(odd)
    if guard_of(odd, typical) and not habit:
        return True
    # Batches that were drawn for a new operation, such as an evaluation, do not put a rank ahead.
    if odd.op.step != typical.op.step or odd.op.batch < typical.op.batch or (habit and odd.op.batch > typical.op.batch):
        return odd.position < typical.position
    if habit != view.is_habit(typical):
        return not habit
    return not guard_of(typical, odd) and _comes_first(view, odd, typical)


def _comes_first(view: View, own: Issued, other: Issued) -> bool:
    """In the last step if both were seen there, else in the source."""
    if view.snapshot.recorded and view.is_habit(own) and (before := view.before(own)):
        return before.site == own.site  # without steps: it has either repeated itself or jumped ahead
    order = [each.site for each in view.history(other.rank) if each.op.step == other.op.step - 1]
    if own.site in order and other.site in order:
        return order.index(own.site) < order.index(other.site)
    frames = zip(own_frames(own.call.frames)[::-1], own_frames(other.call.frames)[::-1], strict=False)
    return next((mine.line < theirs.line for mine, theirs in frames if mine != theirs), True)


def swallowed_error(view: View, rank: int, peer: int) -> Error | None:
    """An exception that left this rank's forward or backward pass, that it survived, and that its peer did not have."""
    details, ending = view.snapshot.details, view.ranks[rank].ending
    own, theirs = (details[each].failure if each in details else None for each in (rank, peer))
    if own is None or (ending and ending.error and own.message == ending.error.message):
        return None
    return own if theirs is None or theirs.step != own.step else None


def is_outside_loop(own: Frames, other: Frames, for_good: bool = False) -> bool:
    """Whether `own` is outside a loop that `other` is in; `for_good`, if no shared loop can bring it back."""
    theirs_inwards, shares_a_loop = own_frames(other)[::-1], False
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
