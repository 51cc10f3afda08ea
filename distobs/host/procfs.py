"""Reads /proc. Of a process that has gone, or is closed to this user, everything reads as empty.

Ranks cannot load psutil, and it shows neither a thread's files, pending signals nor a zombie's exit status.
"""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple


class ProcessStat(NamedTuple):
    """Of a process, or of one of its threads."""

    state: str
    parent: int
    group: int
    terminal: int  # 0 if it has none
    flags: int
    cpu_ticks: int
    threads: int
    start_ticks: int
    wait_status: int | None

    @property
    def has_ended(self) -> bool:
        return self.state in "ZX"

    @property
    def cpu_seconds(self) -> float:
        return seconds(self.cpu_ticks)


def seconds(ticks: int) -> float:
    return ticks / os.sysconf("SC_CLK_TCK")


def read(pid: int, name: str) -> str:
    return read_file(f"/proc/{pid}/{name}")


def read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError as error:
        _tolerate(error, path)
        return ""


def link(pid: int | str, name: str) -> str:
    path = f"/proc/{pid}/{name}"
    try:
        return os.readlink(path)
    except OSError as error:
        _tolerate(error, path)
        return ""


def _tolerate(error: OSError, path: str) -> None:
    """Logs the kernel's error, and raises any other: in a rank, the script's signal handler may raise a TimeoutError.

    The kernel's error names the path, or else comes from no frame. It has one if the script has wrapped `open`.
    """
    if error.filename != path and (error.errno is None or (error.__traceback__ and error.__traceback__.tb_next)):
        raise error
    is_absent = isinstance(error, FileNotFoundError | ProcessLookupError)  # it has ended, or this kernel has none
    logs = sys.modules.get("distobs.host.log")  # a rank has no log, and must not load `logging`
    if logs and not is_absent:
        logs.log.info("a file of the kernel cannot be read", exc_info=error)


def stat(pid: int, thread: int | None = None) -> ProcessStat | None:
    fields = read(pid, f"task/{thread}/stat" if thread else "stat").rpartition(")")[2].split()
    if not fields:
        return None
    return ProcessStat(
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        terminal=int(fields[4]),
        flags=int(fields[6]),
        cpu_ticks=int(fields[11]) + int(fields[12]),
        threads=int(fields[17]),
        start_ticks=int(fields[19]),
        wait_status=int(fields[49]) if len(fields) > 49 else None,
    )


def environ(pid: int) -> dict[str, str]:
    """As at its start: what it has set since is not shown."""
    entries = (entry.partition("=") for entry in read(pid, "environ").split("\0") if entry)
    return {name: value for name, _, value in entries}


def status_number(pid: int, field: str, thread: int | None = None) -> int | None:
    found = re.search(rf"^{field}:\s+(\d+)", read(pid, f"task/{thread}/status" if thread else "status"), re.M)
    return int(found[1]) if found else None


def is_pending(pid: int, *signals: int) -> bool:
    """Whether one of these signals has been sent to the process, and not yet delivered."""
    masks = re.findall(r"^(?:Sig|Shd)Pnd:\s+(\w+)", read(pid, "status"), re.M)
    return any(int(mask, 16) & (1 << (number - 1)) for mask in masks for number in signals)


def threads(pid: int) -> list[int]:
    path = f"/proc/{pid}/task"
    try:
        return [int(name) for name in os.listdir(path)]
    except OSError as error:
        _tolerate(error, path)
        return []


def thread_names(pid: int) -> dict[int, str]:
    return {thread: read(pid, f"task/{thread}/comm").strip() for thread in threads(pid)}


def autograd_threads(pid: int) -> list[int]:
    """Those that run backward passes, one for each device. The threads that they start inherit their names."""
    eldest: dict[str, int] = {}
    for thread, name in thread_names(pid).items():  # the kernel lists them by age
        if re.fullmatch(r"pt_autograd_\d+", name):
            eldest.setdefault(name, thread)
    return list(eldest.values())


def command(pid: int) -> list[str]:
    return read(pid, "cmdline").split("\0")[:-1]


def is_loader_worker(pid: int) -> bool:
    """By the name that torch gives a DataLoader worker. Older releases give none."""
    return read(pid, "comm").startswith("pt_data_worker")


def runnable_seconds(pid: int, thread: int) -> float:
    """How long the thread has been ready to run without a CPU; 0 where the kernel does not count that."""
    fields = read(pid, f"task/{thread}/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0


def written_bytes(pid: int, thread: int | None = None) -> int | None:
    found = re.search(r"^wchar: (\d+)", read(pid, f"task/{thread}/io" if thread else "io"), re.M)
    return int(found[1]) if found else None


def is_connected_to(pid: int, port: int) -> bool | None:
    """Whether the process has a TCP connection to that port of any host. None if that cannot be seen."""
    tables = read(pid, "net/tcp") + read(pid, "net/tcp6")
    path = f"/proc/{pid}/fd"
    try:
        own = {link(pid, f"fd/{name}") for name in os.listdir(path)}
    except OSError as error:
        _tolerate(error, path)
        return None
    established = re.findall(rf"^ *\d+: \S+ \w+:{port:04X} 01 (?:\S+ +){{5}}(\d+)", tables, re.M)
    return any(f"socket:[{inode}]" in own for inode in established) if tables else None
