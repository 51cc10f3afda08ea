"""Which ranks stand at the same lines. Pages, the API, commands and bundles all group stacks by the key here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from distobs.model.frames.origin import library_path
from distobs.model.snapshot import Frame, Frames, Stacks

StackKey = tuple[int, ...]  # a number for each frame's line, innermost first
_Code = tuple[str, int, str, str]


class StackGroup(NamedTuple):
    ranks: list[int]
    stacks: Stacks  # those of one of the ranks


@lru_cache(maxsize=4096)
def _name(file: str, has_text: bool) -> str:
    """What copies of a file share. Many files are called `utils.py`, so that counts only along with a line's text."""
    return library_path(file) or (file.rpartition("/")[2] if has_text else file)


def _code(frame: Frame) -> _Code:
    return _name(frame.file, bool(frame.text)), frame.line, frame.function, frame.text


class SameFrames(dict[Frame, int]):
    """Numbers the lines that frames stand at. The same code in different folders gets the same number.

    Make one for each comparison, as only its own keys are comparable. It is a dictionary for speed: a large job has a
    million frames, few of which differ, and looking one up costs less than calling a cached function.
    """

    def __init__(self) -> None:
        self._of_line: dict[tuple[str, int], int] = {}
        self._of_code: dict[_Code, int] = {}
        self._first_of_code: dict[_Code, Frame] = {}
        self._replacements: dict[Frame, Frame] = {}

    def __missing__(self, frame: Frame) -> int:
        # By path first, so that a file is one file also where a node could not read its text.
        line = (frame.file, frame.line)
        if line not in self._of_line:
            self._of_line[line] = self._of_code.setdefault(_code(frame), len(self._of_code))
        return self.setdefault(frame, self._of_line[line])

    def _first_like(self, frame: Frame) -> Frame:
        return self._replacements.setdefault(frame, self._first_of_code.setdefault(_code(frame), frame))

    def __call__(self, frames: Frames) -> Frames:
        """Replaces each frame by the first one seen that is the same code."""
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
        key = (stacks.error, stacks.between_calls, stacks.source == "crash", stacks.raised, *keys)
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
        is_traceback = stacks.raised and thread.role == "training"
        name = f"{thread.name}, in" if is_traceback else f"Thread {thread.name} of"
        heading = f"{name} process {thread.pid} (most recent call first):"
        lines = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in thread.frames]
        blocks.append("\n".join([heading, *lines]))
    return "\n\n".join(blocks) + "\n"
