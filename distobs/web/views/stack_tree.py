"""Merges the ranks' stacks into a tree, from the outermost frame inwards."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field
from itertools import groupby

from distobs.diagnosis.wording import own_frames
from distobs.model.frames.stacks import StackKey
from distobs.model.snapshot import Frame, Frames

MAX_STACKS = 24
_ALWAYS_SHOWN = 2  # the oddest stack and the commonest


@dataclass(eq=False)
class TreeStack:
    ranks: list[int]
    frames: Frames  # innermost first
    key: StackKey
    ended: bool = False
    with_gil: list[int] = field(default_factory=list)
    raised: str = ""  # the exception that these are the frames of


@dataclass
class Branch:
    ranks: list[int]
    runs: list[tuple[bool, list[Frame]]]  # neighbouring frames, and whether they are the user's
    children: list[Branch] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)  # ranks that go on in branches that are not drawn
    ended: list[int] = field(default_factory=list)
    raised: list[int] = field(default_factory=list)
    with_gil: list[int] = field(default_factory=list)


def merge(stacks: list[TreeStack], culprits: Set[int], most_frames: int) -> Branch:
    """At each fork the culprits' branch comes first, then those with the fewest ranks."""

    def oddness(part: list[TreeStack]) -> tuple[object, ...]:
        ranks = _ranks(part)
        return culprits.isdisjoint(ranks), len(ranks), ranks[0]

    alike: dict[StackKey, list[TreeStack]] = {}
    for stack in stacks:
        alike.setdefault(stack.key, []).append(stack)
    shown = _chosen(sorted(alike.values(), key=oddness), most_frames)
    own = {frame for stack in shown for frame in own_frames(stack.frames)}

    def grow(part: list[TreeStack], depth: int) -> Branch:
        trunk = []
        forks = _forks(part, depth)
        while len(forks) == 1 and None not in forks:
            trunk.append(part[0].frames[-1 - depth])
            depth += 1
            forks = _forks(part, depth)
        branch = Branch(_ranks(part), [(mine, list(run)) for mine, run in groupby(trunk, own.__contains__)])
        if len(forks) == 1:
            branch.ended = _ranks([stack for stack in part if stack.ended and not stack.raised])
            branch.raised = _ranks([stack for stack in part if stack.raised])
            branch.with_gil = sorted({rank for stack in part for rank in stack.with_gil})
            return branch
        for fork in sorted(forks.values(), key=oddness):
            if shown.isdisjoint(fork):
                branch.left_out += _ranks(fork)
            else:
                branch.children.append(grow(fork, depth))
        return branch

    return grow(stacks, 0)


def _ranks(stacks: list[TreeStack]) -> list[int]:
    return sorted({rank for stack in stacks for rank in stack.ranks})


def _forks(stacks: list[TreeStack], depth: int) -> dict[int | None, list[TreeStack]]:
    """The stacks by their line at that depth; None holds those that end above it."""
    forks: dict[int | None, list[TreeStack]] = {}
    for stack in stacks:
        forks.setdefault(stack.key[-1 - depth] if depth < len(stack.key) else None, []).append(stack)
    return forks


def _chosen(oddest_first: list[list[TreeStack]], most_frames: int) -> set[TreeStack]:
    """Taken from both ends in turn, since an odd stack says little without the usual one."""
    from_both_ends = (part[0] for pair in zip(oddest_first, reversed(oddest_first), strict=True) for part in pair)
    chosen: set[TreeStack] = set()
    for stack in list(dict.fromkeys(from_both_ends))[:MAX_STACKS]:
        most_frames -= len(stack.frames)
        if most_frames < 0 and len(chosen) >= _ALWAYS_SHOWN:
            break
        chosen.add(stack)
    return chosen
