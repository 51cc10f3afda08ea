"""Runs py-spy and parses what it prints. It reads from outside, so a process may be stopped or hold the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys
import sysconfig
from collections import Counter
from collections.abc import Awaitable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from distobs.host import syscalls

MAX_AT_ONCE = 8
_TRIES = 4
_RECORDED_THREAD = re.compile(r'Thread (\w+)(?: "(.*)")?', re.S)
# Starting a program blocks until the kernel has found it, and py-spy may be installed on a file system that hangs.
_THROUGH_SHELL = ["/bin/sh", "-c", 'exec "$0" "$@"'] if os.path.exists("/bin/sh") else []


class SpyVariable(Struct):
    name: str
    repr: str | None = None


class SpyFrame(Struct):
    filename: str
    line: int
    name: str
    locals: list[SpyVariable] | None = None

    @property
    def function(self) -> str:
        """Its name without that of its class."""
        return self.name.rpartition(".")[2]


class SpyThread(Struct):
    """As `py-spy dump --json` gives it, and the probe's `distobs_stacks` handler."""

    pid: int
    frames: list[SpyFrame]  # innermost first
    thread_name: str | None = None
    thread_id: int = 0  # Python's
    os_thread_id: int | None = None
    active: bool | None = None
    owns_gil: bool | None = None


class RecordedStack(NamedTuple):
    thread: SpyThread
    samples: int


def parse_threads(text: str | bytes) -> list[SpyThread]:
    # Not msgspec's decoder, which refuses the lone surrogates of a file name that is no UTF-8.
    return msgspec.convert(json.loads(text), list[SpyThread])


class SpyError(Exception):
    @property
    def refused(self) -> bool:
        return "ermission" in str(self) or "not permitted" in str(self) or "not installed" in str(self)


class Spy:
    """The py-spy program, and the turns that limit how many dumps run at once. Used on one event loop."""

    def __init__(self) -> None:
        folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
        self._program = shutil.which("py-spy", path=os.pathsep.join(folders))
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def threads(self, pid: int, timeout: float, *options: str) -> list[SpyThread]:
        try:
            return parse_threads(await self.dump(pid, ["--json", "--nonblocking", *options], timeout))
        except ValueError as error:
            raise SpyError(str(error)) from None

    async def dump(self, pid: int, options: list[str], timeout: float) -> str:
        async def in_turn() -> str:
            async with self._turns:
                return await self._run(["dump", "--pid", str(pid), *options])

        return await _within(timeout, in_turn())

    async def record(self, pid: int, seconds: int, rate: int, timeout: float) -> Iterator[RecordedStack]:
        """Every thread's different stacks. It takes no turn, or it would hold up the diagnosis."""
        # In memory: the job may hang on the file system of /tmp, and its loaders need the space in /dev/shm.
        with open(syscalls.memfd_create("profile"), "rb") as file:
            options = ["--pid", str(pid), "--duration", str(seconds), "--rate", str(rate), "--nonblocking", "--idle"]
            output = ["--format", "speedscope", "--full-filenames", "-o", f"/proc/{os.getpid()}/fd/{file.fileno()}"]
            await _within(timeout, self._run(["record", *options, *output]))
            try:
                return _recorded_stacks(json.load(file), pid)
            except ValueError:
                raise SpyError("py-spy wrote no profile") from None

    async def _run(self, arguments: list[str]) -> str:
        if self._program is None:
            raise SpyError("py-spy is not installed")
        # A process that is not paused may change its stack under the reader, so a failure is tried again.
        for _ in range(_TRIES):
            pipe = asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(
                *_THROUGH_SHELL, self._program, *arguments, stdout=pipe, stderr=pipe
            )
            try:
                output, complaint = await process.communicate()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
            if process.returncode == 0:
                return output.decode(errors="replace")
            error = SpyError(complaint.decode(errors="replace").strip().partition("\n")[0][:300])
            if error.refused:
                break
        raise error


def _recorded_stacks(speedscope: dict[str, Any], pid: int) -> Iterator[RecordedStack]:
    frames = [SpyFrame(frame["file"], frame["line"], frame["name"]) for frame in speedscope["shared"]["frames"]]
    for profile in speedscope["profiles"]:
        if named := _RECORDED_THREAD.fullmatch(profile["name"]):
            # py-spy writes the system's id in decimal, or else Python's in hexadecimal.
            number = int(named[1], 0)
            system_id = None if named[1].startswith("0x") else number
            for stack, count in Counter(map(tuple, profile["samples"])).items():
                own = [frames[at] for at in reversed(stack)]
                yield RecordedStack(SpyThread(pid, own, named[2], number, system_id), count)


async def _within(timeout: float, running: Awaitable[str]) -> str:
    try:
        return await asyncio.wait_for(running, timeout)
    except asyncio.TimeoutError:
        raise SpyError(f"py-spy gave no answer within {timeout:.1f} s") from None
    except OSError as error:
        raise SpyError(f"py-spy cannot be run: {error}") from None
