"""Whether a node's ranks were told to end, by the signals that they handle. `probe/signal_pipe.py` is the other end."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from distobs.agent.rank.rank import Rank
from distobs.diagnosis.analysis import endings
from distobs.host import runtime
from distobs.protocol import layout

TOGETHER_SECONDS = 5.0
_PIPE_BYTES = 1 << 16


class SignalListener:
    """Owns the reading ends of the ranks' pipes, which keep what a rank wrote after it has ended. Used on the loop."""

    def __init__(self) -> None:
        self._pipes: dict[Path, int] = {}
        self._heard_at: dict[Path, float] = {}

    def has_heard_all(self, ranks: Collection[Rank]) -> bool:
        """Once for each time. A `kill` reaches one rank, and a launcher signals the rest after one has failed."""
        self._read({rank.path for rank in ranks})
        now = time.monotonic()
        self._heard_at = {path: at for path, at in self._heard_at.items() if now - at < TOGETHER_SECONDS}
        others = [rank for rank in ranks if rank.path not in self._heard_at]
        if len(others) == len(ranks) or not all(map(_has_left_without_fault, others)):
            return False
        self._heard_at = {}
        return True

    def _read(self, paths: set[Path]) -> None:
        for path in self._pipes.keys() - paths:
            os.close(self._pipes.pop(path))
        for path in paths:
            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                if path not in self._pipes:
                    self._pipes[path] = os.open(path.with_suffix(layout.SIGNALS_SUFFIX), os.O_RDONLY | os.O_NONBLOCK)
                if set(os.read(self._pipes[path], _PIPE_BYTES)).intersection(runtime.CANCELLING_SIGNALS):
                    self._heard_at[path] = time.monotonic()


def _has_left_without_fault(rank: Rank) -> bool:
    """One with no handler dies of the signal."""
    ending = rank.ending()
    if ending is None or not rank.gone:
        return False
    return not endings.failed(ending) or (endings.was_asked_to_end(ending) and not ending.alone)
