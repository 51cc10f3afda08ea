"""How findings show operations, places and tables."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cache

from distobs.diagnosis.analysis.view import Issued, View, group_by
from distobs.model.channel_names import is_default_group
from distobs.model.findings import MAX_WHERE, Place
from distobs.model.frames.origin import MACHINERY, library_path, origin
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frame, Frames
from distobs.model.text import aligned, duration, sentence

MAX_ROWS = 6
Site = tuple[int, Frames]  # a rank, and one of its stacks


def own_frames(frames: Frames) -> Frames:
    """The user's frames; if there are none, the script is an installed package, and those will do."""
    best = max((origin(frame.file) for frame in frames), default=MACHINERY)
    return tuple(frame for frame in frames if origin(frame.file) == best != MACHINERY)


def library_frame(frames: Frames) -> Frame | None:
    """The line of a framework or another library that the user's innermost line has led to, if any."""
    own = own_frames(frames)
    inner = frames[: frames.index(own[0])] if own else ()
    return next((frame for frame in inner if origin(frame.file) != MACHINERY), None)


def _shown_frames(frames: Frames) -> Frames:
    own = own_frames(frames)
    inner = library_frame(frames)
    return (own[0], inner, *own[1:]) if inner else own


def where(*sites: Site) -> list[Place]:
    """Up to eight places: the first site's come first, but each site gets its share."""
    owned = [(rank, _shown_frames(frames)) for rank, frames in sites if own_frames(frames)]
    share = max(2, MAX_WHERE // max(1, len(owned)))
    places: dict[tuple[str, int], Place] = {}
    for part in (slice(share), slice(share, None)):
        for rank, frames in owned:
            for frame in frames[part]:
                place = Place(rank, frame.file, frame.line, frame.function, frame.text)
                places.setdefault((frame.file, frame.line), place)
    return list(places.values())[:MAX_WHERE]


def at(frames: Frames) -> str:
    """As `train.py:58 in main`, or `train.py:58 in main (transformers/trainer.py:3120 in _save)`."""
    own = own_frames(frames)
    if not own:
        return "line unknown"
    place = f"{os.path.basename(own[0].file)}:{own[0].line} in {own[0].function}"
    if inner := library_frame(frames):
        return f"{place} ({library_path(inner.file) or os.path.basename(inner.file)}:{inner.line} in {inner.function})"
    return place


def name_op(issued: Issued, view: View | None = None) -> str:
    """As `send to rank 2` or `all_reduce (DDP)`. With `view`, a group other than the default one is named too."""
    call = issued.call
    if call.is_transfer:
        peer = "any rank" if call.peer is None else f"rank {call.peer}"
        name = f"send to {peer}" if call.op == "send" else f"recv from {peer}"
    else:
        name = call.api if call.api and not call.api.startswith("_") else call.op
        channel = view.channel(issued) if view else None
        if view and channel and not is_default_group(channel.group):
            name += f" in group {channel.group} ({view.name_members(issued.rank, channel.group)})"
    return f"{name} ({call.via})" if call.via else name


def subject(ranks: Sequence[int], one: str = "", many: str = "") -> str:
    """`Rank 2 is` or `Ranks 0-1 are`."""
    return sentence(verb(ranks, one, many or one)).rstrip()


def verb(ranks: Sequence[int], one: str, many: str) -> str:
    """`rank 2 is` or `ranks 0-1 are`."""
    return f"{name_ranks(ranks)} {one if len(set(ranks)) == 1 else many}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    lines = aligned(listed[:MAX_ROWS])
    return [*lines, f"and {len(listed) - MAX_ROWS} more rows"] if len(listed) > MAX_ROWS else lines


def op_rows(view: View, ops: Iterable[Issued], tensors: bool = False) -> list[tuple[str, str, str]]:
    """One row for each set of ranks that did the same thing, the smallest set first."""
    by_rank = {issued.rank: issued for issued in ops}

    def what(issued: Issued) -> str:
        if tensors and issued.op.dtype:
            return f"{name_op(issued, view)} of {issued.op.dtype}{issued.op.shape or [issued.op.elements]}"
        return name_op(issued, view)

    rows = []
    place = cache(at)
    for ranks in sorted(
        group_by(by_rank, lambda rank: (what(by_rank[rank]), place(by_rank[rank].call.frames))), key=len
    ):
        issued = by_rank[ranks[0]]
        seconds = view.seconds_in(issued)
        waiting = f", waiting {duration(seconds)}" if seconds >= 1 else ""
        rows.append((name_ranks(ranks), what(issued), at(issued.call.frames) + waiting))
    return rows


def during_step(view: View, rank: int) -> int | None:
    """The step that the rank is in, counted from 1."""
    state = view.ranks.get(rank)
    return state.steps + 1 if state and (state.steps or state.batch) else None


def step_of(issued: Issued) -> int | None:
    """The step that it was issued in, counted from 1."""
    return issued.op.step + 1 if issued.op.step or issued.op.batch else None


def in_step(step: int | None) -> str:
    return f" in step {step}" if step else ""
