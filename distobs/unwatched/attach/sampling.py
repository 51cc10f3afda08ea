"""Reads ranks through /proc and py-spy, which pauses nothing and writes nothing."""

from __future__ import annotations

import asyncio
import json
import os
import time
from typing import Any

from distobs.agent.stacks import MAX_CHILDREN
from distobs.host import source_text
from distobs.host.process import Process
from distobs.host.py_spy import Spy, SpyError
from distobs.host.thread_choice import chosen_frames, chosen_threads
from distobs.model.origin import MACHINERY, origin
from distobs.model.secrets import mask_text
from distobs.model.snapshot import Thread
from distobs.unwatched.attach import local_variables, process_table
from distobs.unwatched.attach.evidence import Reading, Watched

SPY_SECONDS = 20.0
READING_SECONDS = 5.0
_TRIES = 3
_DEVICE_THREADS = ("pt_nccl", "pt_autograd", "cuda")
Dumped = dict[str, Any]  # a thread, as py-spy gives it


async def _dump(spy: Spy, pid: int) -> list[Dumped]:
    try:
        threads: list[Dumped] = json.loads(await spy.dump(pid, ["--json", "--nonblocking", "--locals"], SPY_SECONDS))
    except (SpyError, ValueError) as error:
        if isinstance(error, SpyError) and error.refused:
            raise
        threads = await spy.threads(pid, SPY_SECONDS)  # variables change under the reader more often than frames
    return [thread for thread in threads if thread["frames"]]


def _main(threads: list[Dumped], pid: int) -> Dumped:
    # py-spy lists the oldest thread last.
    return min(reversed(threads), key=lambda each: (each["os_thread_id"] != pid, each["thread_name"] != "MainThread"))


def main_stack(pid: int) -> local_variables.Stack:
    """With its variables if they can be had: a rank whose index is not read would be taken for dead."""
    stack: local_variables.Stack = []
    for _ in range(_TRIES):
        try:
            threads = asyncio.run(_dump(Spy(), pid))
        except (SpyError, ValueError):
            continue
        stack = _main(threads, pid)["frames"] if threads else []
        if any(frame.get("locals") for frame in stack):
            break
    return stack


def _training(threads: list[Dumped], pid: int) -> Dumped:
    """The main thread, or the one that does its work: a trainer that it joins, or autograd's."""
    main = _main(threads, pid)
    others = [thread for thread in reversed(threads) if thread is not main]
    if main["frames"][0]["name"] == "_engine_run_backward":
        for thread in others:
            outermost = thread["frames"][-1]["filename"]
            if "/torch/" in outermost or _os_name(pid, thread).startswith("pt_autograd"):
                return thread | {"frames": thread["frames"] + main["frames"]}
    if any(f["filename"].endswith("/threading.py") and f["name"].endswith("join") for f in main["frames"][:2]):
        own = [each for each in others if any(origin(frame["filename"]) != MACHINERY for frame in each["frames"])]
        return own[0] if len(own) == 1 else main
    return main


def _os_name(pid: int, thread: Dumped) -> str:
    return process_table.read(pid, f"task/{thread['os_thread_id']}/comm")


class Sampler:
    """One rank."""

    def __init__(self, key: str) -> None:
        self.process = Process(key)
        self.process.close()  # nobody here asks how it ended
        self.watched = Watched(self.process.pid)
        self.refused = False

    async def read(self, spy: Spy) -> None:
        pid, reading = self.process.pid, Reading(at=0.0)
        thread = pid
        try:
            if threads := await _dump(spy, pid):
                training = _training(threads, pid)
                thread = training["os_thread_id"] or pid
                others = [each for each in threads if each["thread_id"] != training["thread_id"]]
                kept = chosen_threads([training, *others], lambda each: each is training)
                reading.threads = [await self._thread(training, "training")]
                reading.threads += [await self._thread(each, "other") for each in kept if each is not training]
                reading.variables = local_variables.checksum(training["frames"])
                reading.arguments = local_variables.arguments(training["frames"])
            else:
                reading.error = "py-spy: it runs no Python code"
        except (SpyError, ValueError) as error:
            reading.error = f"py-spy: {error}"
            self.refused = isinstance(error, SpyError) and error.refused
        self._add_counters(reading, thread)
        self.watched.readings.append(reading)

    def _add_counters(self, reading: Reading, thread: int) -> None:
        pid, fields = self.process.pid, self.process.stat()
        names = process_table.thread_names(pid)

        def wakes(*threads: int) -> int:
            return sum(process_table.status_number(pid, "voluntary_ctxt_switches", each) or 0 for each in threads)

        reading.at = time.monotonic()
        reading.stopped = fields[:1] in (["T"], ["t"])
        reading.in_io = self.process.thread_in_io(thread)
        reading.cpu_seconds = self.process.thread_cpu_seconds(thread) or 0.0
        reading.process_cpu_seconds = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
        reading.wakes = wakes(thread)
        reading.backward_wakes = wakes(*(each for each, name in names.items() if name.startswith("pt_autograd")))
        reading.collective_wakes = wakes(*(each for each, name in names.items() if name.startswith("pt_gloo")))
        self.watched.on_device |= any(name.startswith(_DEVICE_THREADS) for name in names.values())

    async def read_loaders(self, spy: Spy) -> None:
        children = self.process.python_children(MAX_CHILDREN)
        dumps = await asyncio.gather(*(spy.threads(pid, SPY_SECONDS) for pid in children), return_exceptions=True)
        self.watched.loaders = []
        for thread in (thread for dump in dumps if isinstance(dump, list) for thread in dump):
            names = [frame["name"] for frame in thread["frames"]]
            if "_worker_loop" in names:  # beneath it, a forked worker still has its parent's frames
                own = {"frames": thread["frames"][: names.index("_worker_loop") + 1]}
                loader = await self._thread(thread | own | {"thread_name": "DataLoader worker"}, "loader")
                self.watched.loaders.append(loader)

    async def _thread(self, thread: Dumped, role: str) -> Thread:
        raw = chosen_frames(thread)
        frames = await source_text.with_sources(lambda: source_text.frames(raw, self.process), READING_SECONDS)
        name = mask_text(thread["thread_name"] or "unnamed")[:200]
        return Thread(name, frames, role, thread["pid"], thread.get("active"), thread.get("owns_gil"))
