"""A rank's stacks, its DataLoader workers' included."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from distobs.agent.rank.rank import Rank
from distobs.host import procfs, source_text
from distobs.host.log import log, tolerating
from distobs.host.py_spy import Spy, SpyError, SpyThread, parse_threads
from distobs.host.thread_choice import (
    Describe,
    autograds_among,
    chosen_threads,
    engine_call,
    loader_workers,
    on_top_of,
    shown,
)
from distobs.model.frames.last_stacks import with_ending
from distobs.model.frames.origin import is_probe
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Frames, Stacks, Thread
from distobs.protocol import layout, slots

MAX_PATH = 400
_LEAST_READING_SECONDS = 0.2
_CPU_SECONDS = 0.5  # for which autograd's threads are timed, in a rank that is in backward
_LEAST_CPU_SECONDS = 0.2  # the kernel counts in hundredths


class _Backward(NamedTuple):
    """A backward pass that the training thread has left to autograd's own threads, as on any device but the CPU."""

    threads: list[SpyThread]  # all of the rank's, with the two that share the pass joined into one
    workers: list[int]  # the system's ids of those that may be doing the work


async def take(rank: Rank, spy: Spy, timeout: float) -> Stacks:
    if rank.gone:
        return rank.last_stacks()
    progress = rank.cells[layout.PROGRESS_AT]
    deadline = time.monotonic() + timeout
    children = asyncio.gather(*(child_threads(pid, rank, spy, timeout) for pid in rank.process.python_children()))
    stacks = Stacks(source="py-spy", cpu=rank.cpu_share, in_io=rank.process.thread_in_io(rank.thread))
    stacks.file = mask_text(rank.process.file_in_use(rank.thread), rank.secrets)[-MAX_PATH:]
    if rank.cells[layout.PHASE] == layout.INPUT:
        stacks.shared_memory_free = rank.process.shared_memory_free()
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
    stacks.between_calls = rank.calls.is_idle(time.monotonic())
    if backward := _backward(threads, rank):
        threads = backward.threads
        stacks.in_io = any(map(rank.process.thread_in_io, backward.workers))
        stacks.cpu = await _busiest_share(rank, backward.workers, min(_CPU_SECONDS, (deadline - time.monotonic()) / 2))
    found = await _with_sources(lambda: _with_suspended_call(_threads(threads, rank), rank), deadline)
    if rank.file.slot(slots.SUSPENDED):  # that the event loop waits on its sockets says nothing of the call
        stacks.in_io = False
    stacks.threads = sorted(found, key=lambda thread: (thread.role != "training", thread.name))
    stacks.threads += [thread for child in await children for thread in child]
    if not stacks.threads and (ending := rank.ending()) and ending.error:
        return with_ending(stacks, ending, rank.process.pid)
    if stacks.threads and not stacks.error:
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
    if backward := _backward(threads, rank):
        threads = backward.threads
    training = training_thread(threads, rank)
    return job_frames(training, rank, describe) if training else ()


def training_thread(threads: list[SpyThread], rank: Rank) -> SpyThread | None:
    return next((thread for thread in threads if _trains(thread, rank) and is_the_jobs(thread)), None)


def job_frames(thread: SpyThread, rank: Rank, describe: Describe) -> Frames:
    return _without_probe(thread, "training", rank, describe).frames


def _backward(threads: list[SpyThread], rank: Rank) -> _Backward | None:
    caller = training_thread(threads, rank)
    place = engine_call(caller) if caller else None
    if caller is None or place is None:
        return None
    autograd_ids = procfs.autograd_threads(rank.process.pid)
    others = [thread for thread in threads if thread is not caller and is_the_jobs(thread)]
    if in_python := autograds_among(others, autograd_ids):
        autograd = in_python[0]
        joined = [on_top_of(caller, autograd), *(thread for thread in others if thread is not autograd)]
        return _Backward(joined, [autograd.os_thread_id] if autograd.os_thread_id else autograd_ids)
    # The caller runs the graph's nodes on the CPU itself, and may be in a hook of one.
    return _Backward(threads, [rank.thread, *autograd_ids]) if autograd_ids and place == 0 else None


async def _busiest_share(rank: Rank, threads: list[int], seconds: float) -> float | None:
    """The largest share of a core that one of these threads takes from now on."""
    if seconds < _LEAST_CPU_SECONDS:
        return None
    began = time.monotonic()
    before = [rank.process.thread_cpu_seconds(thread) for thread in threads]
    await asyncio.sleep(seconds)
    after = [rank.process.thread_cpu_seconds(thread) for thread in threads]
    used = [last - first for first, last in zip(before, after, strict=True) if first is not None and last is not None]
    return max(used) / (time.monotonic() - began) if used else None


async def _with_sources(build: Callable[[], source_text.Built], deadline: float) -> source_text.Built:
    return await source_text.with_sources(build, max(_LEAST_READING_SECONDS, deadline - time.monotonic()))


async def child_threads(pid: int, rank: Rank, spy: Spy, timeout: float) -> list[Thread]:
    """A DataLoader worker's thread, or else the child's main one."""
    deadline = time.monotonic() + timeout
    try:
        threads = await spy.threads(pid, timeout)
    except SpyError as error:
        log.info("py-spy cannot read a rank's child", exc_info=error)
        return []
    if workers := loader_workers(threads):
        return await _with_sources(lambda: [_without_probe(each, "loader", rank) for each in workers], deadline)
    main = next((thread for thread in threads if thread.thread_name == "MainThread" and is_the_jobs(thread)), None)
    if main is None or any("resource_tracker" in frame.filename for frame in main.frames):
        return []
    named = replace(main, thread_name="Child process")
    return await _with_sources(lambda: [_without_probe(named, "child", rank)], deadline)


def _threads(threads: list[SpyThread], rank: Rank) -> list[Thread]:
    chosen = filter(is_the_jobs, chosen_threads(threads, lambda thread: _trains(thread, rank)))
    return [_without_probe(each, "training" if _trains(each, rank) else "other", rank) for each in chosen]


def _with_suspended_call(threads: list[Thread], rank: Rank) -> list[Thread]:
    """A call that waits in an `await` takes the place of the thread that runs its event loop."""
    frames = rank.frames(rank.file.slot(slots.SUSPENDED))
    if not frames:
        return threads
    return [Thread("Call in await", frames, "training", rank.process.pid), *(replace(t, role="other") for t in threads)]


def _without_probe(thread: SpyThread, role: str, rank: Rank, describe: Describe = source_text.frame) -> Thread:
    frames = [frame for frame in thread.frames if not is_probe(frame.filename)]
    return shown(replace(thread, frames=frames), role, rank.process, describe)


def is_the_jobs(thread: SpyThread) -> bool:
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
