"""The file that Kubernetes shows as a container's termination message."""

from __future__ import annotations

import contextlib
import os

MAX_BYTES = 4096  # of a longer message, the kubelet keeps the end, and the verdict is at the start
_CUT = b"...\n"
_OUR_START = b"distobs: "


class TerminationLog:
    """Remembers what the file was like. Once the command runs, only a summary of ours may be replaced there."""

    def __init__(self, path: str, command_runs: bool = False) -> None:
        self._path = path
        self._before = None if command_runs and not self._holds_a_summary() else self._stamp()

    def _holds_a_summary(self) -> bool:
        if self._stamp() is not None:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                return file.read(len(_OUR_START)) == _OUR_START
        return False

    def _stamp(self) -> str | None:
        """Changes with the file's content. None if it has none."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return f"{status.st_size} {status.st_mtime_ns}" if status.st_size else None

    def write(self, text: str) -> None:
        """Writes, unless the command has left a message of its own, which a controller may parse. Raises OSError."""
        if self._stamp() not in (None, self._before):
            return
        content = text.encode(errors="replace")
        if len(content) > MAX_BYTES:
            content = content[: MAX_BYTES - len(_CUT)].decode(errors="ignore").encode() + _CUT
        # In place, because the file is a mount point; without blocking, in case it is a pipe.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o600), "wb") as file:
            file.write(content)
        self._before = self._stamp()
