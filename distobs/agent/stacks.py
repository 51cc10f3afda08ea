"""A rank's stacks, its DataLoader workers' included."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from distobs.agent.rank.rank import Rank
from distobs.host import source_text
from distobs.host.log import log, tolerating
from distobs.host.py_spy import Spy, SpyError, SpyThread, parse_threads
from distobs.host.thread_choice import Describe, chosen_threads, loader_workers, shown
from distobs.model.frames.origin import is_probe
from distobs.model.snapshot import Frames, Stacks, Thread
from distobs.protocol import layout

_LEAST_READING_SECONDS = 0.2


async def take(rank: Rank, spy: Spy, timeout: float) -> Stacks:
    if rank.gone:
        return rank.last_stacks()
    progress = rank.cells[layout.PROGRESS_AT]
    deadline = time.monotonic() + timeout
    children = asyncio.gather(*(_child(pid, rank, spy, timeout) for pid in rank.process.python_children()))
    stacks = Stacks(source="py-spy", cpu=rank.cpu_share, in_io=rank.process.thread_in_io(rank.thread))
    try:
        threads = await spy.threads(rank.process.pid, timeout * 0.7)
    except SpyError as error:
        log.info("py-spy cannot read a rank", exc_info=error)
        answer = await rank.call("distobs_stacks", "", max(0.1, deadline - time.monotonic()))
        threads = [] if answer.reason else parse_threads(answer.body)
        stacks.source = "handler"
        if answer.reason:
            stacks.error = f"py-spy: {error}; the rank's own handler: {answer.text}"
    stacks.gil_age = rank.gil_age
    found = await _with_sources(lambda: _threads(threads, rank), deadline)
    stacks.threads = sorted(found, key=lambda thread: (thread.role != "training", thread.name))
    stacks.threads += [thread for child in await children for thread in child]
    if not stacks.error:
        rank.remember_stacks(stacks, progress)
    return stacks


async def sample(rank: Rank, spy: Spy, count: int, timeout: float) -> list[Frames]:
    """The training thread's stack at up to `count` moments."""
    samples: list[Frames] = []
    deadline = time.monotonic() + timeout * 0.7
    with tolerating("py-spy cannot sample a rank", SpyError):
        while len(samples) < count and time.monotonic() < deadline:
            threads = await spy.threads(rank.process.pid, deadline - time.monotonic())
            samples.append(await _with_sources(partial(training_frames, threads, rank, source_text.frame), deadline))
            await asyncio.sleep(random.uniform(0, 0.05))  # an even pause could keep time with the step
    return samples


def training_frames(threads: list[SpyThread], rank: Rank, describe: Describe) -> Frames:
    return next((thread.frames for thread in _threads(threads, rank, describe) if thread.role == "training"), ())


async def _with_sources(build: Callable[[], source_text.Built], deadline: float) -> source_text.Built:
    return await source_text.with_sources(build, max(_LEAST_READING_SECONDS, deadline - time.monotonic()))


async def _child(pid: int, rank: Rank, spy: Spy, timeout: float) -> list[Thread]:
    """A DataLoader worker's thread, or else the child's main one."""
    deadline = time.monotonic() + timeout
    try:
        threads = await spy.threads(pid, timeout)
    except SpyError as error:
        log.info("py-spy cannot read a rank's child", exc_info=error)
        return []
    if workers := loader_workers(threads):
        return await _with_sources(lambda: [_without_probe(each, "loader", rank) for each in workers], deadline)
    main = next((thread for thread in threads if thread.thread_name == "MainThread" and _is_the_jobs(thread)), None)
    if main is None or any("resource_tracker" in frame.filename for frame in main.frames):
        return []
    named = replace(main, thread_name="Child process")
    return await _with_sources(lambda: [_without_probe(named, "child", rank)], deadline)


def _threads(threads: list[SpyThread], rank: Rank, describe: Describe = source_text.frame) -> list[Thread]:
    chosen = filter(_is_the_jobs, chosen_threads(threads, lambda thread: _trains(thread, rank)))
    return [_without_probe(each, "training" if _trains(each, rank) else "other", rank, describe) for each in chosen]


def _without_probe(thread: SpyThread, role: str, rank: Rank, describe: Describe = source_text.frame) -> Thread:
    frames = [frame for frame in thread.frames if not is_probe(frame.filename)]
    return shown(replace(thread, frames=frames), role, rank.process, describe)


def _is_the_jobs(thread: SpyThread) -> bool:
    """Whether it runs Python, and is neither the probe's heartbeat nor its handlers' server."""
    if not thread.frames or thread.frames[-1].filename.endswith("/distobs/probe/sources/handlers/handler_server.py"):
        return False
    return not any("/distobs/probe/" in frame.filename and frame.name.endswith("_beat") for frame in thread.frames)


def _trains(thread: SpyThread, rank: Rank) -> bool:
    if thread.thread_name == "MainThread" and rank.thread == rank.process.pid:
        return True
    # Before Python 3.11, py-spy knows only Python's own id of a thread unless it may pause the process.
    if thread.os_thread_id is None:
        return thread.thread_id == rank.cells[layout.THREAD_IDENT]
    return thread.os_thread_id == rank.thread
