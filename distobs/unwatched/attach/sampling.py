"""Reads ranks through /proc and py-spy, which pauses nothing and writes nothing."""

from __future__ import annotations

import asyncio
import time

from msgspec.structs import replace

from distobs.host import procfs, runtime, source_text
from distobs.host.process import RankProcess
from distobs.host.py_spy import Spy, SpyError, SpyThread
from distobs.host.thread_choice import chosen_threads, loader_workers, shown
from distobs.model.frames.origin import MACHINERY, origin
from distobs.model.snapshot import Thread
from distobs.unwatched.attach import local_variables
from distobs.unwatched.attach.evidence import Reading, Watched

SPY_SECONDS = 20.0
READING_SECONDS = 5.0
_TRIES = 3
_DEVICE_THREADS = ("pt_nccl", "pt_autograd", "cuda")


async def _dump(spy: Spy, pid: int) -> list[SpyThread]:
    try:
        threads = await spy.threads(pid, SPY_SECONDS, "--locals")
    except SpyError as error:
        if error.refused:
            raise
        threads = await spy.threads(pid, SPY_SECONDS)  # variables change under the reader more often than frames
    return [thread for thread in threads if thread.frames]


def _main(threads: list[SpyThread], pid: int) -> SpyThread:
    # py-spy lists the oldest thread last.
    return min(reversed(threads), key=lambda each: (each.os_thread_id != pid, each.thread_name != "MainThread"))


def main_stack(pid: int) -> local_variables.Stack:
    """The main thread's frames, with variables if they can be had: a rank whose index is not read counts as dead."""
    stack: local_variables.Stack = []
    for _ in range(_TRIES):
        try:
            threads = asyncio.run(_dump(Spy(), pid))
        except SpyError:
            continue
        stack = _main(threads, pid).frames if threads else []
        if any(frame.locals for frame in stack):
            break
    return stack


def _training(threads: list[SpyThread], pid: int) -> SpyThread:
    """The main thread, or the one that does its work: a trainer that it joins, or autograd's."""
    main = _main(threads, pid)
    others = [thread for thread in reversed(threads) if thread is not main]
    if main.frames[0].name == "_engine_run_backward":
        for thread in others:
            name = procfs.read(pid, f"task/{thread.os_thread_id}/comm")
            if "/torch/" in thread.frames[-1].filename or name.startswith("pt_autograd"):
                return replace(thread, frames=thread.frames + main.frames)
    if any(frame.filename.endswith("/threading.py") and frame.name.endswith("join") for frame in main.frames[:2]):
        own = [each for each in others if any(origin(frame.filename) != MACHINERY for frame in each.frames)]
        return own[0] if len(own) == 1 else main
    return main


class Sampler:
    """Reads one rank again and again, and owns its readings. Used on the examination's event loop."""

    def __init__(self, key: str) -> None:
        self.process = RankProcess(key)
        self.process.close()  # nobody here asks how it ended
        self.watched = Watched(self.process.pid)
        self.refused = False

    async def read(self, spy: Spy) -> None:
        pid = self.process.pid
        thread = pid
        reading = Reading(at=0.0)
        try:
            if threads := await _dump(spy, pid):
                training = _training(threads, pid)
                thread = training.os_thread_id or pid
                others = [each for each in threads if each.thread_id != training.thread_id]
                kept = chosen_threads([training, *others], lambda each: each is training)
                reading.threads = await self._shown([training], "training")
                reading.threads += await self._shown([each for each in kept if each is not training], "other")
                reading.variables = local_variables.checksum(training.frames)
                reading.arguments = local_variables.arguments(training.frames)
            else:
                reading.error = "py-spy: it runs no Python code"
        except SpyError as error:
            reading.error = f"py-spy: {error}"
            self.refused = error.refused
        self._add_counters(reading, thread)
        self.watched.readings.append(reading)

    def _add_counters(self, reading: Reading, thread: int) -> None:
        pid = self.process.pid
        names = procfs.thread_names(pid)

        def wakes(*threads: int) -> int:
            return sum(procfs.status_number(pid, "voluntary_ctxt_switches", each) or 0 for each in threads)

        reading.at = time.monotonic()
        if stat := runtime.stat_of(self.process.key):
            reading.stopped = stat.state in "Tt"
            reading.process_cpu_seconds = stat.cpu_seconds
        reading.in_io = self.process.thread_in_io(thread)
        reading.cpu_seconds = self.process.thread_cpu_seconds(thread) or 0.0
        reading.wakes = wakes(thread)
        reading.backward_wakes = wakes(*(each for each, name in names.items() if name.startswith("pt_autograd")))
        reading.collective_wakes = wakes(*(each for each, name in names.items() if name.startswith("pt_gloo")))
        self.watched.on_device |= any(name.startswith(_DEVICE_THREADS) for name in names.values())

    async def read_loaders(self, spy: Spy) -> None:
        asked = (spy.threads(pid, SPY_SECONDS) for pid in self.process.python_children())
        dumps = [dump for dump in await asyncio.gather(*asked, return_exceptions=True) if isinstance(dump, list)]
        self.watched.loaders = await self._shown([each for dump in dumps for each in loader_workers(dump)], "loader")

    async def _shown(self, threads: list[SpyThread], role: str) -> list[Thread]:
        return await source_text.with_sources(lambda: [shown(t, role, self.process) for t in threads], READING_SECONDS)
