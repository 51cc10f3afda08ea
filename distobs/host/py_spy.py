"""Runs py-spy, which reads a process from outside, and so works when that is stopped or holds the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Awaitable
from typing import Any

from distobs.host import syscalls

MAX_AT_ONCE = 8
_TRIES = 4
# Starting a program blocks until the kernel has found it, and py-spy may be installed on a file system that hangs.
_THROUGH_SHELL = ["/bin/sh", "-c", 'exec "$0" "$@"'] if os.path.exists("/bin/sh") else []


class SpyError(Exception):
    @property
    def refused(self) -> bool:
        return "ermission" in str(self) or "not permitted" in str(self) or "not installed" in str(self)


class Spy:
    def __init__(self) -> None:
        folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
        self._program = shutil.which("py-spy", path=os.pathsep.join(folders))
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def threads(self, pid: int, timeout: float) -> list[dict[str, Any]]:
        threads: list[dict[str, Any]] = json.loads(await self.dump(pid, ["--json", "--nonblocking"], timeout))
        return threads

    async def dump(self, pid: int, options: list[str], timeout: float) -> str:
        async def in_turn() -> str:
            async with self._turns:
                return await self._run(["dump", "--pid", str(pid), *options])

        return await _within(timeout, in_turn())

    async def record(self, pid: int, seconds: int, rate: int, timeout: float) -> dict[str, Any]:
        """Every thread's samples, in speedscope's form. It takes no turn, or it would hold up the diagnosis."""
        # In memory: the job may hang on the file system of /tmp, and its loaders need the room in /dev/shm.
        with open(syscalls.memfd_create("profile"), "rb") as file:
            options = ["--pid", str(pid), "--duration", str(seconds), "--rate", str(rate), "--nonblocking", "--idle"]
            output = ["--format", "speedscope", "--full-filenames", "-o", f"/proc/{os.getpid()}/fd/{file.fileno()}"]
            await _within(timeout, self._run(["record", *options, *output]))
            try:
                recording: dict[str, Any] = json.load(file)
            except ValueError:
                raise SpyError("py-spy wrote no profile") from None
        return recording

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


async def _within(timeout: float, running: Awaitable[str]) -> str:
    try:
        return await asyncio.wait_for(running, timeout)
    except asyncio.TimeoutError:
        raise SpyError(f"py-spy gave no answer within {timeout:.1f} s") from None
    except OSError as error:
        raise SpyError(f"py-spy cannot be run: {error}") from None
