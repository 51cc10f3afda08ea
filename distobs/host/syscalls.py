"""Calls of the C library that `os` lacks, some only in a Python built against an old one, as conda's are."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_OPEN = 434  # on every architecture
_MFD_CLOEXEC = 1


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def malloc_trim() -> None:
    """Gives the heap's free pages back to the system. Only glibc has it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
