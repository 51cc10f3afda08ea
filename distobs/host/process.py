"""A rank's process and the limits on its memory and CPU, seen from outside."""

from __future__ import annotations

import fcntl
import os
import platform
import shutil
import signal
import struct
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from distobs.host import procfs, runtime, syscalls
from distobs.host.log import tolerating
from distobs.host.procfs import read_file

MAX_CHILDREN = 256
MAX_PYTHON_CHILDREN = 32  # whose stacks are read
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PF_EXITING_OR_SIGNALED = 0x404
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
# Calls that wait for a file, pipe or socket: read, write, open, stat, poll, connect, flock, fsync and their kin.
_IO_CALLS = {
    "x86_64": {0, 1, 2, 4, 7, 40, 217, 232, 257, 262, 271, 281, 288, *range(17, 21), *range(42, 48), *range(72, 76)},
    "aarch64": {22, 25, 32, 56, 61, 63, 64, 65, 66, 67, 68, 71, 73, 79, 82, 83, 202, 203, 206, 207, 211, 212, 242},
}.get(platform.machine(), set())  # fmt: skip
# Those whose first argument is a descriptor: read, write, their kin, fcntl, flock and fsync.
_DESCRIPTOR_CALLS = {
    "x86_64": {0, 1, *range(17, 21), *range(72, 76)},
    "aarch64": {25, 32, *range(63, 69), 82, 83},
}.get(platform.machine(), set())


class MemoryUse(NamedTuple):
    resident: int
    anonymous: int  # those of the resident bytes that no file backs


class FreeMemory(NamedTuple):
    size: float
    limit: str  # machine or cgroup


def memory_of(pid: int) -> MemoryUse | None:
    """Called each second for every rank and child, where psutil would read two files."""
    pages = procfs.read(pid, "statm").split()
    if not pages or pages[1] == "0":
        return None
    resident = int(pages[1]) * _PAGE
    return MemoryUse(resident, resident - int(pages[2]) * _PAGE)


def started_at(key: str) -> float:
    """When the process with that key began, by the monotonic clock."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - procfs.seconds(int(key.partition("-")[2]))
    return time.monotonic() - age


class RankProcess:
    """One process, also after its id has been reused. It owns a pidfd until `close`. Used on the event loop."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.pid = int(key.partition("-")[0])
        self.started_at = started_at(key)
        self.descriptor: int | None = None
        with tolerating("a process has no pidfd", OSError):
            self.descriptor = syscalls.pidfd_open(self.pid)
        if not self.is_alive():
            self.close()
        self.environ = procfs.environ(self.pid)
        self.command = procfs.command(self.pid)
        self.folder = procfs.link(self.pid, "cwd") or "/"

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None

    def is_alive(self) -> bool:
        return runtime.is_alive(self.key)

    def state(self) -> str:
        """The kernel's letter: `T` if a signal has stopped it, `t` if a debugger has. Empty once it is reaped."""
        stat = runtime.stat_of(self.key)
        return stat.state if stat else ""

    def is_untouched(self) -> bool:
        """Alive, and not about to be ended by a signal."""
        stat = runtime.stat_of(self.key)
        if stat is None or stat.has_ended or stat.flags & _PF_EXITING_OR_SIGNALED:
            return False
        return not procfs.is_pending(self.pid, signal.SIGTERM, signal.SIGKILL)

    def wait_status(self) -> int | None:
        """How it ended. Only its parent is sure to learn that; before Linux 6.15 we must get there first."""
        stat = runtime.stat_of(self.key)
        if stat and stat.wait_status is not None:
            return stat.wait_status
        if self.descriptor is not None:
            info = bytearray(struct.pack("<Q56x", _PIDFD_INFO_EXIT))
            with tolerating("the kernel does not tell how a process ended", OSError):
                fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, info)
                mask, status = struct.unpack("<Q52xi", info)
                return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None

    def thread_cpu_seconds(self, thread: int) -> float | None:
        stat = procfs.stat(self.pid, thread)
        return stat.cpu_seconds if stat else None

    def thread_in_io(self, thread: int) -> bool:
        call = procfs.read(self.pid, f"task/{thread}/syscall").partition(" ")[0]
        stat = procfs.stat(self.pid, thread)
        on_disk = stat is not None and stat.state == "D"
        return on_disk or (call.isdigit() and int(call) in _IO_CALLS)

    def file_in_use(self, thread: int) -> str:
        """The path of the file that the thread is blocked on, if its call takes a descriptor."""
        call = procfs.read(self.pid, f"task/{thread}/syscall").split()
        if len(call) < 2 or not call[0].isdigit() or int(call[0]) not in _DESCRIPTOR_CALLS:
            return ""
        path = procfs.link(self.pid, f"fd/{int(call[1], 16)}")
        return path if path.startswith("/") else ""

    def shared_memory_free(self) -> int | None:
        with tolerating("the size of /dev/shm cannot be read", OSError):
            return shutil.disk_usage(f"/proc/{self.pid}/root/dev/shm").free
        return None

    def is_paused_by_py_spy(self) -> bool:
        """py-spy stops a process to unwind its native frames, as a debugger does."""
        tracer = procfs.status_number(self.pid, "TracerPid")
        return bool(tracer) and procfs.read(tracer or 0, "comm").startswith("py-spy")

    def children(self) -> list[int]:
        """All descendants. psutil finds them by reading every process of the machine, so it is the second choice."""
        if not os.path.exists(f"/proc/{self.pid}/task/{self.pid}/children"):
            with tolerating("a process's children are unknown", psutil.Error):
                return [child.pid for child in psutil.Process(self.pid).children(recursive=True)][:MAX_CHILDREN]
            return []
        found = [self.pid]
        for pid in found:
            for thread in procfs.threads(pid):
                found += map(int, procfs.read(pid, f"task/{thread}/children").split())
            if len(found) > MAX_CHILDREN:
                break
        return found[1 : MAX_CHILDREN + 1]

    def python_children(self) -> list[int]:
        """Descendants that run the same interpreter. DataLoader workers come before the compiler's many."""
        own = procfs.link(self.pid, "exe")
        children = [pid for pid in self.children() if procfs.link(pid, "exe") == own]
        return sorted(children, key=procfs.is_loader_worker, reverse=True)[:MAX_PYTHON_CHILDREN]

    def figures(self) -> dict[str, float]:
        stat = runtime.stat_of(self.key)
        if stat is None:
            return {}
        figures = {"cpu_seconds_total": stat.cpu_seconds, "threads": stat.threads}
        with tolerating("a process's descriptors cannot be counted", OSError):
            figures["open_fds"] = len(os.listdir(f"/proc/{self.pid}/fd"))
        return figures


