"""This machine's processes, as far as /proc shows them to this user."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from distobs.host.runtime import stat_fields

MAX_DEPTH = 64
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.(run|launch)|deepspeed\.launcher\.launch|ft_launcher")
_HELPERS = re.compile(r"compile_worker|multiprocessing\.resource_tracker|torch_shm_manager|distobs-agent")
_BACK_END_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")


def read(pid: int, name: str) -> str:
    """Empty if the process has gone, or is closed to this user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def status_number(pid: int, field: str, thread: int | None = None) -> int | None:
    found = re.search(rf"^{field}:\s+(\d+)", read(pid, f"task/{thread}/status" if thread else "status"), re.M)
    return int(found[1]) if found else None


def thread_names(pid: int) -> dict[int, str]:
    try:
        return {int(thread): read(pid, f"task/{thread}/comm").strip() for thread in os.listdir(f"/proc/{pid}/task")}
    except OSError:
        return {}


class Entry:
    """One process. Only what is asked for is read."""

    def __init__(self, pid: int, fields: list[str]) -> None:
        self.pid, self.parent_pid, self.started = pid, int(fields[1]), int(fields[19])
        self.parent: Entry | None = None
        self.children: list[Entry] = []  # oldest first

    @property
    def key(self) -> str:
        return f"{self.pid}-{self.started}"

    @cached_property
    def user(self) -> int | None:
        return status_number(self.pid, "Uid")

    @cached_property
    def command(self) -> list[str]:
        return read(self.pid, "cmdline").rstrip("\0").split("\0")

    @cached_property
    def environ(self) -> dict[str, str]:
        """As at its start: what it has set since is not shown."""
        return dict(entry.partition("=")[::2] for entry in read(self.pid, "environ").split("\0") if entry)

    @cached_property
    def has_torch(self) -> bool:
        return "/libtorch_python" in read(self.pid, "maps")

    @cached_property
    def is_python(self) -> bool:
        programs = (self.command[0], link(self.pid, "exe"))
        return any(_PYTHON.fullmatch(os.path.basename(program)) for program in programs) or self.has_torch

    @cached_property
    def is_launcher(self) -> bool:
        script = next((word for word in self.command[1:] if not word.startswith("-")), "")
        return self.is_python and bool(_LAUNCHERS.fullmatch(os.path.basename(script)))

    @cached_property
    def is_helper(self) -> bool:
        """A DataLoader worker, a compile worker or the like."""
        named = self.is_python and _HELPERS.search(" ".join(self.command[:4]))
        return bool(named) or read(self.pid, "comm").startswith("pt_data_worker")

    @cached_property
    def has_back_end(self) -> bool:
        """It has joined a process group. A forked child has none of these threads."""
        return any(name.startswith(_BACK_END_THREADS) for name in thread_names(self.pid).values())

    @property
    def is_fork_server(self) -> bool:
        return "multiprocessing.forkserver" in " ".join(self.command) and not self._is_fork

    @property
    def is_from_multiprocessing(self) -> bool:
        return self._is_fork or self.is_fork_server or "--multiprocessing-fork" in self.command

    @property
    def _is_fork(self) -> bool:
        return self.is_python and self.parent is not None and self.command == self.parent.command

    def ancestors(self) -> Iterator[Entry]:
        entry = self.parent
        for _ in range(MAX_DEPTH):
            if entry is None:
                return
            yield entry
            entry = entry.parent

    def descendants(self) -> list[Entry]:
        """Parents before their children."""
        found = list(self.children)
        for entry in found:
            found += entry.children
        return found


def living() -> dict[int, Entry]:
    """All but this process itself."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid())
    table = {pid: Entry(pid, fields) for pid in pids if (fields := stat_fields(pid)) and fields[0] not in "ZX"}
    children = defaultdict(list)
    for entry in sorted(table.values(), key=lambda entry: (entry.started, entry.pid)):
        children[entry.parent_pid].append(entry)
    for entry in table.values():
        entry.parent, entry.children = table.get(entry.parent_pid), children[entry.pid]
    return table
