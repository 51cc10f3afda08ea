"""The names of groups and channels. Bundles store them, so they never change. Ranks import this module.

A channel is a stream of operations that ranks number alike. In group `0` these are:

    0            the group's collectives
    0 create     the group's creation
    0 send 3 7   sends to rank 3 with tag 7
    0 recv 3 7   receives from rank 3 with tag 7
    0 recv       receives from any rank

A group with two back ends, as under `cpu:gloo,cuda:nccl`, has two such sets. The device's operations keep the group's
name, and the host's count in a group of their own with the same members: `0/cpu`.
"""

from __future__ import annotations

HOST_HALF = "/cpu"
BALANCE_MODULUS = 1 << 45  # of the checksums of a channel's all-to-all splits


def group_key(torch_name: str, generation: int) -> str:
    """Our name of a group, as `0` or `0#2`. Torch's names start again with each `init_process_group`."""
    return torch_name if generation <= 1 else f"{torch_name}#{generation}"


def host_half(group: str) -> str:
    """The group in which the host's operations count, if `group` has another back end for the device."""
    name, mark, generation = group.partition("#")
    return f"{name}{HOST_HALF}{mark}{generation}"


def torch_name_of(group: str) -> str:
    """A host's half keeps its suffix, so that the entries of NCCL's recorder are never taken for its own."""
    return group.partition("#")[0]


def is_default_group(group: str) -> bool:
    return torch_name_of(group).removesuffix(HOST_HALF) == "0"


def channel_name(group: str, kind: str, peer: int | None = None, tag: int = 0) -> str:
    """`kind` is collective, create, send or recv, and `peer` a rank of the whole job."""
    if kind == "collective":
        return group
    if peer is None:
        return f"{group} {kind}"
    return f"{group} {kind} {peer} {tag}"


def any_source_channel(name: str) -> str | None:
    """For a channel of receives from one rank, that of its group's receives from any rank."""
    group, _, rest = name.partition(" ")
    return channel_name(group, "recv") if rest.startswith("recv ") else None
