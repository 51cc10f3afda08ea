"""This machine's processes, as far as /proc shows them to this user."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property

import psutil

from distobs.host import launchers, procfs

MAX_DEPTH = 64
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_HELPERS = re.compile(r"compile_worker|multiprocessing\.resource_tracker|torch_shm_manager|distobs-agent")
_BACK_END_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")


class ProcessEntry:
    """One process. Only what is asked for is read, and only once."""

    def __init__(self, pid: int, stat: procfs.ProcessStat) -> None:
        self.pid = pid
        self.stat = stat
        self.parent: ProcessEntry | None = None
        self.children: list[ProcessEntry] = []  # oldest first

    @property
    def key(self) -> str:
        return f"{self.pid}-{self.stat.start_ticks}"

    @cached_property
    def user(self) -> int | None:
        return procfs.status_number(self.pid, "Uid")

    @cached_property
    def command(self) -> list[str]:
        return procfs.read(self.pid, "cmdline").rstrip("\0").split("\0")

    @cached_property
    def environ(self) -> dict[str, str]:
        return procfs.environ(self.pid)

    @cached_property
    def place(self) -> launchers.Placement | None:
        return launchers.placement(self.environ)

    @cached_property
    def has_torch(self) -> bool:
        return "/libtorch_python" in procfs.read(self.pid, "maps")

    @cached_property
    def is_python(self) -> bool:
        programs = (self.command[0], procfs.link(self.pid, "exe"))
        return any(_PYTHON.fullmatch(os.path.basename(program)) for program in programs) or self.has_torch

    @cached_property
    def is_launcher(self) -> bool:
        return self.is_python and launchers.starts_ranks(self.command)

    @cached_property
    def is_helper(self) -> bool:
        """A DataLoader worker, a compile worker or the like."""
        named = self.is_python and _HELPERS.search(" ".join(self.command[:4]))
        return bool(named) or procfs.is_loader_worker(self.pid)

    @cached_property
    def has_back_end(self) -> bool:
        """It has joined a process group. A forked child has none of these threads."""
        return any(name.startswith(_BACK_END_THREADS) for name in procfs.thread_names(self.pid).values())

    @property
    def is_fork_server(self) -> bool:
        return "multiprocessing.forkserver" in " ".join(self.command) and not self._is_fork

    @property
    def is_from_multiprocessing(self) -> bool:
        return self._is_fork or self.is_fork_server or "--multiprocessing-fork" in self.command

    @property
    def _is_fork(self) -> bool:
        return self.is_python and self.parent is not None and self.command == self.parent.command

    def ancestors(self) -> Iterator[ProcessEntry]:
        entry = self.parent
        for _ in range(MAX_DEPTH):
            if entry is None:
                return
            yield entry
            entry = entry.parent

    def descendants(self) -> list[ProcessEntry]:
        """Parents before their children."""
        found = list(self.children)
        for entry in found:
            found += entry.children
        return found


def living() -> dict[int, ProcessEntry]:
    """All but this process itself."""
    stats = {pid: procfs.stat(pid) for pid in psutil.pids() if pid != os.getpid()}
    table = {pid: ProcessEntry(pid, stat) for pid, stat in stats.items() if stat and not stat.has_ended}
    for entry in sorted(table.values(), key=lambda entry: (entry.stat.start_ticks, entry.pid)):
        entry.parent = table.get(entry.stat.parent)
        if entry.parent:
            entry.parent.children.append(entry)
    return table
