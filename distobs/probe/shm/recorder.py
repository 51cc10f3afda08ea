"""Writes the rank's file. Until there is one, it writes to private memory, so callers never check."""

from __future__ import annotations

import itertools
import json
import mmap
import os
import threading
import zlib
from pathlib import Path

from distobs.protocol import layout, slots
from distobs.protocol.layout import EVENT, HEAD, RING_AT, RING_EVENTS
from distobs.protocol.records import Fields, RecordKind
from distobs.protocol.slots import Document, Slot

pack_event = EVENT.pack_into
EVENT_SIZE = EVENT.size
event_indexes = itertools.count(1)
# Calls and tensors may be endless; groups and the script's series must still find space.
_TABLE_RESERVE = 400_000


class Recorder:
    """Owns the mapping, and hands out its cells and table space. Any thread may use it.

    It takes no lock on the hot path: the garbage collector and signal handlers can re-enter it anywhere.
    """

    cells: memoryview[float]

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._versions = itertools.count(1)
        self._ids = itertools.count(1)
        self._slot_halves: dict[str, int] = {}
        self._next_cell = layout.FIXED_CELLS
        self._table_used = 0
        self._bind(mmap.mmap(-1, layout.FILE_SIZE, access=mmap.ACCESS_COPY))

    def _bind(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self.cells = memoryview(memory)[layout.CELLS_AT : layout.CELLS_AT + 8 * layout.CELL_COUNT].cast("d")

    def _move_to(self, memory: mmap.mmap) -> None:
        for start, size in ((layout.CELLS_AT, 8 * self._next_cell), (layout.TABLE_AT, self._table_used)):
            memory[start : start + size] = self.memory[start : start + size]
        self._bind(memory)

    def attach(self, path: Path, identity: slots.RankIdentity) -> None:
        """Continue in a new file. It appears under its name only when it is whole."""
        partial = path.with_suffix(".partial")
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            # Without this, a full /dev/shm would be a SIGBUS at some later write.
            os.posix_fallocate(descriptor, 0, layout.FILE_SIZE)
            memory = mmap.mmap(descriptor, layout.FILE_SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            memory[: len(layout.MAGIC)] = layout.MAGIC
            with self._lock:
                self._move_to(memory)
            self.publish(slots.IDENTITY, identity)
            partial.rename(path)
        finally:
            os.close(descriptor)
            partial.unlink(missing_ok=True)

    def detach(self) -> None:
        """Continue in private memory. Safe in a forked child, where another thread may have held the lock."""
        self._lock = threading.RLock()
        self._move_to(mmap.mmap(-1, layout.FILE_SIZE, access=mmap.ACCESS_COPY))

    def event(
        self, time: float, value: float, kind: int, ref: int, tensor: int, step: int, batch: int, flags: int, seq: int
    ) -> int:
        index = next(event_indexes)
        offset = RING_AT + index % RING_EVENTS * EVENT_SIZE
        pack_event(self.memory, offset, time, value, kind, ref, tensor, step, batch, flags, seq, index)
        self.cells[HEAD] = index
        return index

    def allocate(self, count: int) -> int | None:
        """The first of `count` fresh cells, or None if there are too few."""
        with self._lock:
            if self._next_cell + count > layout.CELL_COUNT:
                return None
            self._next_cell += count
            return self._next_cell - count

    def describe(self, kind: RecordKind[Fields], record: Fields, essential: bool = False) -> int:
        """Append a record to the table. Returns its number, or 0 if the table is full."""
        number = next(self._ids)
        line = json.dumps([kind.name, number, record], separators=(",", ":")).encode() + b"\n"
        with self._lock:
            start = self._table_used
            if start + len(line) > layout.TABLE_SIZE - (0 if essential else _TABLE_RESERVE):
                return 0
            self._table_used += len(line)
            self.memory[layout.TABLE_AT + start : layout.TABLE_AT + start + len(line)] = line
            self.cells[layout.TABLE_USED] = self._table_used
        return number

    def publish(self, slot: Slot[Document], document: Document | None) -> bool:
        """Replace a slot's document, or with None empty it. False if it does not fit, which leaves the old one."""
        start, size = layout.SLOTS[slot.name]
        body = json.dumps(document, separators=(",", ":")).encode()
        content = layout.SLOT_HEADER.pack(next(self._versions), len(body), zlib.crc32(body, start)) + body
        if len(content) > size:
            return False
        half = 1 - self._slot_halves.get(slot.name, 1)
        self._slot_halves[slot.name] = half
        self.memory[start + half * size : start + half * size + len(content)] = content
        return True


recorder = Recorder()
