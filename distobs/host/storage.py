"""Work on files that may be on the very file system that the job hangs on.

Such a call can block for good. So it gets a thread of its own: on the event loop it would stop the agent, and in
asyncio's small pool it would soon leave no thread for pages, bundles and name look-ups.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

MAX_STUCK_CALLS = 4  # at one place
Result = TypeVar("Result")
_given_up: dict[Future[Any], str] = {}  # calls that nobody waits for any more, and their places


async def call(place: str | os.PathLike[str], work: Callable[[], Result], timeout: float) -> Result:
    """`place` is the file or folder that `work` touches. Raises asyncio.TimeoutError, at once if it hangs already."""
    for ended in [each for each in _given_up if each.done()]:
        del _given_up[ended]
    if list(_given_up.values()).count(os.fspath(place)) >= MAX_STUCK_CALLS:
        raise asyncio.TimeoutError(f"{place} has not answered earlier calls")
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()  # so that only the thread can end it
    threading.Thread(target=_run, args=(work, outcome), name="storage", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), timeout)
    finally:
        if not outcome.done():
            _given_up[outcome] = os.fspath(place)


def _run(work: Callable[[], Result], outcome: Future[Result]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
