"""The probe's only output: one warning per trouble."""

import errno
import os
import socket
import zlib

from distobs.model.text import printable
from distobs.probe.hooks import interrupts

_said: set[str] = set()


def warn(topic: str, message: str, node: str = "") -> None:
    """Say it once in this process, or with `node` once among that node's ranks."""
    if topic in _said:
        return
    _said.add(topic)
    if not node or _claim(f"{node}-{zlib.crc32(topic.encode())}"):
        # Not `warnings` or `logging`: the script may turn the one into errors, and owns the other.
        with interrupts.suppress(OSError):
            os.write(2, f"distobs: warning: {printable(message)}\n".encode(errors="replace"))


def _claim(name: str) -> bool:
    """An abstract socket is a lock that needs no writable folder and leaves nothing behind."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as claim:
            claim.bind(f"\0distobs-{os.geteuid()}-{name}")
            claim.detach()  # stays open, with no ResourceWarning at exit
    except OSError as error:
        interrupts.pass_on(error)
        return error.errno != errno.EADDRINUSE
    return True
