"""A rank's process, seen from outside through /proc."""

from __future__ import annotations

import fcntl
import os
import platform
import signal
import struct
import time
from pathlib import Path

import psutil

from distobs.host import syscalls
from distobs.host.log import log, tolerating
from distobs.host.runtime import is_alive, stat_fields

MAX_CHILDREN = 256
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PF_EXITING_OR_SIGNALED = 0x404
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
# Calls that wait for a file, pipe or socket: read, write, open, stat, poll, connect, flock, fsync and their kin.
_IO_CALLS = {
    "x86_64": {0, 1, 2, 4, 7, 40, 217, 232, 257, 262, 271, 281, 288, *range(17, 21), *range(42, 48), *range(72, 76)},
    "aarch64": {22, 25, 32, 56, 61, 63, 64, 65, 66, 67, 68, 71, 73, 79, 82, 83, 202, 203, 206, 207, 211, 212, 242},
}.get(platform.machine(), set())  # fmt: skip


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):  # the process has ended, or this kernel has no such file
        return ""
    except OSError as error:
        log.info("a file of the kernel cannot be read", exc_info=error)
        return ""


def _program(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:  # it has ended
        return ""


def memory_of(pid: int) -> tuple[int, int] | None:
    """Resident bytes, and those of them that no file backs."""
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) * _PAGE, (int(fields[1]) - int(fields[2])) * _PAGE) if fields and fields[1] != "0" else None


class Process:
    def __init__(self, key: str) -> None:
        self.key, self.pid = key, int(key.partition("-")[0])
        start_ticks = int(key.partition("-")[2])
        self.descriptor: int | None = None
        with tolerating("a process has no pidfd", OSError):
            self.descriptor = syscalls.pidfd_open(self.pid)
        if not self.is_alive():
            self.close()
        pairs = (entry.partition("=") for entry in _read(f"/proc/{self.pid}/environ").split("\0") if entry)
        self.environ = {name: value for name, _, value in pairs}
        self.command = _read(f"/proc/{self.pid}/cmdline").split("\0")[:-1]
        self.folder = "/"
        with tolerating("a process's working directory is unknown", OSError):
            self.folder = os.readlink(f"/proc/{self.pid}/cwd")
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / _TICKS
        self.started_at = time.monotonic() - age

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None

    def is_alive(self) -> bool:
        return is_alive(self.key)

    def stat(self) -> list[str]:
        fields = stat_fields(self.pid)
        return fields if fields and f"{self.pid}-{fields[19]}" == self.key else []

    def is_untouched(self) -> bool:
        """Alive, and not about to be ended by a signal."""
        fields = self.stat()
        if not fields or fields[0] in "ZX" or int(fields[6]) & _PF_EXITING_OR_SIGNALED:
            return False
        masks = [line.split()[1] for line in _read(f"/proc/{self.pid}/status").splitlines() if line[3:7] == "Pnd:"]
        return not any(int(mask, 16) >> (end - 1) & 1 for mask in masks for end in (signal.SIGTERM, signal.SIGKILL))

    def wait_status(self) -> int | None:
        """How it ended. Only its parent is sure to learn that; before Linux 6.15 we must get there first."""
        if (fields := self.stat()) and len(fields) > 49:
            return int(fields[49])
        if self.descriptor is not None:
            info = bytearray(struct.pack("<Q56x", _PIDFD_INFO_EXIT))
            with tolerating("the kernel does not tell how a process ended", OSError):
                fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, info)
                mask, status = struct.unpack("<Q52xi", info)
                return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None

    def thread_cpu_seconds(self, thread: int) -> float | None:
        fields = _read(f"/proc/{self.pid}/task/{thread}/stat").rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / _TICKS if fields else None

    def thread_in_io(self, thread: int) -> bool:
        folder = f"/proc/{self.pid}/task/{thread}"
        call = _read(f"{folder}/syscall").partition(" ")[0]
        on_disk = _read(f"{folder}/stat").rpartition(")")[2].split()[:1] == ["D"]
        return on_disk or (call.isdigit() and int(call) in _IO_CALLS)

    def children(self) -> list[int]:
        """All descendants."""
        if not os.path.exists(f"/proc/{self.pid}/task/{self.pid}/children"):
            with tolerating("a process's children are unknown", psutil.Error):
                return [child.pid for child in psutil.Process(self.pid).children(recursive=True)][:MAX_CHILDREN]
            return []
        found = [self.pid]
        for pid in found:
            with tolerating("a process's children are unknown", OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    found += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
            if len(found) > MAX_CHILDREN:
                break
        return found[1 : MAX_CHILDREN + 1]

    def python_children(self, most: int) -> list[int]:
        """Descendants that run the same interpreter. DataLoader workers come before the compiler's many."""
        own = _program(self.pid)
        children = [pid for pid in self.children() if _program(pid) == own]
        children.sort(key=lambda pid: not _read(f"/proc/{pid}/comm").startswith("pt_data_worker"))
        return children[:most]

    def figures(self) -> dict[str, float]:
        if not (fields := self.stat()):
            return {}
        cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS
        figures = {"cpu_seconds_total": cpu_seconds, "threads": int(fields[17])}
        with tolerating("a process's descriptors cannot be counted", OSError):
            figures["open_fds"] = len(os.listdir(f"/proc/{self.pid}/fd"))
        return figures


class MemoryLimits:
    """The limits of the agent's own cgroup, which it has inherited from the ranks."""

    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._proc = proc
        self._folders: list[Path] = []
        for line in _read(f"{proc}/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(cgroups, controllers, path.lstrip("/"))
                self._folders += [folder for folder in (own, *own.parents) if folder.is_relative_to(cgroups)]

    def room(self) -> tuple[float, str] | None:
        """Bytes left below the tightest limit, and whose limit that is."""
        available = _counters(f"{self._proc}/meminfo").get("MemAvailable:")
        rooms = [] if available is None else [(1024.0 * available, "machine")]
        for folder in self._folders:
            limit = (_read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")).strip()
            if limit.isdigit():
                stats = _counters(f"{folder}/memory.stat")
                used = (
                    sum(stats.get(name, 0) for name in ("anon", "shmem"))
                    if "anon" in stats
                    else stats.get("total_rss", 0)
                )
                rooms.append((float(max(0, int(limit) - used)), "cgroup"))
        return min(rooms, default=None)

    def kills(self) -> int:
        """How many processes the kernel has killed for lack of memory."""
        files = [f"{folder}/{name}" for folder in self._folders[:1] for name in ("memory.events", "memory.oom_control")]
        counts = (_counters(file).get("oom_kill") for file in (*files, f"{self._proc}/vmstat"))
        return next((count for count in counts if count is not None), 0)


def _counters(path: str) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
