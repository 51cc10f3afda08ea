"""The stack that people are shown of a rank that has raised or ended, when its threads no longer say where."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from distobs.model.snapshot import Ending, Snapshot, Stacks, Thread


def with_ending(taken: Stacks, ending: Ending | None, pid: int) -> Stacks:
    """A rank that has raised may take seconds to exit, with no Python frames or only those of the exit."""
    # With status 0, the script has handled the exception, and called exit from its handler.
    if ending is not None and ending.error and ending.error.frames and ending.code != 0 and not taken.raised:
        kind = ending.error.type
        traceback = Thread(f"Traceback of its {kind}", ending.error.frames, "training", pid)
        # These may be what keeps it from exiting.
        living = [] if ending.gone else taken.threads
        others = [replace(each, role="other") if each.role == "training" else each for each in living]
        return Stacks([traceback, *others], "crash", raised=kind)
    if taken.threads:
        return replace(taken, source="crash") if ending is not None and ending.gone else taken
    if ending is None:
        return taken if taken.error else replace(taken, error="none of its threads is running Python code")
    if ending.exit_frames:
        return Stacks([Thread("At its end", ending.exit_frames, "training", pid)], "crash")
    return Stacks([], "crash", error="the rank has ended" if ending.gone else "the rank is exiting")


def shown_stacks(snapshot: Snapshot, ranks: Iterable[int] | None = None) -> dict[int, Stacks]:
    """Of each rank whose stack was taken, or whose ending has frames."""
    shown = {}
    for rank in snapshot.ranks if ranks is None else filter(snapshot.ranks.__contains__, ranks):
        state = snapshot.ranks[rank]
        taken = snapshot.details[rank].stacks if rank in snapshot.details else None
        found = with_ending(taken or Stacks(), state.ending, state.pid)
        if taken is not None or found.threads:
            shown[rank] = found
    return shown
