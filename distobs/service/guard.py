"""Runs the process's own work, so that a fault of ours is one warning and the end of nothing."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from distobs.host import tasks
from distobs.host.log import hint, log
from distobs.model.masking.secrets import mask_text

Work = Callable[[], Awaitable[None]]


class Guard:
    """Turns internal errors on the event loop into warnings and entries in the log."""

    def __init__(self, warn: Callable[[str], None], log_path: str | None) -> None:
        self._warn = warn
        self._log_path = log_path

    async def run(self, work: Work) -> None:
        try:
            await work()
        except Exception as error:
            self._note(error)

    def repeat(self, work: Work, seconds: float, early: asyncio.Event | None = None) -> asyncio.Task[None]:
        """Runs it at that interval, and as soon as `early` is set, until the task is cancelled."""
        return tasks.spawn(self._repeat(work, seconds, early or asyncio.Event()))

    async def _repeat(self, work: Work, seconds: float, early: asyncio.Event) -> None:
        while True:
            early.clear()
            await self._run_round(work)
            await asyncio.sleep(min(0.05, seconds))
            # Not `wait_for`, which before Python 3.12 loses a cancellation that comes together with the event.
            timer = asyncio.get_running_loop().call_later(seconds - 0.05, early.set)
            try:
                await early.wait()
            finally:
                timer.cancel()

    async def _run_round(self, work: Work) -> None:
        """In a task of its own, or a round that awaits something cancelled would end all rounds in silence."""
        running = asyncio.create_task(self.run(work))
        try:
            await asyncio.wait([running])
        finally:
            running.cancel()
        try:
            running.result()
        except asyncio.CancelledError as error:
            self._note(error)

    def handle_exception(self, loop: asyncio.AbstractEventLoop, trouble: dict[str, Any]) -> None:
        """The loop's handler. Libraries report a client's broken connection here too, and that is only logged."""
        error = trouble.get("exception")
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        is_in_our_code = any(frame.f_globals.get("__name__", "").startswith("distobs.") for frame, _ in frames)
        if error and (trouble["message"] == tasks.INTERNAL_ERROR or ("handle" in trouble and is_in_our_code)):
            self._note(error)
        else:
            log.warning("%s", trouble["message"], exc_info=error)

    def _note(self, error: BaseException) -> None:
        log.error(tasks.INTERNAL_ERROR, exc_info=error)
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)] or ["the agent"]
        reason = mask_text(str(error)).partition("\n")[0][:300]
        fault = f"internal error in {functions[-1]}: {type(error).__name__}: {reason}"
        self._warn(f"{fault}. Training goes on. {hint(self._log_path)}")