class MemoryLimits:
    """The limits of the agent's own cgroup, which it has inherited from the ranks."""

    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._proc = proc
        self._folders = _cgroup_folders("memory", proc, cgroups)

    def free(self) -> FreeMemory | None:
        """Bytes left below the tightest limit."""
        available = _counters(f"{self._proc}/meminfo").get("MemAvailable:")
        free = [] if available is None else [FreeMemory(1024.0 * available, "machine")]
        for folder in self._folders:
            limit = (read_file(f"{folder}/memory.max") or read_file(f"{folder}/memory.limit_in_bytes")).strip()
            if limit.isdigit():
                stats = _counters(f"{folder}/memory.stat")
                used = stats["anon"] + stats.get("shmem", 0) if "anon" in stats else stats.get("total_rss", 0)
                free.append(FreeMemory(float(max(0, int(limit) - used)), "cgroup"))
        return min(free, default=None)

    def kills(self) -> int:
        """How many processes the kernel has killed for lack of memory."""
        files = [f"{folder}/{name}" for folder in self._folders[:1] for name in ("memory.events", "memory.oom_control")]
        counts = (_counters(file).get("oom_kill") for file in (*files, f"{self._proc}/vmstat"))
        return next((count for count in counts if count is not None), 0)


class CpuQuota:
    """That of the agent's own cgroup, which it has inherited from the ranks."""

    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._folders = _cgroup_folders("cpu", proc, cgroups)

    def throttled_seconds(self) -> float:
        """How long the cgroup, or the most throttled one above it, has been held back; summed over its CPUs."""
        stats = [_counters(f"{folder}/cpu.stat") for folder in self._folders]
        seconds = (each.get("throttled_usec", 0) / 1e6 + each.get("throttled_time", 0) / 1e9 for each in stats)
        return max(seconds, default=0.0)


def _cgroup_folders(controller: str, proc: str, cgroups: str) -> list[Path]:
    """This process's own and those above it, in both versions of cgroups."""
    folders: list[Path] = []
    for line in read_file(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(cgroups, controllers, path.lstrip("/"))
            folders += [folder for folder in (own, *own.parents) if folder.is_relative_to(cgroups)]
    return folders


def _counters(path: str) -> dict[str, int]:
    rows = (line.split() for line in read_file(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
