"""Background tasks whose failure is noticed. asyncio itself says nothing while anybody holds the failed task."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

INTERNAL_ERROR = "internal error"
Result = TypeVar("Result")
_running: set[asyncio.Task[Any]] = set()  # the loop holds a task only weakly


def spawn(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Runs work that nobody has to await. An exception that leaves it is an internal error."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_note_end)
    return task


def _note_end(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error:
        report_internal_error(error)


def report_internal_error(error: BaseException) -> None:
    """To the loop's exception handler, which warns and logs."""
    asyncio.get_running_loop().call_exception_handler({"message": INTERNAL_ERROR, "exception": error})


async def until(condition: Callable[[], object], seconds: float) -> None:
    """Returns when it holds, or after that long."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
