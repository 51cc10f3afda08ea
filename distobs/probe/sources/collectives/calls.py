"""What is issued, and from where. Each call is described once, and events then refer to it by number."""

from __future__ import annotations

import sys
import zlib
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distobs.probe.hooks import device, torch_requirements
from distobs.probe.sources.collectives.channels import ChannelCounter, channels
from distobs.probe.sources.collectives.membership import described
from distobs.probe.sources.collectives.sites import NO_STACK, OTHER_SITES, Site
from distobs.protocol.layout import COLLECTIVES

MAX_CALLS = 4096
_WEIGHT_CHECKS = 8
_REDUCTIONS = {
    member.value: name
    for name, member in torch_requirements.find("distributed.ReduceOp.RedOpType.__members__", {}).items()
}

# The site, the kind of operation, the group's name and generation, the peer, the tag, whether it is on the host,
# and the reduction. A plain tuple, as it is made on the hot path.
CallKey = tuple[Site, int, str, int, int | None, int, bool, int]


@dataclass(slots=True)
class KnownCall:
    number: int
    channel: ChannelCounter
    checksum_term: int
    weight_checks_left: int  # how many more of its tensors to check for being weights


class KnownCalls:
    """Owns the calls met so far. Any thread that issues an operation may add one."""

    def __init__(self) -> None:
        self.by_key: dict[CallKey, KnownCall] = {}

    def add(self, key: CallKey, group: Any, frame: FrameType | None = None) -> KnownCall:
        """The call is described by this thread's stack, or by `frame` where its site is on another's."""
        site, kind, name, _, peer, tag, on_host, reduction = key
        frame = None if site in (NO_STACK, OTHER_SITES) else frame or sys._getframe(1)
        if len(self.by_key) >= MAX_CALLS and frame is not None:
            return self._without_stack(key, group)
        op = COLLECTIVES[kind]
        group_key = described(group, name)
        if on_host and device.runtime.has_two_back_ends(group):
            group_key = channels.host_half(group_key, group.group_desc)
        members = channels.members[group_key]
        peer = members[peer] if peer is not None and 0 <= peer < len(members) else None
        if op in ("send", "recv"):
            channel = channels.channel(group_key, op, peer, tag)
        else:
            channel = channels.channel(group_key, "collective")
        reduction = reduction if "reduce" in op else -1
        number = channels.describe_call(op, channel, peer, frame, _REDUCTIONS.get(reduction, ""))
        if not number and frame is not None:
            number = self._without_stack(key, group).number
        self.by_key[key] = KnownCall(
            number,
            channel,
            # What C++ issues, with a reduction that is not known, counts as a sum: join() answers DDP from Python.
            checksum_term=zlib.crc32(op.encode()) + (peer or 0) + (max(0, reduction) << 20),
            weight_checks_left=_WEIGHT_CHECKS if op == "all_reduce" else 0,
        )
        return self.by_key[key]

    def _without_stack(self, key: CallKey, group: Any) -> KnownCall:
        """What stands for all further places, once there are too many."""
        key = (OTHER_SITES, *key[1:])
        return self.by_key.get(key) or self.add(key, group)
