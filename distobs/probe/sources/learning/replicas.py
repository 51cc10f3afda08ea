"""What the model says about the ranks that are meant to read other data than this one."""

from __future__ import annotations

import sys
import zlib
from typing import Any, NamedTuple

import torch
from torch import nn

from distobs.probe.hooks import model_reading, passive
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.steps.forward import forwards

_MOST_STATES = 16


class ModelTraits(NamedTuple):
    has_dropout: bool = False
    gathers_statistics: bool = False


def _models() -> list[nn.Module]:
    return [module for module, is_model in forwards.called_modules() if is_model]


def _fsdp2_groups() -> list[list[Any]]:
    """For some of the modules that `fully_shard` was applied to. Tensor parallelism's part of a mesh is not in them."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    found = []
    # Its values alone: looking a module up would call its `__hash__`.
    for reference in list(passive.contents(passive.fields(states).get("data")))[-_MOST_STATES:]:
        own = passive.fields(reference())
        for group in own.get("_fsdp_param_groups") or [own.get("_fsdp_param_group")]:
            mesh = passive.fields(passive.fields(group).get("mesh_info"))
            found.append([mesh.get("shard_process_group"), mesh.get("replicate_process_group")])
    return found


def _fsdp1_groups() -> list[list[Any]]:
    wrappers = [layer for model in _models() for layer in (model, *model_reading.children(model).values())]
    states = [passive.fields(each) for each in wrappers if type(each).__name__ == "FullyShardedDataParallel"]
    return [[state.get("process_group"), state.get("_inter_node_pg")] for state in states]


def fsdp_groups() -> list[str]:
    """Those of the widest sharding: experts have narrower ones."""
    if not torch.distributed.is_available():
        return []
    choices = [
        [group for group in groups if type(group) is torch.distributed.ProcessGroup]
        for groups in (*_fsdp2_groups(), *_fsdp1_groups())
    ]
    widest = max(choices, key=lambda groups: sum(group.size() for group in groups), default=[])
    return [channels.group_key(group.group_name) for group in widest]


def model_traits() -> ModelTraits:
    layers = [layer for model in _models() for layer in model_reading.layers(model).values()]
    dropouts = [passive.fields(layer) for layer in layers if passive.is_a(layer, nn.modules.dropout._DropoutNd)]
    return ModelTraits(
        has_dropout=any(passive.number(own.get("p")) and own.get("training") is True for own in dropouts),
        gathers_statistics=any(passive.is_a(layer, nn.SyncBatchNorm) for layer in layers),
    )


def seed_checksum() -> int:
    return zlib.crc32(str(torch.default_generator.initial_seed()).encode())
