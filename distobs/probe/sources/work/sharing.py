"""Whether other ranks work on this rank's samples too, from its model and from what it exchanges in one step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distobs.probe.attachment import attachment
from distobs.probe.hooks import model_reading, passive
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.learning import replicas
from distobs.probe.sources.learning.batches import SCALAR_BYTES
from distobs.probe.sources.steps.loaders import loaders
from distobs.probe.sources.work import engines
from distobs.protocol.layout import COLLECTIVES, OP_BYTES

# The descriptions that a DeviceMesh and Megatron-LM give their groups.
_CONTEXT_GROUPS = ("mesh_cp", "mesh_context", "mesh_sp", "CONTEXT_PARALLEL_GROUP")
_MODEL_GROUPS = ("TENSOR_MODEL_PARALLEL_GROUP", "PIPELINE_MODEL_PARALLEL_GROUP")
_DATA_GROUPS = ("DATA_PARALLEL_GROUP_WITH_CP", "DATA_PARALLEL_GROUP")
_DATA_DIMENSIONS = ("dp", "data", "fsdp", "ddp", "replica", "shard", "batch")  # how their names begin
_SUMS = ("all_reduce", "reduce_scatter")
_TRANSFERS = ("send", "recv")

Members = frozenset[int]


class Sharing(NamedTuple):
    replicas: int | None = 0  # that read different samples; 0 if each rank does, and None if that cannot be told
    context: int = 1  # ranks that each have a part of the same sequences
    tensor: int = 1  # ranks that share the work of the same whole-shaped weights
    is_staged: bool = False


class Traffic:
    """What a rank has issued in some stretches of a step. The training thread owns it."""

    def __init__(self) -> None:
        self.groups: set[Members] = set()  # of its collectives
        self._bytes = dict.fromkeys(COLLECTIVES, 0.0)
        self._from: tuple[dict[str, int], list[float]] | None = None

    def open(self) -> None:
        if self._from is None:
            counts = {channel.name: channel.issued for channel in channels.collective}
            self._from = counts, list(recorder.cells[OP_BYTES : OP_BYTES + len(COLLECTIVES)])

    def forget(self) -> None:
        self._from = None

    def close(self) -> None:
        if self._from is None:
            return
        counts, sizes = self._from
        self._from = None
        used = [each for each in channels.collective if each.issued > counts.get(each.name, 0)]
        self.groups |= {frozenset(each.members) for each in used if len(each.members) > 1 and not each.in_background}
        for place, op in enumerate(COLLECTIVES):
            self._bytes[op] += recorder.cells[OP_BYTES + place] - sizes[place]

    def size(self, *ops: str) -> float:
        return sum(self._bytes[op] for op in ops)


class StepTraffic:
    """That of a model's first step, by its parts. The training thread owns it."""

    def __init__(self) -> None:
        self.whole = Traffic()
        self.forward = Traffic()  # from a call of the model until a backward pass
        self.after_backward = Traffic()
        self.has_open_end = False  # a backward pass began at an activation, or went on to the model's input


def _group_size(group: Any) -> int:
    return int(group.size()) if type(group) is torch.distributed.ProcessGroup else 0


def _labelled(labels: tuple[str, ...]) -> int:
    """The size of this rank's group with the first of these descriptions that one has, or 0."""
    return next((channels.labelled[label] for label in labels if label in channels.labelled), 0)


def _wrappers_replicas(layers: list[nn.Module]) -> int:
    """The ranks over which DDP, FSDP or DeepSpeed averages the gradients, or 0."""
    sharded = [len(channels.members.get(key, ())) for key in replicas.fsdp_groups()]
    sizes = [math.prod(sharded)] if sharded else []
    for layer in layers:
        own = model_reading.module_fields(layer)
        if passive.is_a(layer, DistributedDataParallel):
            sizes.append(_group_size(own.get("process_group")))
        elif engines.is_engine(layer):
            sizes.append(_group_size(own.get("seq_data_parallel_group") or own.get("data_parallel_group")))
    return max(sizes, default=0)


