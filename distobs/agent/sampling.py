"""A sampling profile of a rank's training thread, taken without pausing it."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterable

from distobs.agent.rank.rank import Rank
from distobs.agent.stacks import training_frames
from distobs.host import source_text
from distobs.host.log import log
from distobs.host.py_spy import RecordedStack, Spy, SpyError, parse_threads
from distobs.model.frames.origin import USER, origin
from distobs.model.snapshot import Frame, Frames
from distobs.protocol.wire import Answer, Profile

RATE = 50
HANDLER_RATE = 10  # each of these samples takes the rank's GIL
_READING_SECONDS = 1.0


async def profile(rank: Rank, spy: Spy, seconds: int, timeout: float) -> Profile:
    if rank.gone:
        return Profile(failure=Answer.failure("dead", "the rank has ended"))
    deadline = time.monotonic() + timeout
    try:
        recording = await spy.record(rank.process.pid, seconds, RATE, timeout)
        taken = _packed(await asyncio.to_thread(_recorded, recording, rank), "py-spy")
    except SpyError as error:
        log.info("py-spy cannot profile a rank", exc_info=error)
        taken = await _from_handler(rank, min(deadline, time.monotonic() + seconds), deadline, error)
    taken.frames = await source_text.with_sources(lambda: _with_text(taken.frames, rank), _READING_SECONDS)
    return taken


def _with_text(frames: list[Frame], rank: Rank) -> list[Frame]:
    """Only the user's own lines get it: a profile passes through too many of the libraries' files."""
    return [
        source_text.frame(each.file, each.line, each.function, rank.process) if origin(each.file) == USER else each
        for each in frames
    ]


def _recorded(recording: Iterable[RecordedStack], rank: Rank) -> Counter[Frames]:
    """The frames are bare, so that a line is equal in every sample."""
    samples: Counter[Frames] = Counter()
    for thread, count in recording:
        if found := training_frames([thread], rank, source_text.bare_frame):
            samples[found] += count
    return samples


async def _from_handler(rank: Rank, end: float, deadline: float, refusal: SpyError) -> Profile:
    samples: Counter[Frames] = Counter()
    while time.monotonic() < end:
        answer = await rank.call("distobs_stacks", "", max(0.1, deadline - time.monotonic()))
        if answer.reason:
            message = f"py-spy: {refusal}; the rank's own handler: {answer.text}"
            return _packed(samples, "handler") if samples else Profile(failure=Answer.failure(answer.reason, message))
        if found := training_frames(parse_threads(answer.body), rank, source_text.bare_frame):
            samples[found] += 1
        await asyncio.sleep(random.uniform(0, 2 / HANDLER_RATE))  # an even pause could keep time with the step
    return _packed(samples, "handler") if samples else Profile(failure=Answer.failure("error", str(refusal)))


def _packed(samples: Counter[Frames], source: str) -> Profile:
    if not samples:
        return Profile(failure=Answer.failure("error", "no sample showed the training thread"))
    places: dict[Frame, int] = {}
    stacks = [([places.setdefault(frame, len(places)) for frame in stack], count) for stack, count in samples.items()]
    return Profile(list(places), stacks, source)
