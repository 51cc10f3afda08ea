"""Groups, and the ordered streams of operations in them that ranks can be compared on."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distobs.model.channel_names import channel_name, group_key
from distobs.model.op_origin import issuer
from distobs.model.ranks import to_runs
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.protocol.layout import STEPS

MAX_MARKED_CHANNELS = 32


@dataclass(slots=True)
class Channel:
    name: str
    cell: int  # its count; the next cell has its fold
    issued: int = 0
    fold: int = 0


class Channels:
    def __init__(self) -> None:
        self.generation = 0  # group names start again with each init_process_group
        self.members: dict[str, list[int]] = {}
        self.by_name: dict[str, Channel] = {}
        self.collective: list[Channel] = []
        self.joins = False
        self.weights: set[int] = set()  # addresses of some parameters
        self.weight_count = -1
        self.reduces_weights = False

    def reset(self, generation: int) -> None:
        self.generation = generation
        self.members, self.by_name, self.collective = {}, {}, []

    def group_key(self, name: str) -> str:
        return group_key(name, self.generation)

    def add_group(self, key: str, members: list[int], label: str, prior: int, frame: FrameType | None) -> None:
        self.members[key] = members
        frames = call_sites.relevant_frames(call_sites.stack(frame))[:4]
        record = {"name": key, "members": to_runs(members), "label": label[:80], "prior": prior, "frames": frames}
        recorder.describe("group", record, essential=prior >= 0)

    def channel(self, group: str, kind: str, peer: int | None = None, tag: int = 0) -> Channel:
        name = channel_name(group, kind, peer, tag)
        if name not in self.by_name:
            cell = recorder.allocate(2)
            record = {"name": name, "group": group, "kind": kind, "peer": peer, "tag": tag, "cell": cell}
            if cell is None or not recorder.describe("channel", record, essential=True):
                raise OverflowError("there are too many groups and pairs of ranks to follow")
            self.by_name[name] = Channel(name, cell)
            if kind == "collective":
                self.collective.append(self.by_name[name])
        return self.by_name[name]

    def describe_call(self, op: str, channel: Channel, peer: int | None, frame: FrameType | None) -> int:
        """Returns 0 when the table is full."""
        frames = call_sites.stack(frame)
        record: dict[str, Any] = {
            "op": op,
            "channel": channel.name,
            "peer": peer,
            "frames": call_sites.relevant_frames(frames),
        }
        record |= self._issuer(op, frames)
        if (error := sys.exc_info()[1]) is not None and frame is not None:
            record["handling"] = call_sites.describe_error(error, int(recorder.cells[STEPS]))
        return recorder.describe("call", record, essential=frame is None)

    def _issuer(self, op: str, frames: list[call_sites.RawFrame]) -> dict[str, str]:
        own = call_sites.relevant_frames(frames)
        inner = [
            frame for frame in frames[: frames.index(own[0]) if own else None] if "/distobs/probe/" not in frame[0]
        ]
        via, api = issuer(op, inner)
        self.joins |= via == "join"
        return {"via": via, "api": api}

    def add_counts(self, mark: dict[str, Any]) -> None:
        busy = self.collective[:MAX_MARKED_CHANNELS]
        mark["counts"] = {channel.name: (channel.issued, channel.fold) for channel in busy}


channels = Channels()