def _tensor_degree(layers: list[nn.Module], sharded_over: int) -> int:
    """How many ranks share a DTensor, beyond those that FSDP shards it over."""
    specs = (passive.stored(each, "_spec") for layer in layers for each in model_reading.own_parameters(layer).values())
    meshes = {id(mesh): mesh for spec in specs if (mesh := passive.stored(spec, "mesh")) is not None}
    degree = 1
    for mesh in meshes.values():
        if type(mesh).__module__ != "torch.distributed.device_mesh":
            continue
        sizes = tuple(mesh.shape)
        names = mesh.mesh_dim_names or ()
        named = [size for name, size in zip(names, sizes, strict=False) if name.startswith(_DATA_DIMENSIONS)]
        degree = max(degree, math.prod(sizes) // max(sharded_over, math.prod(named)))
    return degree


def _least_gradient_bytes(layers: list[nn.Module]) -> int:
    """One for each trained weight: a smaller sum cannot be of the gradients."""
    weights = {id(each): each for layer in layers for each in model_reading.own_parameters(layer).values()}
    return max(SCALAR_BYTES, sum(map(model_reading.numel, filter(model_reading.requires_grad, weights.values()))))


def _averaging_group(traffic: StepTraffic, least_bytes: int) -> Members:
    """The one over which the script itself averages the gradients. A narrower one is for that, a wider for logging."""
    if traffic.after_backward.size(*_SUMS) < least_bytes:
        return frozenset()
    apart = traffic.after_backward.groups - traffic.forward.groups
    return min(apart or traffic.after_backward.groups, key=len, default=frozenset())


def sharing(modules: list[nn.Module], traffic: StepTraffic) -> Sharing:
    identity = attachment.identity
    if identity is None or identity["world_size"] == 1 or not torch.distributed.is_available():
        return Sharing()
    world = identity["world_size"]
    layers = [layer for module in modules for layer in model_reading.layers(module).values()]
    wrapped = _wrappers_replicas(layers)
    tensor = _tensor_degree(layers, max(1, wrapped) if replicas.fsdp_groups() else 1)
    sequences = [passive.number(model_reading.module_fields(each).get("sequence_parallel_size")) for each in modules]
    context = max(1, _labelled(_CONTEXT_GROUPS), *(int(size or 1) for size in sequences))
    is_staged = traffic.has_open_end and traffic.whole.size(*_TRANSFERS) > 0
    declared = wrapped or _labelled(_DATA_GROUPS)
    least_bytes = _least_gradient_bytes(layers)
    averaged = declared or len(_averaging_group(traffic, least_bytes))

    sums_activations = traffic.forward.size(*_SUMS) > SCALAR_BYTES
    splits_model = tensor > 1 or is_staged or _labelled(_MODEL_GROUPS) > 1
    if not averaged and not splits_model and "collectives" in identity.get("blind", ()):
        return Sharing(None)
    if averaged:
        splits_model |= averaged < world and (sums_activations or traffic.whole.size(*_TRANSFERS) > 0)
    elif is_staged:
        # Large sums that no group is known for may be of gradients or of activations.
        if tensor == 1 and traffic.whole.size(*_SUMS) >= least_bytes:
            return Sharing(None, is_staged=True)
        averaged = context
    elif tensor > 1:
        averaged = world // tensor
    elif sums_activations and traffic.forward.groups:
        splits_model = True
        averaged = world // min(map(len, traffic.forward.groups))
    count = max(1, (averaged or world) // context)
    exchanges = traffic.forward.size("all_gather", "all_to_all", *_TRANSFERS) > SCALAR_BYTES
    if exchanges and context == 1 and 0 < loaders.sampler_replicas < count:  # as under context parallelism
        return Sharing(None, tensor=tensor, is_staged=is_staged)
    return Sharing(count if splits_model or context > 1 else 0, context, tensor, is_staged)
