"""Which ranks stand at the same lines. Pages, the API, commands and bundles all group stacks by the key here."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distobs.model.snapshot import Frame, Frames, Stacks

StackKey = tuple[int, ...]  # a number for each frame's line, innermost first


class StackGroup(NamedTuple):
    ranks: list[int]
    stacks: Stacks  # those of one of the ranks


class SameFrames(dict[Frame, int]):
    """Numbers the lines that frames stand at. The same code in different folders gets the same number.

    Make one for each comparison, as only its own keys are comparable. It is a dictionary for speed: a large job has a
    million frames, few of which differ, and looking one up costs less than calling a cached function.
    """

    def __init__(self) -> None:
        self._first_of_code: dict[tuple[str, int, str, str], Frame] = {}
        self._replacements: dict[Frame, Frame] = {}
        self._numbers: dict[tuple[str, int], int] = {}

    def __missing__(self, frame: Frame) -> int:
        # By path, so that a file is one file also where a node could not read its text.
        line = (self._first_like(frame).file, frame.line)
        return self.setdefault(frame, self._numbers.setdefault(line, len(self._numbers)))

    def _first_like(self, frame: Frame) -> Frame:
        code = (os.path.basename(frame.file), frame.line, frame.function, frame.text)
        return self._replacements.setdefault(frame, self._first_of_code.setdefault(code, frame))

    def __call__(self, frames: Frames) -> Frames:
        """Replaces each frame by the first one seen that has its file's name, line, function and source text."""
        return tuple([self._replacements.get(frame) or self._first_like(frame) for frame in frames])

    def key(self, frames: Frames) -> StackKey:
        """Equal for stacks that stand at the same lines."""
        return tuple(map(self.__getitem__, frames))


def join_groups(groups: Iterable[tuple[list[int], Stacks]]) -> list[StackGroup]:
    """Joins the groups whose threads all stand at the same lines. The smallest group comes first."""
    number_of = SameFrames().__getitem__
    joined: dict[object, StackGroup] = {}
    for ranks, stacks in groups:
        # This runs for every rank of a large job, so `SameFrames.key` is written out.
        keys = sorted([(thread.role, *map(number_of, thread.frames)) for thread in stacks.threads])
        key = (stacks.error, *keys)
        group = joined.get(key)
        if group is None:
            joined[key] = StackGroup(list(ranks), stacks)
        else:
            group.ranks.extend(ranks)
    for group in joined.values():
        group.ranks.sort()
    return sorted(joined.values(), key=lambda group: (len(group.ranks), group.ranks))


def group_stacks(by_rank: Mapping[int, Stacks | None]) -> list[StackGroup]:
    """Groups the ranks that have stacks, as `join_groups` does."""
    return join_groups(([rank], stacks) for rank, stacks in by_rank.items() if stacks is not None)


def as_traceback(stacks: Stacks) -> str:
    """In the form of faulthandler, which is that of torch's `dump_traceback` handler."""
    blocks = []
    for thread in stacks.threads:
        heading = f"Thread {thread.name} of process {thread.pid} (most recent call first):"
        lines = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in thread.frames]
        blocks.append("\n".join([heading, *lines]))
    return "\n\n".join(blocks) + "\n"
