"""Picks the lines that are worth reading out of a log of any size.

A small log is read line by line. Of a large one, only its two ends and the lines around a marker are, since reading a
line in Python costs a thousand times as much as searching it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distobs.unwatched.logs.files import DAMAGE
from distobs.unwatched.logs.markers import marker_positions

CHUNK_BYTES = 1 << 18  # stays in the CPU's cache from one marker's search to the next
MAX_LINE_BYTES = 8192  # a longer line is read as several
BEFORE_BYTES = 1024  # of a marker, up to the start of the line before its own
QUIET_LINES = 24  # reading stops after this many lines that told nothing


class _Block(NamedTuple):
    """Whole lines, as a range of the chunk that they came in: to copy them would cost as much as to search them."""

    data: bytes
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class LineScanner:
    """One pass over one file. `read_line` says whether the line was part of something that it knows."""

    def __init__(self, read_line: Callable[[str], bool], small_bytes: int, edge_bytes: int) -> None:
        self._read_line = read_line
        self._small_bytes = small_bytes
        self._edge_bytes = edge_bytes
        self._lines_left = 0
        self._bytes_passed = 0
        self.damage = ""  # why the file could not be read to its end

    def scan(self, chunks: Iterable[bytes]) -> None:
        # Whether it is small, and where its end begins, is known only from the blocks that follow.
        held: deque[_Block] = deque()
        held_bytes = 0
        for block in self._blocks(chunks):
            held.append(block)
            held_bytes += block.size
            while self._bytes_passed + held_bytes > self._small_bytes and held_bytes - held[0].size >= self._edge_bytes:
                held_bytes -= held[0].size
                self._scan_block(held.popleft(), held_bytes)
        if not self._bytes_passed:
            self._edge_bytes = held_bytes
        for block in held:
            held_bytes -= block.size
            self._scan_block(block, held_bytes)

    def _blocks(self, chunks: Iterable[bytes]) -> Iterator[_Block]:
        rest = b""
        try:
            for chunk in chunks:
                if b"\0" in chunk:  # as a file has after a crash, or when it was truncated while open
                    chunk = chunk.replace(b"\0", b"")
                ending = b"\n" if b"\n" in chunk else b"\r"
                start = chunk.find(ending) + 1
                end = chunk.rfind(ending) + 1
                if start:
                    yield _Block(rest + chunk[:start], 0, len(rest) + start)
                    yield _Block(chunk, start, end)
                    rest = chunk[end:]
                else:
                    rest += chunk
                if len(rest) >= CHUNK_BYTES:  # an endless line. A marker across this cut is found before it
                    yield _Block(rest, 0, len(rest) - BEFORE_BYTES)
                    rest = rest[-BEFORE_BYTES:]
        except DAMAGE as error:
            self.damage = getattr(error, "strerror", None) or str(error)
        yield _Block(rest, 0, len(rest))

    def _scan_block(self, block: _Block, bytes_after: int) -> None:
        head_end = block.start + self._edge_bytes - self._bytes_passed
        tail_start = min(block.end, block.end + bytes_after - self._edge_bytes)
        self._bytes_passed += block.size
        position = self._read_from(block, block.start, head_end)
        for hit in marker_positions(block.data, position, tail_start):
            if hit >= position:
                position = self._read_from(block, _line_before(block, position, hit), hit + 1)
        if tail_start < block.end:
            self._read_from(block, _line_before(block, position, tail_start), block.end)

    def _read_from(self, block: _Block, position: int, at_least_to: int) -> int:
        """Reads on for as long as lines tell something. Returns where it stopped."""
        data = block.data
        while position < block.end and (position < at_least_to or self._lines_left > 0):
            limit = position + MAX_LINE_BYTES
            end = data.find(b"\n", position, limit) + 1 or data.rfind(b"\r", position, limit) + 1
            # A line without an end is cut before a prefix, which a rank's words begin with.
            end = end or (data.rfind(b"[rank", position + 1, limit) if limit < len(data) else -1)
            end = min(block.end, end if end > 0 else limit)
            told = self._read_line(data[position:end].decode(errors="replace"))
            self._lines_left = QUIET_LINES if told or position < at_least_to else self._lines_left - 1
            position = end
        return position


def _line_before(block: _Block, earliest: int, position: int) -> int:
    """Where the line before that position's own begins, since it may say why a traceback is logged."""
    if position <= earliest:
        return earliest
    earliest = max(earliest, position - BEFORE_BYTES)
    own_start = max(earliest, block.data.rfind(b"\n", earliest, position))
    return max(earliest, block.data.rfind(b"\n", earliest, own_start) + 1)
