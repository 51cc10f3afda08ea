"""Tags that apply to every dump of a thread."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import torch

from distobs.dumper.values import plain
from distobs.model.dump_format import Tags


class _Own(threading.local):
    tags: Tags | None = None


class ThreadTags:
    """Owns each thread's tags. A thread's dict is replaced and never changed, so records can share it."""

    def __init__(self) -> None:
        self._own = _Own()
        self._of_main_thread: Tags = {}

    def get(self) -> Tags:
        tags = self._own.tags
        # On a GPU, a backward pass and what it recomputes run on torch's threads, on behalf of the script's.
        if not tags and torch._C._current_graph_task_id() != -1:
            return self._of_main_thread if isinstance(threading.current_thread(), threading._DummyThread) else {}
        return tags or {}

    def update(self, tags: Mapping[str, object]) -> Tags:
        """None removes a tag. Returns the update that undoes this one."""
        before = self.get()
        merged = before | {key: plain(value) for key, value in tags.items()}
        after = {key: value for key, value in merged.items() if value is not None}
        self._own.tags = after
        if threading.current_thread() is threading.main_thread():
            self._of_main_thread = after
        elif after == self._of_main_thread and isinstance(threading.current_thread(), threading._DummyThread):
            self._own.tags = None  # back to following the main thread
        return {key: before.get(key) for key in tags}
