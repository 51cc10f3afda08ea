"""The places from which operations are issued. Each is described once, and events then refer to it by number."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch.distributed as dist

from distobs.probe.sources.collectives.channels import ChannelCounter, channels

MAX_CALLS = 4096
MAX_STACK_DEPTH = 48
# A call's key begins with the operation, group, generation, peer and tag. Each frame adds its code's id and its offset.
_KEY_HEAD = 5
LONGEST_KEY = _KEY_HEAD + 2 * MAX_STACK_DEPTH
_WEIGHT_CHECKS = 8


@dataclass(slots=True)
class KnownCall:
    number: int
    channel: ChannelCounter
    checksum_term: int
    keeps_alive: list[CodeType]  # the code objects whose ids are in the key
    weight_checks_left: int  # how many more of its tensors to check for being weights


class KnownCalls:
    """Owns the calls met so far. Any thread that issues an operation may add one."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], KnownCall] = {}

    def add(self, key: tuple[Any, ...], op: str, group: Any, frame: FrameType | None) -> KnownCall:
        if len(self.by_key) >= MAX_CALLS and frame is not None:
            return self._without_stack(key, op, group)
        _, name, _, peer, tag = key[:_KEY_HEAD]
        group_key = channels.group_key(name)
        if group_key not in channels.members:
            # Made by split_group, or outside torch.distributed, which then does not know its members.
            ranks = dist.distributed_c10d._world.pg_group_ranks.get(group, {})
            channels.add_group(group_key, list(ranks), group.group_desc, 0, None)
        members = channels.members[group_key]
        peer = members[peer] if peer is not None and 0 <= peer < len(members) else None
        if op in ("send", "recv"):
            channel = channels.channel(group_key, op, peer, tag)
        else:
            channel = channels.channel(group_key, "collective")
        number = channels.describe_call(op, channel, peer, frame)
        if not number and frame is not None:
            number = self._without_stack(key, op, group).number
        codes = []
        while frame is not None:
            codes.append(frame.f_code)
            frame = frame.f_back
        self.by_key[key] = KnownCall(
            number,
            channel,
            checksum_term=zlib.crc32(op.encode()) + (peer or 0),
            keeps_alive=codes,
            weight_checks_left=_WEIGHT_CHECKS if op == "all_reduce" else 0,
        )
        return self.by_key[key]

    def _without_stack(self, key: tuple[Any, ...], op: str, group: Any) -> KnownCall:
        """What stands for all further places, once there are too many."""
        return self.by_key.get(key[:_KEY_HEAD]) or self.add(key[:_KEY_HEAD], op, group, None)
