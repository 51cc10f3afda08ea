"""Whether a wait is one that the job has had before, at the same line and for about as long."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from distobs.diagnosis.analysis.view import Issued, Line, View
from distobs.model.frames.origin import MACHINERY, origin
from distobs.model.snapshot import Frames

# A wait has outlasted its history once it takes this many times as long as usual, and this many seconds more.
OVERDUE_FACTOR = 1.5
OVERDUE_SECONDS = 2.0
_RANKS_COMPARED = 8


def lines_of(frames: Frames) -> list[Line]:
    """Innermost first, with those of libraries: under a framework, all of a job is one line of the user's."""
    return [(frame.file, frame.line) for frame in frames if origin(frame.file) != MACHINERY]


def overdue_after(usual: float) -> float:
    return OVERDUE_FACTOR * usual + OVERDUE_SECONDS


def is_within(seconds: float, usual: float) -> bool:
    return usual > 0 and seconds <= overdue_after(usual)


def usual_stop(view: View, rank: int, waiters: Sequence[int] = (), awaited: Sequence[Issued] = ()) -> float:
    """How long ranks have stood before where this one does; 0 if they never have.

    The line that counts is the one at which it has parted from those that wait for it, or else its innermost.
    """
    own = lines_of(view.stack(rank))
    theirs = [*map(view.stack, waiters[:_RANKS_COMPARED]), *(each.call.frames for each in awaited[:_RANKS_COMPARED])]
    shared = {line for frames in theirs for line in lines_of(frames)}
    parted = [line for line in own if line not in shared][-1:] if shared else own[:1]
    return _shortest(view, parted)


def usual_wait(view: View, awaited: Sequence[Issued]) -> float:
    """How long ranks have waited before in these operations.

    One that comes in every step has no habit: it is where ranks wait for anything, a checkpoint or a hang.
    """
    sample = awaited[:_RANKS_COMPARED]
    if not view.habits or any(each.call.via in ("DDP", "FSDP") or view.is_routine(each) for each in sample):
        return 0.0
    return min((_shortest(view, lines_of(view.stack(each.rank))) for each in sample), default=0.0)


def _shortest(view: View, lines: Iterable[Line]) -> float:
    return min((view.habits.get(line, 0.0) for line in lines), default=0.0)
