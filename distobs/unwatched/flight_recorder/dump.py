"""Condenses one rank's dump to what the rules need.

Every collective leaves a checksum, so that ranks can be compared on all of them. Only the operations around the
place where the rank stands, or where ranks are known to disagree, are described in full.
"""

from __future__ import annotations

import json
import math
import zlib
from array import array
from bisect import bisect_left
from itertools import pairwise
from operator import itemgetter
from typing import Any

from msgspec import Struct, msgpack

from distobs.model.ranks import MAX_WORLD_SIZE, Runs, to_runs
from distobs.model.snapshot import Frames
from distobs.unwatched.flight_recorder.decoding import Unreadable
from distobs.unwatched.flight_recorder.entries import (
    MAX_NAME,
    NEED_EVERYONE,
    Entry,
    call_site,
    is_finished,
    parse_name,
    tensors,
)
from distobs.unwatched.flight_recorder.ring import Ring

KEPT_BEFORE, KEPT_AFTER = 32, 16
MAX_ENTRIES = 1_000_000
MAX_STREAMS = 16_384
_DESCRIBING = ("profiling_name", "input_sizes", "input_dtypes", "output_sizes", "output_dtypes")
_encode = msgpack.Encoder().encode
Focus = dict[str, list[int]]  # per group, further collectives around which to keep the operations


class Site(Struct, frozen=True, array_like=True):
    op: str
    frames: Frames
    via: str
    api: str


class Record(Struct, array_like=True, gc=False):
    place: int  # in the ring
    seq: int
    site: int
    elements: int
    dtype: str
    shape: str
    created: float  # seconds on the rank's clock; 0 if not recorded
    followed: float  # when the rank issued its next operation of any kind; 0 if never
    timeout: float
    started: bool
    retired: bool


class Stream(Struct):
    """A group's collectives, or one direction of a pair."""

    group: str
    kind: str
    peer: int | None  # counted within the group
    issued: int
    completed: int
    met: int = 0  # the last completed operation that proves that every partner had reached it
    records: list[Record] = []
    seqs: bytes = b""
    checksums: bytes = b""


class Dump(Struct):
    whole: bool
    entries: int
    wrapped: bool  # older entries are gone
    on_host: bool
    members: dict[str, Runs]
    default_group: str | None
    least_world_size: int
    renumbered: list[str]  # groups in whose numbers this version of torch counted transfers too
    unusable: int  # entries without a group name or a peer
    streams: list[Stream]
    sites: list[Site]
    oldest: float
    newest: float
    usual_gap: float  # the longest pause between operations that has recurred lately
    written: float = 0.0


class _Condenser:
    def __init__(self, ring: Ring) -> None:
        self.ring, self.entries = ring, ring.entries
        self.on_host = bool(ring.entries) and parse_name(ring.titles[-1]).backend == "gloo"
        self.sites: dict[Site, int] = {}
        self._site_numbers: dict[tuple[Any, ...], int] = {}

    def stream(self, stream: Stream, places: list[int], seqs: list[int], focus: list[int]) -> Stream:
        # A stream runs in order, so an early entry that was never marked is over too.
        done = len(places)
        while done and not is_finished(self.ring.state(places[done - 1]), self.on_host):
            done -= 1
        stream.issued, stream.completed = seqs[-1], seqs[done - 1] if done else seqs[0] - 1
        for index in range(done - 1, -1, -1):
            op = parse_name(self.ring.titles[places[index]]).op
            if op in NEED_EVERYONE or op == "recv":
                stream.met = seqs[index]
                break
        kept: set[int] = set()
        before = KEPT_BEFORE if stream.peer is None else 2
        for middle in (done, *(bisect_left(seqs, seq) for seq in focus)):
            kept.update(range(max(0, middle - before), min(len(places), middle + KEPT_AFTER)))
        stream.records = [self._record(places[index], seqs[index]) for index in sorted(kept)]
        return stream

    def _record(self, place: int, seq: int) -> Record:
        entry, state = self.entries[place], self.ring.state(place)
        name, frames, batched = parse_name(entry.get("profiling_name", "")), entry.get("frames"), state is not entry
        key = (name.op, batched, *map(id, frames or ()))  # torch's pickles share their frames between entries
        if key not in self._site_numbers:
            own, via, api = call_site(frames or [], name.op)
            site = Site(name.op, own, via, "batch_isend_irecv" if batched else api)
            self._site_numbers[key] = self.sites.setdefault(site, len(self.sites))
        return Record(
            place,
            seq,
            self._site_numbers[key],
            *tensors(entry, name),
            _created(entry),
            _created(self.entries[place + 1]) if place + 1 < len(self.entries) else 0.0,
            (entry.get("timeout_ms") or 0) / 1000,
            state.get("state") == "started",
            bool(state.get("retired")),
        )

    def checksums(self, places: list[int]) -> bytes:
        entries = list(map(self.entries.__getitem__, places))
        describe = itemgetter(*(key for key in _DESCRIBING if key in entries[0]))
        # Encoding is the quickest way to make nested lists hashable.
        keys = list(map(_encode, map(describe, entries)))
        checksums = {}
        for key, place in dict(zip(keys, places, strict=True)).items():
            name = parse_name(self.ring.titles[place])
            checksums[key] = zlib.crc32(repr((name.op, *tensors(self.entries[place], name)[:2])).encode())
        return array("I", map(checksums.__getitem__, keys)).tobytes()

    def gathered_size(self) -> int:
        """Gloo records no members, but the output of an all_gather has a part for each."""
        group = self.ring.groups.get(self.ring.default_group or "")
        for entry in map(self.entries.__getitem__, group.places if group and self.on_host else ()):
            if entry["profiling_name"] == "gloo:all_gather":
                given, got = (entry[side] for side in ("input_sizes", "output_sizes"))
                if len(given) == len(got) == 1 and got[0] and got[0][1:] == given[0] and math.prod(given[0]):
                    return int(got[0][0])
        return 0


