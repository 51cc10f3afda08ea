"""Which rank this is, and the generated name of its run, which ranks agree on without waiting for each other."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import torch.distributed as dist

from distobs.host import launchers, procfs
from distobs.host.launchers import RankPosition
from distobs.probe import identity
from distobs.probe.hooks import hidden_threads, interrupts
from distobs.probe.log import warn

_KEY = "distobs/dumper/name"
_world: Any = dist.distributed_c10d._world if dist.is_available() else None


def _now() -> int:
    return time.time_ns() // 1000


def _group() -> Any:
    return _world and _world._default_pg


class Stamp:
    """The microsecond that a run is named after: the first that any rank offers to the job's store.

    A thread of its own settles it, or whichever thread has waited for it too long.
    """

    def __init__(self, offer: int, store: Any = None, timeout: float = 0.0) -> None:
        self._value = offer
        self._deadline = time.monotonic() + timeout
        self._settled = threading.Event()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        if store is None:
            self._settled.set()
            return
        # A thread of its own, because a call to a frozen store cannot be interrupted.
        with interrupts.suppress(RuntimeError):
            hidden_threads.start_hidden(self._ask, store)

    def _ask(self, store: Any) -> None:
        try:
            connection, key = store()
            self._settle(int(connection.compare_set(key, "", str(self._value))))
        except Exception as error:
            self._settle(self._value, f"failed ({type(error).__name__})")

    def _settle(self, value: int, trouble: str = "") -> None:
        with self._lock:
            if not self._settled.is_set():
                self._value = value
                self._settled.set()
                if trouble:
                    advice = "so ranks may dump into different folders. Set exp_name to avoid that"
                    warn("dumper name", f"the job's store {trouble}, {advice}. Training goes on.")

    def name(self, older: bool, patience: float = 1e6) -> str | None:
        """None if it is still open after `patience` seconds."""
        left = self._deadline - time.monotonic()
        if self._pid == os.getpid() and not self._settled.wait(max(0, min(left, patience))):
            if patience < left:
                return None
            self._settle(self._value, "did not answer in time")
        seconds, fraction = divmod(self._value, 1_000_000)
        if older:
            return f"{seconds}.{fraction:06}"
        return f"dump_{datetime.fromtimestamp(seconds, timezone.utc):%Y%m%d_%H%M%S}_{fraction:06}"


class RankNaming:
    """Owns this process's rank and its stamp. Any thread may ask for them."""

    def __init__(self) -> None:
        self.has_group = False  # or had one: a script may dump after it has destroyed it
        self._position = identity.likely_position(os.environ) or RankPosition(0, 1)
        self._group_id = id(None)
        self._inherited_group_id = id(None)
        self._stamp: Stamp | None = None
        self._asked_store = False
        self._imported_at = _now()
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        self._inherited_group_id = id(_group())
        self._lock = threading.RLock()

    def position(self) -> RankPosition:
        """The same object for as long as nothing changes."""
        group = _group()
        if id(group) != self._group_id:
            if group is not None:
                self._position = RankPosition(group.rank(), group.size())
                self.has_group = True
            self._group_id = id(group)
        return self._position

    def stamp(self, timeout: float) -> Stamp:
        with self._lock:
            store = None if self._asked_store else self._store(timeout)
            if store:
                self._stamp = Stamp(self._offer(), store, timeout)
                self._asked_store = True
            self._stamp = self._stamp or Stamp(self._imported_at)
            return self._stamp

    def _store(self, timeout: float) -> Any:
        """A function that gives a store and the key in it, or None."""
        position = self.position()
        if position.world_size == 1:
            return None
        # torchrun's own store is there before the process group and after it, and a forked child can connect.
        environ = os.environ
        if launchers.launcher_hosts_store(environ):
            host = environ["MASTER_ADDR"]
            port = environ["MASTER_PORT"]
            # The count of restarts differs between nodes.
            attempt = launchers.restart_count(environ) if launchers.is_one_node(environ, position) else ""
            wait = timedelta(seconds=min(timeout, 1e6))
            return lambda: (dist.TCPStore(host, int(port), timeout=wait), f"{_KEY}/{attempt}")
        if _group() is None or id(_group()) == self._inherited_group_id:  # its socket is the parent's
            return None
        store = dist.distributed_c10d._get_default_store()
        return lambda: (store, _KEY)

    def _offer(self) -> int:
        """Ranks spawned together offer the same, so they agree even if rank 0 has ended and taken its store along."""
        parent = multiprocessing.parent_process()
        number = multiprocessing.current_process()._identity
        stat = procfs.stat(parent.pid) if parent and parent.pid and number else None
        if parent and parent.pid and stat:
            with interrupts.suppress(OSError, IndexError, ValueError):
                booted = int(Path("/proc/stat").read_text().split("btime ")[1].split()[0])
                started = booted + procfs.seconds(stat.start_ticks)
                return round(started * 1000) * 1000 + parent.pid % 1000 + number[-1] - self._position.rank
        return _now()


process = RankNaming()
os.register_at_fork(after_in_child=interrupts.fork_hook(process.after_fork))
