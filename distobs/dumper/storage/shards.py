"""A DTensor's local part, and its place in the whole. Nothing here communicates."""

from __future__ import annotations

import sys
from typing import Any, cast

import torch

from distobs.model.dump_format import ShardPlace


def local_part(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, _loaded("torch.distributed.tensor", "DTensor")):
        tensor = tensor._local_tensor
    if isinstance(tensor, _loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")):
        tensor = tensor.trigger_wait()  # as any use of the value would; the script has issued it already
    return cast(torch.Tensor, tensor)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def place_of(tensor: Any) -> ShardPlace | None:
    """None for anything but a DTensor."""
    if not isinstance(tensor, _loaded("torch.distributed.tensor", "DTensor")):
        return None
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()  # None on a rank outside the mesh
    return {
        "global_shape": list(tensor.shape),
        "offset": None if coordinate is None else _offset(tensor, coordinate),
        "mesh": mesh.mesh.tolist(),
        "mesh_dim_names": list(mesh.mesh_dim_names) if mesh.mesh_dim_names else None,
        "coordinate": None if coordinate is None else list(coordinate),
        "placements": [placement_name(placement, tensor.ndim) for placement in tensor.placements],
    }


def placement_name(placement: Any, dimensions: int) -> str:
    if hasattr(placement, "split_factor"):
        return f"strided_shard:{placement.dim % dimensions}:{int(placement.split_factor)}"
    if placement.is_shard():
        return f"shard:{placement.dim % dimensions}"
    if placement.is_partial():
        return f"partial:{placement.reduce_op}"
    return "replicate" if placement.is_replicate() else repr(placement)


def _offset(tensor: Any, coordinate: list[int]) -> list[int] | None:
    """Each mesh dimension in turn cuts what is left as `torch.chunk` does. None if the part is not such a box."""
    sizes = list(tensor.shape)
    offset = [0] * tensor.ndim
    for placement, count, position in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
        if hasattr(placement, "split_factor"):
            return None
        if placement.is_shard():
            size = sizes[placement.dim]
            chunk = -(-size // count)
            start = min(chunk * position, size)
            offset[placement.dim] += start
            sizes[placement.dim] = min(chunk, size - start)
    return offset if sizes == list(tensor._local_tensor.shape) else None
