"""From samples to shares of time, and from those to the boxes of a flame graph."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from distobs.diagnosis.wording import own_frames
from distobs.model.frames.stacks import SameFrames
from distobs.model.snapshot import Frame, Frames
from distobs.protocol.wire import Profile

MAX_BOXES = 500
LEAST_SHARE = 0.004
# A difference is named if it is this large, and this many standard errors from none.
LEAST_EXCESS = 0.1
LEAST_ERRORS = 3.5
_MOST_OF_THE_EXCESS = 0.7


@dataclass
class SampledRanks:
    """Some ranks' samples. Each rank weighs the same, however many samples it gave."""

    ranks: list[int]
    samples: int = 0
    paths: dict[Frames, float] = field(default_factory=lambda: defaultdict(float))  # outermost first, with callees
    lines: dict[Frame, float] = field(default_factory=lambda: defaultdict(float))  # the user's, with callees
    own: dict[Frame, float] = field(default_factory=lambda: defaultdict(float))  # as the innermost of the user's
    depths: dict[Frame, int] = field(default_factory=dict)


@dataclass
class Box:
    frame: Frame
    depth: int
    start: float
    share: float
    other_share: float | None  # of the same path on the other side
    user: bool
    excess: bool


def side(profiles: dict[int, Profile], collapsed: bool, same: SameFrames) -> SampledRanks:
    result = SampledRanks(sorted(profiles))
    weights: dict[Frames, float] = defaultdict(float)
    for profile in profiles.values():
        total = sum(count for _, count in profile.stacks)
        result.samples += total
        frames = same(tuple(profile.frames))
        for places, count in profile.stacks:
            weights[tuple(frames[place] for place in places)] += count / total / len(profiles)
    for stack, weight in weights.items():
        own = own_frames(stack) or stack[:1]
        result.own[own[0]] += weight
        for depth, frame in enumerate(dict.fromkeys(reversed(own))):
            result.lines[frame] += weight
            result.depths[frame] = depth
        path = _collapsed(stack, own) if collapsed else stack[::-1]
        for length in range(1, len(path) + 1):
            result.paths[path[:length]] += weight
    return result


def _collapsed(stack: Frames, own: Frames) -> Frames:
    """Without the framework between the user's frames. Of what the last one called, the innermost function stays."""
    called = () if stack[0] == own[0] else (Frame(stack[0].file, 0, stack[0].function),)
    return (*reversed(own), *called)


def exceeds(share: float, other_share: float, one: SampledRanks, other: SampledRanks) -> bool:
    pooled = min(1.0, (share * one.samples + other_share * other.samples) / (one.samples + other.samples))
    error = math.sqrt(pooled * (1 - pooled) * (1 / one.samples + 1 / other.samples))
    return share - other_share >= max(LEAST_EXCESS, LEAST_ERRORS * error)


def costlier_line(one: SampledRanks, other: SampledRanks) -> Frame | None:
    """The innermost line that accounts for most of the time that one side spends and the other does not."""
    excess = {
        frame: share - other.lines.get(frame, 0)
        for frame, share in one.lines.items()
        if exceeds(share, other.lines.get(frame, 0), one, other)
    }
    least = _MOST_OF_THE_EXCESS * max(excess.values(), default=0)
    largest = (frame for frame in excess if excess[frame] >= least)
    return max(largest, key=lambda frame: (one.depths[frame], excess[frame]), default=None)


def boxes(one: SampledRanks, other: SampledRanks | None) -> list[Box]:
    """Callers before callees, and neighbours in the order of the source, so that two graphs can be compared."""
    wide = (path for path, share in one.paths.items() if share >= LEAST_SHARE)
    kept = sorted(wide, key=lambda path: (-one.paths[path], len(path)))[:MAX_BOXES]
    free: dict[Frames, float] = {(): 0.0}  # where each box's next callee starts
    result = []
    for path in sorted(kept, key=lambda path: [(frame.file, frame.line, frame.function, frame.text) for frame in path]):
        share = one.paths[path]
        theirs = other.paths.get(path, 0.0) if other else None
        start = free[path[:-1]]
        free[path] = start
        free[path[:-1]] += share
        excess = other is not None and exceeds(share, theirs or 0.0, one, other)
        result.append(Box(path[-1], len(path) - 1, start, share, theirs, path[-1] in one.lines, excess))
    return result
