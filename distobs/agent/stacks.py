"""A rank's stacks, its DataLoader workers' included."""

from __future__ import annotations

import asyncio
import json
import random
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distobs.host import source_text
from distobs.host.log import log, tolerating
from distobs.host.process import Process
from distobs.host.py_spy import Spy, SpyError
from distobs.host.thread_choice import chosen_frames, chosen_threads
from distobs.model.secrets import mask_text
from distobs.model.snapshot import Frame, Frames, Stacks, Thread
from distobs.model.stacks import as_traceback as as_traceback  # SHIM
from distobs.protocol import layout

if TYPE_CHECKING:
    from distobs.agent.rank.rank import Rank

MAX_CHILDREN = 32
_LEAST_READING_SECONDS = 0.2
_CRASH_SIGNALS = {"Segm": "SIGSEGV", "Abort": "SIGABRT", "Bus": "SIGBUS", "Float": "SIGFPE", "Illegal": "SIGILL"}
_CRASH_FRAME = re.compile(r'^\s+File "(.*)", line (\d+) in (.*)$', re.M)


async def take(rank: Rank, spy: Spy, timeout: float) -> Stacks:
    if rank.gone:
        return rank.last_stacks()
    progress, deadline = rank.cells[layout.PROGRESS_AT], time.monotonic() + timeout
    child_pids = rank.process.python_children(MAX_CHILDREN)
    children = asyncio.gather(*(_child(pid, rank, spy, timeout) for pid in child_pids))
    stacks = Stacks(source="py-spy", cpu=rank.cpu_share, in_io=rank.process.thread_in_io(rank.thread))
    try:
        threads = await spy.threads(rank.process.pid, timeout * 0.7)
    except SpyError as error:
        log.info("py-spy cannot read a rank", exc_info=error)
        answer = await rank.call("distobs_stacks", "", max(0.1, deadline - time.monotonic()))
        threads = [] if answer.reason else json.loads(answer.body)
        stacks.source = "handler"
        if answer.reason:
            stacks.error = f"py-spy: {error}; the rank's own handler: {answer.text}"
    stacks.gil_age = rank.gil_age
    found = await _with_sources(threads, rank, deadline)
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
        while len(samples) < count and (left := deadline - time.monotonic()) > 0:
            threads = await _with_sources(await spy.threads(rank.process.pid, left), rank, deadline)
            samples.append(_of_training(threads))
            await asyncio.sleep(random.uniform(0, 0.05))  # an even pause could keep time with the step
    return samples


def training_frames(dumped: list[dict[str, Any]], rank: Rank) -> Frames:
    """From threads in the form of `py-spy dump --json`. They are bare, so that a line is equal in every sample."""
    return _of_training(_threads(dumped, rank, source_text.bare_frame))


def _of_training(threads: list[Thread]) -> Frames:
    return next((thread.frames for thread in threads if thread.role == "training"), ())


async def _with_sources(dumped: list[dict[str, Any]], rank: Rank, deadline: float) -> list[Thread]:
    seconds = max(_LEAST_READING_SECONDS, deadline - time.monotonic())
    return await source_text.with_sources(lambda: _threads(dumped, rank, source_text.frame), seconds)


async def _child(pid: int, rank: Rank, spy: Spy, timeout: float) -> list[Thread]:
    deadline = time.monotonic() + timeout
    try:
        threads = await _with_sources(await spy.threads(pid, timeout), rank, deadline)
    except SpyError as error:
        log.info("py-spy cannot read a rank's child", exc_info=error)
        return []
    loading = [thread for thread in threads if any(frame.function == "_worker_loop" for frame in thread.frames)]
    for thread in loading:
        # A forked worker still has its parent's frames under its own.
        depth = next(depth for depth, frame in enumerate(thread.frames) if frame.function == "_worker_loop")
        thread.role, thread.name, thread.frames = "loader", "DataLoader worker", thread.frames[: depth + 1]
    others = [thread for thread in threads if thread.name == "MainThread"][:1] if not loading else []
    for thread in others:
        thread.role, thread.name = "child", "Child process"
    return loading + [thread for thread in others if not any("resource_tracker" in f.file for f in thread.frames)]


def _threads(
    dumped: list[dict[str, Any]], rank: Rank, describe: Callable[[str, int, str, Process], Frame]
) -> list[Thread]:
    threads = []
    for thread in chosen_threads(dumped, lambda thread: _trains(thread, rank)):
        raw = chosen_frames(thread)
        if not raw or any("/distobs/probe/" in file and name.endswith("_beat") for file, _, name in raw):
            continue
        if raw[-1][0].endswith("/distobs/probe/sources/handlers/handler_server.py"):
            continue
        name = mask_text(thread["thread_name"] or "unnamed")
        frames = tuple(describe(file, line, function, rank.process) for file, line, function in raw if _is_shown(file))
        role = "training" if _trains(thread, rank) else "other"
        threads.append(Thread(name[:200], frames, role, thread["pid"], thread.get("active"), thread.get("owns_gil")))
    return threads


def _trains(thread: dict[str, Any], rank: Rank) -> bool:
    if thread["pid"] != rank.process.pid:
        return False
    if thread["thread_name"] == "MainThread" and rank.thread == rank.process.pid:
        return True
    # Before Python 3.11, py-spy knows only Python's own id of a thread unless it may pause the process.
    if thread["os_thread_id"] is None:
        return bool(thread["thread_id"] == rank.cells[layout.THREAD_IDENT])
    return bool(thread["os_thread_id"] == rank.thread)


def _is_shown(file: str) -> bool:
    return "/distobs/probe/" not in file and "/distobs/_boot/" not in file


def crash(rank: Rank) -> tuple[str | None, Frames]:
    """The signal and the Python stack that faulthandler wrote down, if native code crashed."""
    try:
        with rank.path.with_suffix(".crash").open(errors="replace") as file:
            text = file.read(1 << 16)
    except OSError as error:
        log.info("a rank has left no crash report", exc_info=error)
        return None, ()
    name = next((name for words, name in _CRASH_SIGNALS.items() if f"error: {words}" in text), None)
    found = [(file, int(line), name) for file, line, name in _CRASH_FRAME.findall(text) if _is_shown(file)]
    return name, source_text.frames(found, rank.process)
