"""Picks the lines that are worth reading out of a log of any size.

Its two ends are read line by line. In between, only the lines around a few markers are, since finding a marker costs
about what `grep` does, and reading a line in Python a hundred times that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from distobs.unwatched.logs.files import DAMAGE

BLOCK_BYTES = 1 << 18  # stays in the CPU's cache from one marker's search to the next
MAX_LINE_BYTES = 8192  # a longer line is read as several
BEFORE_BYTES = 1024
QUIET_LINES = 40  # reading stops after this many lines that told nothing
# Whatever ends a process or a job prints one of these. Each costs a pass over the log, and a short one the most.
MARKERS = (
    b" (most recent call ",
    b" ProcessGroupNCCL",
    b"/elastic/multiprocessing/",
    b"terminate called ",
    b" CANCELLED AT ",
    b"srun: error: ",
    b": Killed process ",
)
_RAREST_FIRST = b"KPGDAELNCT(/vbdgup"
_TELLING_BYTES = {marker: sorted(set(marker) & set(_RAREST_FIRST), key=_RAREST_FIRST.index) for marker in MARKERS}


class LineScanner:
    """One pass over one file. `read_line` says whether the line was part of something that it knows."""

    def __init__(self, read_line: Callable[[str], bool], edge_bytes: int) -> None:
        self._read_line = read_line
        self._edge_bytes = edge_bytes
        self._lines_left = 0
        self._bytes_seen = 0
        self.damage = ""  # why the file could not be read to its end

    def scan(self, chunks: Iterable[bytes]) -> None:
        # Where the end begins is known only from the blocks that follow.
        held: deque[bytes] = deque()
        held_bytes = 0
        for block in self._blocks(chunks):
            held.append(block)
            held_bytes += len(block)
            while held_bytes - len(held[0]) >= self._edge_bytes:
                held_bytes -= len(held[0])
                self._scan_block(held.popleft(), held_bytes)
        for block in held:
            held_bytes -= len(block)
            self._scan_block(block, held_bytes)

    def _blocks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Each ends with a line, unless it holds no line's end."""
        rest = b""
        try:
            for chunk in chunks:
                end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
                if not end and len(rest) + len(chunk) < BLOCK_BYTES:
                    rest += chunk
                    continue
                end = end or max(0, len(chunk) - MAX_LINE_BYTES)
                yield b"".join((rest, memoryview(chunk)[:end]))
                rest = chunk[end:]
        except DAMAGE as error:
            self.damage = getattr(error, "strerror", None) or str(error)
        yield rest

    def _scan_block(self, block: bytes, bytes_after: int) -> None:
        head_end = self._edge_bytes - self._bytes_seen
        tail_start = len(block) + bytes_after - self._edge_bytes
        self._bytes_seen += len(block)
        position = self._read_from(block, 0, head_end)
        for hit in _marker_positions(block, position, tail_start):
            if hit >= position:
                position = self._read_from(block, _line_start(block, position, hit - BEFORE_BYTES), hit + 1)
        if tail_start < len(block):
            self._read_from(block, _line_start(block, position, tail_start), len(block))

    def _read_from(self, block: bytes, position: int, at_least_to: int) -> int:
        """Reads on for as long as lines tell something. Returns where it stopped."""
        if position < at_least_to:
            self._lines_left = QUIET_LINES
        while position < len(block) and (position < at_least_to or self._lines_left > 0):
            limit = position + MAX_LINE_BYTES
            end = block.find(b"\n", position, limit) + 1 or block.rfind(b"\r", position, limit) + 1 or limit
            told = self._read_line(block[position:end].decode(errors="replace"))
            self._lines_left = QUIET_LINES if told or position < at_least_to else self._lines_left - 1
            position = end
        return position


def _line_start(block: bytes, earliest: int, position: int) -> int:
    if position <= earliest:
        return earliest
    return block.rfind(b"\n", max(earliest, position - BEFORE_BYTES), position) + 1 or position


def _marker_positions(block: bytes, start: int, end: int) -> list[int]:
    """The hot path. One byte is found ten times faster than a word, and most blocks lack some byte of each marker."""
    positions: list[int] = []
    if start >= end:
        return positions
    absent: set[int] = set()
    for marker, telling in _TELLING_BYTES.items():
        if not absent.isdisjoint(telling):
            continue
        for byte in telling:
            if byte not in block:
                absent.add(byte)
                break
        else:
            position = block.find(marker, start)
            while 0 <= position < end:
                positions.append(position)
                position = block.find(marker, position + len(marker))
    return sorted(positions)
