"""Where the processes of one node meet: a private folder, and the variables that they inherit."""

import contextlib
import errno
import json
import os
import shutil
import signal
import socket
import stat
import struct
import time
from collections.abc import Callable
from pathlib import Path

from distobs.host import procfs

# The socket of `distobs run`, and the interpreter that has the agent's libraries, which `distobs env` names too.
RUN_SOCKET_VARIABLE = "_DISTOBS_RUN"
PYTHON_VARIABLE = "_DISTOBS_PYTHON"
# Set by a rank, so that its children know that they are not ranks.
PARENT_VARIABLE = "_DISTOBS_PARENT"

AGENT_STATE = "agent.json"
AGENT_SOCKET = "agent.sock"
TOKEN_FILE = "token"
LAUNCHER_ENDED = "launcher.ended"  # made by a launcher that is about to end; the agent removes it when it is done
OWN_DUMP_ROUTE = "/_distobs/dump/"  # of the process that runs a script's own handlers
CANCELLING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
BOOT_FOLDER = str(Path(__file__).resolve().parent.parent / "_boot")


def roots() -> list[Path]:
    """Memory first. /tmp comes before TMPDIR, which may be shared between nodes or too long for a socket."""
    # Not `tempfile.gettempdir`: it would settle the script's choice too, and may choose the working directory.
    named = os.environ.get("TMPDIR", "")
    return [Path(root) for root in dict.fromkeys(["/dev/shm", "/tmp", named, "/var/tmp"]) if os.path.isabs(root)]


def folder_name(node: str) -> str:
    return f"distobs-{os.geteuid()}-{node}"


def hub_name(driver: str) -> str:
    """What `distobs run` knows a Ray driver's hub by, in place of an agent's folder. No folder can have this path."""
    return f"{os.devnull}/hub-{driver}"


def is_private(folder: Path) -> bool:
    """Anyone can create a name in /dev/shm, so a folder counts only if it is ours and closed to others."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")


def node_folders() -> list[Path]:
    """This user's node folders on this machine."""
    return [folder for root in roots() for folder in sorted(root.glob(folder_name("*"))) if is_private(folder)]


def _annexes(folder: Path) -> list[Path]:
    return [root / f"annex-{folder.name}" for root in roots() if root != folder.parent]


def place(path: Path, create: Callable[[Path], None]) -> Path | None:
    """Creates a file in a node's folder, or else a link to it, which takes no space. Returns the root of such a file.

    A node's processes must all meet in one folder, also when its file system fills up between two of them.
    """
    try:
        create(path)
        return None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        for annex in _annexes(path.parent):
            link = path.with_name(f".{path.name}.{os.getpid()}.link")
            with contextlib.suppress(OSError):
                make_private(annex)
                create(annex / path.name)
                link.symlink_to(annex / path.name)
                link.replace(path)
                return annex.parent
        raise


def clear_annexes(folder: Path) -> None:
    """Removes the files that the folder no longer links to, but for those that a living rank is about to."""
    for annex in filter(is_private, _annexes(folder)):
        with contextlib.suppress(OSError):
            for path in annex.iterdir():
                if not (folder / path.name).is_symlink() and not (folder.exists() and _is_of_living_rank(path)):
                    path.unlink()
            annex.rmdir()


def _is_of_living_rank(path: Path) -> bool:
    return is_alive(path.stem.rpartition("-")[0])


def process_key(pid: int) -> str:
    """Names a process beyond the reuse of its id; empty if there is no such process."""
    found = procfs.stat(pid)
    return f"{pid}-{found.start_ticks}" if found else ""


def stat_of(key: str) -> procfs.ProcessStat | None:
    """None once that process has been reaped, whoever has its id now."""
    pid, _, started = key.partition("-")
    found = procfs.stat(int(pid)) if pid.isdigit() else None
    return found if found and str(found.start_ticks) == started else None


def is_alive(key: str) -> bool:
    found = stat_of(key)
    return found is not None and not found.has_ended


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock(descriptor: int) -> None:
    """An agent holds this lock on its folder. Raises BlockingIOError if one does."""
    import fcntl  # not at the top: where there is none, distobs must still load, to say so

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def wake_agent(folder: Path) -> None:
    """Resumes a stopped agent. It would never sum the job up, nor let go of its stderr, which a pipeline waits for."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        key = json.loads((folder / AGENT_STATE).read_text())["process"]
        if is_alive(key):
            os.kill(int(key.partition("-")[0]), signal.SIGCONT)


def sweep(folder: Path, least_age: float = 0.0) -> None:
    """Remove a node's folder if it has no agent, and no rank that could start one."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            lock(descriptor)
            in_use = any(map(_is_of_living_rank, folder.iterdir()))
            if is_private(folder) and not in_use and time.time() - folder.stat().st_mtime >= least_age:
                shutil.rmtree(folder)
                clear_annexes(folder)
        finally:
            os.close(descriptor)


def has_piped_stderr() -> bool:
    """As srun and mpirun give their tasks. With `srun --output` for each node or task, it is a file."""
    try:
        return not stat.S_ISREG(os.fstat(2).st_mode)
    except OSError:
        return False


def is_own_peer(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so both ends ask the kernel who the other one is."""
    user = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return user in (os.geteuid(), 0) or os.geteuid() == 0
