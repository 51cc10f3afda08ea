"""What each all-to-all sends to each member of its group, and expects from each.

These change with every operation in a mixture of experts, so they go to a small ring of cells and not to the table.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import Any

from distobs.model.channel_names import BALANCE_MODULUS
from distobs.probe.attachment import attachment
from distobs.probe.hooks.model_reading import numel, shape, unseen
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.collectives.channels import ChannelCounter, channels
from distobs.protocol import records, slots

MAX_CHANNELS = 4
CELLS_PER_CHANNEL = 2049  # one operation of a group of 1,024


@dataclass(slots=True)
class _Ring:
    """An element from member i to j weighs `senders[i] * receivers[j]`. The one adds that, the other subtracts it."""

    channel: ChannelCounter
    cell: int
    entries: int
    place: int  # this rank's, among the members
    senders: list[int]
    receivers: list[int]
    balance: int = 0
    before_latest: tuple[int, int] = (0, 0)  # the latest operation's number, and the balance without it


class SplitSizes:
    """Owns a ring for each of the first few channels that have an all-to-all. Any thread that issues one writes it."""

    def __init__(self) -> None:
        self._rings: dict[str, _Ring | None] = {}

    def note(self, channel: ChannelCounter, seq: int, arguments: tuple[Any, ...]) -> None:
        """`arguments` are those of `c10d::alltoall_` or `c10d::alltoall_base_`."""
        if channel.name not in self._rings and len(self._rings) < MAX_CHANNELS:
            self._rings[channel.name] = _new_ring(channel)
        ring = self._rings.get(channel.name)
        if ring is None:
            return
        count = len(channel.members)
        with unseen():
            if type(arguments[0]) is list:
                receives = list(map(numel, arguments[0]))
                sends = list(map(numel, arguments[1]))
            else:
                receives = _elements(arguments[0], arguments[3], count)
                sends = _elements(arguments[1], arguments[4], count)
        if len(sends) != count or len(receives) != count:  # torch is about to refuse it
            return
        sent = ring.senders[ring.place] * sum(map(mul, ring.receivers, sends))
        received = ring.receivers[ring.place] * sum(map(mul, ring.senders, receives))
        ring.before_latest = (seq, ring.balance)
        ring.balance = (ring.balance + sent - received) % BALANCE_MODULUS
        start = ring.cell + seq % ring.entries * (2 * count + 1)
        recorder.cells[start : start + 2 * count + 1] = array("d", [0, *sends, *receives])
        recorder.cells[start] = seq  # last, so that a reader knows a torn entry

    def take_back(self, channel: ChannelCounter, seq: int) -> None:
        ring = self._rings.get(channel.name)
        if ring is not None and ring.before_latest[0] == seq:
            ring.balance = ring.before_latest[1]

    def add_balances(self, mark: slots.RawMark) -> None:
        rings = [
            ring for ring in self._rings.values() if ring and ring.channel is channels.by_name.get(ring.channel.name)
        ]
        if balances := {ring.channel.name: ring.balance for ring in rings if not ring.channel.in_background}:
            mark["balances"] = balances


def _new_ring(channel: ChannelCounter) -> _Ring | None:
    count = len(channel.members)
    entries = CELLS_PER_CHANNEL // (2 * count + 1)
    rank = attachment.rank
    if rank is None or rank not in channel.members or not entries:
        return None
    cell = recorder.allocate(entries * (2 * count + 1))
    if cell is None:
        return None
    record = records.SplitsRecord(channel=channel.name, members=count, entries=entries, cell=cell)
    recorder.describe(records.SPLITS, record, essential=True)
    senders = [pow(3, place + 7, 8191) for place in range(count)]
    receivers = [pow(5, place + 7, 8191) for place in range(count)]
    return _Ring(channel, cell, entries, channel.members.index(rank), senders, receivers)


def _elements(tensor: Any, rows: list[int], count: int) -> list[int]:
    """Without a list of rows, the tensor is split evenly."""
    row = prod(shape(tensor)[1:])
    return [each * row for each in rows] if rows else [numel(tensor) // count] * count


splits = SplitSizes()
