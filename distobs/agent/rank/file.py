"""Reads a rank's file, which the rank may be writing, or may have died halfway through writing."""

from __future__ import annotations

import json
import mmap
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

from distobs.host.log import tolerating
from distobs.model.masking import secrets
from distobs.protocol import layout, records
from distobs.protocol.conversion import convert
from distobs.protocol.records import Fields, RecordKind, SpanRecord
from distobs.protocol.slots import Document, Slot

# The writer may be this many events past the head that it has published.
_WRITER_LEAD = 16
_LARGEST = float(1 << 63)
_LONGEST_SECONDS = 1e10
_CHOICES = {
    layout.MEMBERSHIP: layout.MEMBERSHIPS,
    layout.PHASE: layout.PHASES,
    layout.STEP_MODE: layout.STEP_MODES,
    layout.ASIDE: layout.ASIDES,
}
_ANY_VALUE = (layout.LOSS, layout.LEARNING_RATE)
_RECORD_SHAPES = {kind.name: kind.shape for kind in records.ALL}


class RawEvent(NamedTuple):
    time: float
    value: float
    kind: int
    ref: int
    tensor: int
    step: int
    batch: int
    flags: int
    seq: int
    number: int


class Cells(Sequence[float]):
    """A rank's cells. One that holds what the probe cannot have written reads as one that was never written."""

    def __init__(self, raw: memoryview[float]) -> None:
        self._raw = raw

    def __len__(self) -> int:
        return layout.CELL_COUNT

    @overload
    def __getitem__(self, index: int) -> float: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[float]: ...

    def __getitem__(self, index: int | slice) -> float | Sequence[float]:
        if isinstance(index, slice):
            values = self._raw[index]
            if (index.start or 0) >= layout.FIXED_CELLS:
                return values  # a metric's series, which may hold anything
            return [value if -_LARGEST < value < _LARGEST else 0.0 for value in values]
        value = self._raw[index]
        if index in _CHOICES:
            return value if 0 <= value < len(_CHOICES[index]) else 0.0
        return value if -_LARGEST < value < _LARGEST or index in _ANY_VALUE else 0.0


class RankFile:
    """Owns the read-only mapping, and what has been decoded from it so far. For the agent's event loop."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), layout.FILE_SIZE, access=mmap.ACCESS_READ)
        if self._memory[: len(layout.MAGIC)] != layout.MAGIC:
            raise ValueError(f"{path} was written by another version of distobs")
        cells = memoryview(self._memory)[layout.CELLS_AT : layout.CELLS_AT + 8 * layout.CELL_COUNT]
        self.cells = Cells(cells.cast("d"))
        self._slots: dict[str, tuple[int, Any]] = {}
        self._checked: dict[str, tuple[object, Any]] = {}  # each slot's last document, before and after its check
        self._table: dict[str, dict[int, Any]] = {}
        self._table_read = 0

    def slot(self, slot: Slot[Document]) -> Document | None:
        """The newest document that is whole and of the slot's shape. The same object until there is a newer one."""
        raw = self.unchecked_slot(slot.name)
        document: Document | None
        seen, document = self._checked.get(slot.name, (None, None))
        if raw is not seen:
            with tolerating(f"a rank's {slot.name} slot cannot be read", ValueError):
                document = None if raw is None else convert(raw, slot.shape)
            self._checked[slot.name] = (raw, document)
        return document

    def unchecked_slot(self, name: str) -> Any:
        """The newest whole document or None, to pass on to the aggregator, which names a rank whose one is bad."""
        start, size = layout.SLOTS[name]
        known_version, document = self._slots.get(name, (0, None))
        halves = [(layout.SLOT_HEADER.unpack_from(self._memory, at), at) for at in (start, start + size)]
        for (version, length, checksum), at in sorted(halves, reverse=True):
            if version <= known_version:
                break
            body = self._memory[at + layout.SLOT_HEADER.size : at + layout.SLOT_HEADER.size + min(length, size)]
            if body and zlib.crc32(body, start) == checksum:
                document = _parse(body)
                self._slots[name] = (version, document)
                break
        return document

    def records(self, kind: RecordKind[Fields]) -> dict[int, Fields]:
        """By number, oldest first."""
        used = min(int(self.cells[layout.TABLE_USED]), layout.TABLE_SIZE)
        if used > self._table_read:
            for line in self._memory[layout.TABLE_AT + self._table_read : layout.TABLE_AT + used].split(b"\n")[:-1]:
                if b"\0" in line:
                    break  # another thread of the rank has reserved this line, but not written it yet
                self._table_read += len(line) + 1
                with tolerating("a damaged record of a rank is left out", ValueError, RecursionError):
                    self._add_record(line)
        return self._table.setdefault(kind.name, {})

    def _add_record(self, line: bytes) -> None:
        name, number, raw = convert(_parse(line), tuple[str, int, Any])
        if name not in _RECORD_SHAPES:
            raise ValueError(f"no record is of the kind {name!r:.40}")
        record = convert(raw, _RECORD_SHAPES[name])
        if name == records.SPAN.name:
            _mask_span(record)
        self._table.setdefault(name, {})[number] = record

    def events(self, after: int = 0, last: int | None = None) -> Iterator[RawEvent]:
        """Newest first, between two indexes. One that is torn, damaged or overwritten is left out."""
        head = int(self.cells[layout.HEAD]) + _WRITER_LEAD
        unpack = layout.EVENT.unpack_from
        for number in range(head if last is None else last, max(after, head - layout.RING_EVENTS), -1):
            offset = layout.RING_AT + number % layout.RING_EVENTS * layout.EVENT.size
            event = unpack(self._memory, offset)
            # Read twice: the number is an event's last field, so it is the last to show an overwrite.
            if event[-1] == number and unpack(self._memory, offset) == event:
                whole = RawEvent(*event)
                if _is_sound(whole):
                    yield whole

    def steps(self) -> Iterator[RawEvent]:
        """The ends of the steps that the ring still holds, newest first."""
        ends = (event for event in self.events() if event.kind == layout.STEP_EVENT)
        end = next(ends, None) if self.cells[layout.STEPS] else None
        while end is not None:
            yield end
            has_earlier = end.step > 1 and end.seq < end.number  # a damaged link could lead round in a circle
            end = next(self.events(end.seq - 1, end.seq), None) if has_earlier else None


def _is_sound(event: RawEvent) -> bool:
    time, value, kind = event[:3]
    if kind == layout.OP_EVENT:
        return abs(time) < _LONGEST_SECONDS and abs(value) < _LARGEST
    if kind >= len(layout.EVENT_KINDS) or (kind == layout.PHASE_EVENT and event.ref >= len(layout.PHASES)):
        return False
    return abs(time) < _LONGEST_SECONDS and (abs(value) < _LONGEST_SECONDS or kind == layout.SPAN_BEGIN_EVENT)


def _mask_span(record: SpanRecord) -> None:
    """Its name and attributes may hold the script's text, on their way to the timeline and to OTLP."""
    record["name"] = secrets.mask_text(record["name"])
    attributes = record.get("attributes", {})
    for name, value in attributes.items():
        if isinstance(value, str):
            attributes[name] = secrets.mask_text(value)


def _parse(body: bytes) -> Any:
    document = json.loads(body.decode("ascii"))
    if b"\\ud" in body:  # a file name that is no valid Unicode must not break every later encoder
        return json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    return document
