"""Finds the few words that every failure prints, at about the speed of `grep`.

This is the hot path of a large log, and trades clarity for speed. The C library's `strstr` uses vector instructions,
and is ten times as fast as `bytes.find`.
"""

from __future__ import annotations

import ctypes

# Each costs a pass over the log. The search is fastest for one that begins with a rare pair of characters.
MARKERS = (
    b"Traceback (most",
    b"(most recent call first",
    b"hdog ",  # of "watchdog", in either case
    b"Last enqueued",
    b"Sending process",
    b"(exitcode: ",
    b"what(): ",
    b"CANCELLED AT ",
    b"srun: error: ",
    b"Killed process ",
    b"Job summary",
    b"Init COMPLETE",
)
_TELLING = b"(CKJLhg:"  # one byte is found faster still, and a block that lacks it has no marker with it
_TELLING_BYTES = {marker: set(marker).intersection(_TELLING) for marker in MARKERS}
_strstr = ctypes.CDLL(None).strstr
_strstr.argtypes = (ctypes.c_void_p, ctypes.c_char_p)
_strstr.restype = ctypes.c_void_p


def marker_positions(text: bytes, start: int, end: int) -> list[int]:
    """Of those that begin in that range, in order. The text must hold no NUL, at which the search would stop."""
    positions: list[int] = []
    if not 0 <= start < min(end, len(text)):
        return positions
    absent = {byte for byte in _TELLING if byte not in text}
    address = ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p).value or 0
    for marker in MARKERS:
        if absent.isdisjoint(_TELLING_BYTES[marker]):
            found = _strstr(address + start, marker)
            while found and found - address < end:
                positions.append(found - address)
                found = _strstr(found + len(marker), marker)
    return sorted(positions)
