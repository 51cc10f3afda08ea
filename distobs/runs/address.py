"""Where a live run's aggregator is: a file in the run's folder, for commands on hosts that share DISTOBS_DIR."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
from pathlib import Path

import msgspec

FILE_NAME = ".address.json"
MAX_FILE_BYTES = 16 << 10


class RunAddress(msgspec.Struct, kw_only=True):
    """The file's content. It lasts only as long as the job, and later releases may add fields."""

    version: int = 1
    run_id: str
    host: str
    urls: list[str]  # by name, then by number
    read_token: str  # never the control token, which the user may have set for more jobs than this one
    trust: tuple[str | None, str | None]  # the certificate and the authority


def write(address: RunAddress, folder: Path) -> None:
    """Raises OSError, also where the file system would show the token to everyone."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=f"{FILE_NAME}.partial-", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            if os.fstat(descriptor).st_mode & 0o077:
                raise PermissionError(errno.EPERM, "its file system keeps no file private")
            file.write(msgspec.json.encode(address))
        os.replace(partial, folder / FILE_NAME)
    finally:
        Path(partial).unlink(missing_ok=True)


def read(folder: Path) -> RunAddress | None:
    """None unless it is this user's own. Somebody else's could lead a command, and its token, anywhere."""
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    with contextlib.suppress(OSError, ValueError), open(os.open(folder / FILE_NAME, flags), "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
            return msgspec.json.decode(file.read(MAX_FILE_BYTES), type=RunAddress)
    return None


def remove(address: RunAddress, folder: Path) -> None:
    """Unless the next attempt has left its own already. Raises OSError."""
    if read(folder) == address:
        (folder / FILE_NAME).unlink(missing_ok=True)
