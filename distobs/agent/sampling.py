"""A sampling profile of a rank's training thread, taken without pausing it."""

from __future__ import annotations

import asyncio
import json
import random
import re
import time
from collections import Counter
from typing import Any

from distobs.agent.rank.rank import Rank
from distobs.agent.stacks import training_frames
from distobs.host import source_text
from distobs.host.log import log
from distobs.host.py_spy import Spy, SpyError
from distobs.model.origin import USER, origin
from distobs.model.snapshot import Frame, Frames
from distobs.protocol.wire import Answer, Profile

RATE = 50
HANDLER_RATE = 10  # each of these samples takes the rank's GIL
_READING_SECONDS = 1.0
_THREAD = re.compile(r'Thread (\w+)(?: "(.*)")?', re.S)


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


def _recorded(recording: dict[str, Any], rank: Rank) -> Counter[Frames]:
    frames = [{"filename": f["file"], "line": f["line"], "name": f["name"]} for f in recording["shared"]["frames"]]
    samples: Counter[Frames] = Counter()
    for thread in recording["profiles"]:
        if not (named := _THREAD.fullmatch(thread["name"])):
            continue
        # py-spy writes the system's id in decimal, or else Python's in hexadecimal.
        number = int(named[1], 0)
        ids = {"os_thread_id": None, "thread_id": number} if named[1].startswith("0x") else {"os_thread_id": number}
        known = {"pid": rank.process.pid, "thread_name": named[2], **ids}
        for stack, count in Counter(map(tuple, thread["samples"])).items():
            if found := training_frames([known | {"frames": [frames[at] for at in reversed(stack)]}], rank):
                samples[found] += count
    return samples


async def _from_handler(rank: Rank, end: float, deadline: float, refusal: SpyError) -> Profile:
    samples: Counter[Frames] = Counter()
    while time.monotonic() < end:
        answer = await rank.call("distobs_stacks", "", max(0.1, deadline - time.monotonic()))
        if answer.reason:
            message = f"py-spy: {refusal}; the rank's own handler: {answer.text}"
            return _packed(samples, "handler") if samples else Profile(failure=Answer.failure(answer.reason, message))
        if found := training_frames(json.loads(answer.body), rank):
            samples[found] += 1
        await asyncio.sleep(random.uniform(0, 2 / HANDLER_RATE))  # an even pause could keep time with the step
    return _packed(samples, "handler") if samples else Profile(failure=Answer.failure("error", str(refusal)))


def _packed(samples: Counter[Frames], source: str) -> Profile:
    if not samples:
        return Profile(failure=Answer.failure("error", "no sample showed the training thread"))
    places: dict[Frame, int] = {}
    stacks = [([places.setdefault(frame, len(places)) for frame in stack], count) for stack, count in samples.items()]
    return Profile(list(places), stacks, source)
