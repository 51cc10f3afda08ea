"""What a process needs in order to hold thousands of links."""

from __future__ import annotations

import gc
import resource
from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from distobs.host.log import tolerating
from distobs.model.snapshot import Frames, RankDetail

MOST_DESCRIPTORS = 65536


@cache
def raise_descriptor_limit() -> None:
    with tolerating("the descriptor limit cannot be raised", OSError, ValueError):
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = MOST_DESCRIPTORS if most == resource.RLIM_INFINITY else min(most, MOST_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, wanted), most))


@cache
def collect_seldom() -> None:
    """Digests are millions of objects in no cycle, and at Python's usual pace walking them is most of the work."""
    gc.set_threshold(200_000, 10, 10)


def share_frames(details: Iterable[RankDetail], seen: dict[Frames, Frames]) -> None:
    """Ranks stand at the same lines, and a copy of those for each rank would be most of the memory."""
    for detail in details:
        if detail.stacks:
            for thread in detail.stacks.threads:
                thread.frames = seen.setdefault(thread.frames, thread.frames)
        for group in detail.creations.values():
            group.frames = seen.setdefault(group.frames, group.frames)
        for number, call in detail.calls.items():
            detail.calls[number] = replace(call, frames=seen.setdefault(call.frames, call.frames))
