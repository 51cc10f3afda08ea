"""SGLang's `dims`, such as `b s[cp:zigzag] h[tp] # ep:replicated`: what they say, and the tensor that they make."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distobs.model.ranks import name_ranks
from distobs.tensor_diff.placements import CannotJoin, Recipe, reduce

AXES = "tp cp ep sp dp etp edp attn_tp attn_dp attn_cp moe_ep moe_tp moe_dp recompute_pseudo".split()
MAX_TEXT = 1000
_DIM = re.compile(r"\s*(\w+|\(\s*\w+(?:\s*\*\s*\w+)+\s*\))(?:\[([^\[\]]*)\])?(?=\s|$)")
Coordinates = Mapping[str, tuple[int, int]]  # a rank's place on each axis, and the size of that axis


class Split(NamedTuple):
    dim: int
    axis: str
    how: str


class Dims(NamedTuple):
    names: tuple[tuple[str, ...], ...]  # of each dimension; several if it is fused
    splits: tuple[Split, ...]
    data_axis: str


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Dims:
    def bad(reason: str) -> CannotJoin:
        return CannotJoin(f"the dims {text[:60]!r} {reason}")

    if len(text) > MAX_TEXT:
        raise bad(f"are longer than {MAX_TEXT} characters")
    rest, _, remarks = text.partition("#")
    names: list[tuple[str, ...]] = []
    splits = []
    while rest.strip():
        dim = _DIM.match(rest)
        if not dim:
            raise bad(f"cannot be read from {rest.strip()[:20]!r} on")
        modifiers = [] if dim[2] is None else dim[2].split(",")
        for modifier in modifiers:
            axis, _, how = modifier.strip().partition(":")
            if axis not in AXES or how not in ("", "natural", "zigzag", "partial"):
                raise bad(f"have an unknown axis or modifier, {modifier[:20]!r}")
            splits.append(Split(len(names), axis, how))
        names.append(tuple(re.findall(r"\w+", dim[1])))
        rest = rest[dim.end() :]
    if len({split.axis for split in splits}) < len(splits):
        raise bad("use an axis twice")
    data_axis = "dp"
    for remark in remarks.split():
        if remark.startswith("dp:=") and remark[4:] in AXES:
            data_axis = remark[4:]
        elif not (remark.endswith(":replicated") and remark.partition(":")[0] in AXES):
            raise bad(f"have an unknown remark, {remark[:20]!r}")
    return Dims(tuple(names), tuple(splits), data_axis)


def coordinates(meta: dict[str, Any]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    infos = (meta, meta.get("sglang_parallel_info"), meta.get("megatron_parallel_info"))
    for info, axis in itertools.product([info for info in infos if isinstance(info, dict)], AXES):
        rank = info.get(f"{axis}_rank")
        size = info.get(f"{axis}_size")
        if isinstance(rank, int) and isinstance(size, int) and size > found.get(axis, (0, 0))[1]:
            found[axis] = rank, size
    return found


def recipes(dims: Dims, places: Mapping[int, Coordinates], empty: set[int], world_size: int) -> list[Recipe]:
    """One for each copy of the tensor. An axis that the dims do not split holds copies."""
    if not any(places.values()) and dims.splits and world_size > 1:
        if len(dims.splits) > 1:
            raise CannotJoin("its dims name several axes, and the run does not say where each rank is on them")
        places = {rank: {dims.splits[0].axis: (rank, world_size)} for rank in places}
    places = _with_data(places, empty, dims.data_axis)
    first = next(iter(places.values()))
    sizes = {axis: size for axis, (_, size) in first.items() if size > 1}
    steps = [(split, sizes[split.axis]) for split in dims.splits if split.axis in sizes]
    copies: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, place in places.items():
        found = [place.get(split.axis, (-1, 0)) for split, _ in steps]
        if any(size != wanted or not 0 <= at < size for (at, size), (_, wanted) in zip(found, steps, strict=True)):
            raise CannotJoin("its ranks disagree on the sizes of the parallel axes")
        copies[tuple(at for at, _ in found)].append(rank)
    if len(copies) != math.prod(size for _, size in steps) or len({len(ranks) for ranks in copies.values()}) > 1:
        axes = ", ".join(f"{split.axis}={size}" for split, size in steps)
        raise CannotJoin(f"shards are missing: it is split over {axes}, and only {name_ranks(places)} dumped it")

    def join(pieces: Sequence[Tensor]) -> Tensor:
        if pieces[0].ndim != len(dims.names) and steps:
            raise CannotJoin(f"its dims name {len(dims.names)} dimensions, and it has {pieces[0].ndim}")
        for split, size in reversed(steps):
            pieces = [_undo(pieces[start : start + size], split) for start in range(0, len(pieces), size)]
        return pieces[0]

    def shape(shapes: Sequence[list[int]]) -> list[int]:
        return list(join([torch.empty(each, device="meta") for each in shapes]).shape)

    reduces = any(split.how == "partial" for split, _ in steps)
    return [Recipe(list(ranks), join, shape, reduces) for ranks in zip(*map(copies.get, sorted(copies)), strict=True)]


def _with_data(places: Mapping[int, Coordinates], empty: set[int], data_axis: str) -> Mapping[int, Coordinates]:
    """Without the data-parallel groups that had no tokens."""
    for axis in (data_axis, "attn_dp"):
        busy = {place.get(axis) for rank, place in places.items() if rank not in empty}
        places = {rank: place for rank, place in places.items() if place.get(axis) in busy} or places
    return places


def _undo(pieces: Sequence[Tensor], split: Split) -> Tensor:
    if split.how == "partial":
        return reduce(pieces, "sum")
    whole = torch.cat(list(pieces), split.dim)
    if split.how != "zigzag":
        return whole
    if whole.shape[split.dim] % (2 * len(pieces)):
        raise CannotJoin(f"a length of {whole.shape[split.dim]} cannot be cut into {2 * len(pieces)} zigzag chunks")
    chunks = whole.tensor_split(2 * len(pieces), split.dim)
    return torch.cat([*chunks[::2], *chunks[::-2]], split.dim)


def align(tensors: Sequence[Tensor], both: Sequence[Dims | None]) -> list[Tensor]:
    """Squeezes the dimensions called `1`, and arranges the others as in A, fusing those that either side fuses."""
    squeezed = []
    names = []
    for tensor, dims in zip(tensors, both, strict=True):
        own = dims.names if dims and len(dims.names) == tensor.ndim else ()
        ones = [place for place, name in enumerate(own) if name == ("1",) and tensor.shape[place] == 1]
        squeezed.append(tensor.squeeze(ones) if ones else tensor)
        names.append([name for place, name in enumerate(own) if place not in ones])
    if not all(both):
        return list(tensors) if tensors[0].shape == tensors[1].shape else squeezed
    atoms = [sorted(atom for name in side for atom in name) for side in names]
    if names[0] == names[1] or atoms[0] != atoms[1] or len(set(atoms[0])) < len(atoms[0]):
        return squeezed
    widest = {atom: name for name in sorted([*names[0], *names[1]], key=len) for atom in name}
    blocks = list(dict.fromkeys(widest[name[0]] for name in names[0]))
    aligned = []
    for tensor, side in zip(squeezed, names, strict=True):
        place_of = {atom: place for place, name in enumerate(side) for atom in name}
        parts = [list(dict.fromkeys(place_of[atom] for atom in block)) for block in blocks]
        order = [place for part in parts for place in part]
        arranged = [atom for place in order for atom in side[place]]
        if sorted(order) != list(range(tensor.ndim)) or arranged != list(itertools.chain(*blocks)):
            raise CannotJoin("the two runs fuse its dimensions in ways that do not fit together")
        aligned.append(tensor.permute(order).reshape([math.prod(tensor.shape[p] for p in part) for part in parts]))
    return aligned
