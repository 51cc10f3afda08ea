"""Calls of an async actor that wait in an `await`, and so are on no thread's stack."""

from __future__ import annotations

import gc
import sys
import weakref
from types import CoroutineType
from typing import Any

from distobs.probe.sources.workers.dispatchers import Stack

MAX_TASKS = 1024
MAX_DEPTH = 16


class Coroutines:
    """Knows the event loop on which the rank has joined its group or taken a step. Any thread may ask."""

    def __init__(self) -> None:
        self._loop: weakref.ref[Any] | None = None

    def learn(self) -> int:
        """Returns the id of the task that this thread runs, or 0."""
        asyncio = sys.modules.get("asyncio")
        loop = asyncio._get_running_loop() if asyncio else None
        if asyncio is None or loop is None:
            return 0
        self._loop = weakref.ref(loop)
        return id(asyncio.current_task(loop))

    def stacks(self) -> dict[int, Stack]:
        """Of the unfinished tasks, by their ids."""
        loop = self._loop() if self._loop else None
        tasks = list(sys.modules["asyncio"].all_tasks(loop)) if loop else []
        return {id(task): _stack(task.get_coro()) for task in tasks[:MAX_TASKS]}


def _stack(coroutine: Any) -> Stack:
    stack: Stack = []
    for _ in range(MAX_DEPTH):
        if type(coroutine).__name__ == "coroutine_wrapper":  # how Cython awaits one of Python's
            coroutine = gc.get_referents(coroutine)[0]
        if type(coroutine) is CoroutineType:
            stack.append((coroutine.cr_code, getattr(coroutine.cr_frame, "f_lineno", None)))
        elif type(coroutine).__name__ != "coroutine":  # Ray's outermost one is Cython's
            break
        coroutine = coroutine.cr_await
    return stack
