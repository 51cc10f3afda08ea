"""Groups, and the ordered streams of operations in them that ranks can be compared on."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType

from distobs.model.channel_names import channel_name, group_key, host_half
from distobs.model.frames.op_origin import issuer
from distobs.model.frames.origin import USER, origin
from distobs.model.ranks import to_runs
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.collectives.thread_starts import thread_starts
from distobs.protocol import records, slots
from distobs.protocol.layout import STEPS

MAX_MARKED_CHANNELS = 32


@dataclass(slots=True)
class ChannelCounter:
    name: str
    members: list[int]  # of its group
    cell: int  # its count; the next cell has its checksum
    issued: int = 0
    checksum: float = 0.0  # a whole number
    in_background: bool = False  # a thread that does not train has used it, so its count does not follow the steps


class Channels:
    """Owns the groups and channels of the current default group. Any thread that issues an operation may add one."""

    def __init__(self) -> None:
        self.generation = 0  # group names start again with each init_process_group
        self.members: dict[str, list[int]] = {}
        self.labelled: dict[str, int] = {}  # by description, the size of the latest group that this rank is in
        self._priors: dict[str, int] = {}
        self.by_name: dict[str, ChannelCounter] = {}
        self.collective: list[ChannelCounter] = []
        self.joins = False
        self.weights: set[int] = set()  # addresses of some parameters
        self.weight_count = -1
        self.reduces_weights = False

    def reset(self, generation: int) -> None:
        self.generation = generation
        self.members = {}
        self.labelled = {}
        self._priors = {}
        self.by_name = {}
        self.collective = []

    def group_key(self, name: str) -> str:
        return group_key(name, self.generation)

    def add_group(self, key: str, members: list[int], label: str, prior: int, frame: FrameType | None) -> None:
        self.members[key] = members
        self._priors[key] = prior
        if members and prior >= 0:
            self.labelled[label] = len(members)
        frames = call_sites.relevant_frames(call_sites.stack(frame))[:4]
        record = records.GroupRecord(name=key, members=to_runs(members), label=label[:80], prior=prior, frames=frames)
        recorder.describe(records.GROUP, record, essential=prior >= 0)

    def host_half(self, key: str, label: str) -> str:
        """The group for the host's operations in one that has two back ends."""
        half = host_half(key)
        if half not in self.members:
            label = "on the CPU" if label in ("", "undefined", "default_pg") else f"{label}, on the CPU"
            self.add_group(half, self.members[key], label, self._priors[key], None)
        return half

    def channel(self, group: str, kind: str, peer: int | None = None, tag: int = 0) -> ChannelCounter:
        name = channel_name(group, kind, peer, tag)
        if name not in self.by_name:
            cell = recorder.allocate(2) or 0
            record = records.ChannelRecord(name=name, group=group, kind=kind, peer=peer, tag=tag, cell=cell)
            if not cell or not recorder.describe(records.CHANNEL, record, essential=True):
                raise OverflowError("there are too many groups and pairs of ranks to follow")
            self.by_name[name] = ChannelCounter(name, self.members.get(group, []), cell)
            if kind == "collective":
                self.collective.append(self.by_name[name])
        return self.by_name[name]

    def describe_call(
        self, op: str, channel: ChannelCounter, peer: int | None, frame: FrameType | None, reduction: str = ""
    ) -> int:
        """Returns 0 when the table is full."""
        frames = call_sites.stack(frame)
        own = call_sites.relevant_frames(frames)
        below_own = frames[: frames.index(own[0])] if own else frames
        via, api = issuer(op, [each for each in below_own if "/distobs/probe/" not in each[0]])
        if via == "join":
            self.joins = True
        if frame is not None and not any(origin(file) == USER for file, _, _ in own):
            own = [*own, *thread_starts.of_this_thread()]
        record = records.CallRecord(op=op, channel=channel.name, peer=peer, frames=own, via=via, api=api)
        if reduction:
            record["reduction"] = reduction
        error = sys.exc_info()[1]
        if error is not None and frame is not None:
            record["handling"] = call_sites.describe_error(error, int(recorder.cells[STEPS]))
        return recorder.describe(records.CALL, record, essential=frame is None)

    def add_counts(self, mark: slots.RawMark) -> None:
        busy = [channel for channel in self.collective if not channel.in_background][:MAX_MARKED_CHANNELS]
        mark["counts"] = {channel.name: (channel.issued, int(channel.checksum)) for channel in busy}


channels = Channels()