def _created(entry: Entry) -> float:
    return float((entry.get("time_created_ns") or 0) / 1e9 or (entry.get("time_created_us") or 0) / 1e6)


def _members(config: Any) -> list[int]:
    ranks = config.get("ranks", []) if isinstance(config, dict) else config
    ranks = json.loads(ranks) if isinstance(ranks, str) else ranks
    if ranks and not (set(map(type, ranks)) == {int} and min(ranks) >= 0 and max(ranks) < MAX_WORLD_SIZE):
        raise Unreadable(f"lists members of a group that are not ranks below {MAX_WORLD_SIZE:,}")
    return list(ranks)


def condense(content: dict[str, Any], whole: bool, focus: Focus) -> Dump:
    entries = content.get("entries") or []
    if len(entries) > MAX_ENTRIES:
        raise Unreadable(f"has more than {MAX_ENTRIES:,} entries")
    ring = Ring(entries)
    condenser, streams = _Condenser(ring), []
    if sum(1 + len(group.transfers) for group in ring.groups.values()) > MAX_STREAMS:
        raise Unreadable(f"has more than {MAX_STREAMS:,} groups and pairs")
    for key, group in ring.groups.items():
        name = key[:MAX_NAME]
        if group.places:
            stream = Stream(name, "collective", None, 0, 0)
            stream.seqs, stream.checksums = array("q", group.seqs).tobytes(), condenser.checksums(group.places)
            streams.append(condenser.stream(stream, group.places, group.seqs, focus.get(name, [])))
        for (kind, peer), places in group.transfers.items():
            streams.append(
                condenser.stream(Stream(name, kind, peer, 0, 0), places, list(range(1, len(places) + 1)), [])
            )
    members = {str(name)[:MAX_NAME]: _members(config) for name, config in (content.get("pg_config") or {}).items()}
    gaps = sorted(later - earlier for earlier, later in pairwise(map(_created, entries[-200:])))
    return Dump(
        whole=whole,
        entries=len(entries),
        # A dump of active entries alone has lost its past too.
        wrapped=entries[-1].get("record_id", 0) >= len(entries) if entries else bool(content.get("pg_status")),
        on_host=condenser.on_host,
        members={name: to_runs(ranks) for name, ranks in members.items() if ranks and name},
        default_group=ring.default_group and ring.default_group[:MAX_NAME],
        least_world_size=max(
            [min(condenser.gathered_size(), MAX_WORLD_SIZE), *(max(ranks) + 1 for ranks in members.values() if ranks)]
        ),
        renumbered=[key[:MAX_NAME] for key, group in ring.groups.items() if group.spent],
        unusable=ring.unusable,
        streams=streams,
        sites=list(condenser.sites),
        oldest=_created(entries[0]) if entries else 0.0,
        newest=_created(entries[-1]) if entries else 0.0,
        usual_gap=gaps[-3] if len(gaps) >= 3 else 0.0,
    )
