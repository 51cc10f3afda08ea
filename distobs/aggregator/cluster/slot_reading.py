"""Fetches a slot of each rank. Agents pass the documents on unread, so they are checked here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic

from distobs.aggregator.cluster.fanout import FanOut
from distobs.protocol.conversion import convert
from distobs.protocol.requests import ReadSlot
from distobs.protocol.slots import Document, Slot
from distobs.protocol.wire import Answer


@dataclass
class SlotReading(Generic[Document]):
    documents: dict[int, Document | None] = field(default_factory=dict)  # None until the rank has written one
    failures: dict[int, Answer] = field(default_factory=dict)  # why the other ranks gave none


def unreadable(error: Exception) -> Answer:
    return Answer.failure("error", f"its answer cannot be read: {error}")


async def read_slots(fan_out: FanOut, slot: Slot[Document], ranks: list[int], timeout: float) -> SlotReading[Document]:
    gathered = await fan_out.ask(ReadSlot(slot.name), ranks, timeout)
    reading = SlotReading[Document]()
    for rank in sorted(ranks):
        if rank in gathered.failures:
            reading.failures[rank] = gathered.failures[rank]
            continue
        raw = gathered.result[rank]
        try:
            reading.documents[rank] = None if raw is None else convert(raw, slot.shape)
        except ValueError as error:
            reading.failures[rank] = unreadable(error)
    return reading
