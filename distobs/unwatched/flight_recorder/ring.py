"""Sorts the entries of one dump, of any format version, into each group's collectives and transfers.

This touches every entry, so it works on whole columns where it can.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from operator import itemgetter, lt
from typing import Any

from distobs.unwatched.flight_recorder.entries import Entry, parse_name

_NOT_PLAIN = ("send", "recv", "coalesced")
_OVER: Entry = {"state": "completed"}


@dataclass
class Group:
    """Its lists hold places in the ring."""

    places: list[int] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)
    transfers: dict[tuple[str, int], list[int]] = field(default_factory=dict)
    spent: int = 0  # older versions give transfers the numbers of collectives


class Ring:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.groups: dict[str, Group] = {}
        self.closers: dict[int, int] = {}  # a batch's members have no state: its closing entry has
        self._accompanied: set[int] = set()  # transfers that share their number, and so are in a batch
        self.default_group: str | None = None
        self.unusable = 0
        if not entries:
            return
        first = entries[0]
        self.titles = self._column("profiling_name") if "profiling_name" in first else [""] * len(entries)
        self._numbers = self._column("collective_seq_id" if "collective_seq_id" in first else "seq_id")
        if "process_group" in first:
            names = self._column("process_group")
        else:  # pg_id is local to a process: only the first group is the same everywhere
            names = ["0" if number == 0 else None for number in self._column("pg_id")]
        by_name = defaultdict(list)
        for place, name in enumerate(map(tuple, names) if isinstance(names[0], list) else names):
            by_name[name].append(place)
        for name, places in by_name.items():
            if name is None:
                self.unusable += len(places)
                continue
            key = name if isinstance(name, str) else name[0]
            self.groups[key] = self._sort(places)
            if key == "0" or name[-1] == "default_pg":
                self.default_group = key

    def _column(self, key: str) -> list[Any]:
        return list(map(itemgetter(key), self.entries))

    def _sort(self, places: list[int]) -> Group:
        seqs = [self._numbers[place] for place in places]
        ops = {parse_name(title).op for title in set(map(self.titles.__getitem__, places))}
        if ops.isdisjoint(_NOT_PLAIN) and all(map(lt, seqs, seqs[1:])):
            return Group(places, seqs)
        group, last = Group(), (0, 0)
        batch: list[int] = []
        for place, number in zip(places, seqs, strict=True):
            if number < last[0]:  # names start again with each init_process_group
                group, last, batch = Group(), (0, 0), []
            entry, name = self.entries[place], parse_name(self.titles[place])
            counters = (number, entry.get("p2p_seq_id", 0))
            if name.op in ("send", "recv"):
                if counters != last:
                    batch = []
                    group.spent += counters[1] == last[1]
                batch.append(place)
                if len(batch) > 1:
                    self._accompanied.update(batch[-2:])
                if name.peer is None:
                    self.unusable += 1
                else:
                    group.transfers.setdefault((name.op, name.peer), []).append(place)
            elif name.op == "coalesced" and batch and counters == last:
                self.closers.update(dict.fromkeys(batch, place))
                batch = []
            elif name.op == "coalesced" and (entry.get("is_p2p") or place == 0):
                pass  # its members have left the ring
            elif group.seqs and group.seqs[-1] == number - group.spent:
                group.places[-1] = place  # the entry that closes coalesced collectives stands for them all
            else:
                group.places.append(place)
                group.seqs.append(number - group.spent)
            last = counters
        return group

    def state(self, place: int) -> Entry:
        """The entry that says how far this one has got."""
        entry = self.entries[self.closers.get(place, place)]
        return _OVER if place not in self.closers and self._lacks_closer(place, entry) else entry

    def _lacks_closer(self, place: int, entry: Entry) -> bool:
        """Its batch was captured in a graph, or has completed and was left out of a dump of active entries."""
        if not entry.get("is_p2p") or entry.get("state") != "scheduled":
            return False
        frames = entry.get("frames") or ()
        return place in self._accompanied or any(frame["name"] == "batch_isend_irecv" for frame in frames)
