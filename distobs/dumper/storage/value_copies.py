"""A value as it was at the call. This is all that the script waits for, so the common case avoids torch."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from distobs.dumper import stats
from distobs.dumper.storage.buffers import Buffer, capacity_for
from distobs.dumper.storage.shards import local_part
from distobs.dumper.storage.writer import Room, writer
from distobs.dumper.values import ATOMS
from distobs.probe.hooks import interrupts

# Every torch operation lets go of the GIL, and getting it back from a busy writer takes longer than a small copy.
_HOLD_GIL_UP_TO = 4 << 20
_copy_holding_gil = ctypes.PyDLL(None).memcpy
_copy_holding_gil.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_copy_holding_gil.restype = None
_dispatch_keys = torch._C._dispatch_keys


def _ordinary_keys() -> frozenset[int]:
    """Those of a dense CPU tensor with nothing pending, such as a conjugation or a vmap."""
    found = set()
    for inference in (False, True):
        with _disable_current_modes(), torch.inference_mode(inference):
            found.add(_dispatch_keys(torch.empty(1, device="cpu")).raw_repr())
    return frozenset(found)


_ORDINARY = _ordinary_keys()


class Snapshot:
    """`value` and `stats` are for the writer's thread, while it holds the room."""

    __slots__ = ("room", "shard", "stats", "value")

    def __init__(self, room: Room, value: Callable[[], Any], shard: dict[str, Any] | None = None) -> None:
        self.room, self.value, self.shard = room, value, shard
        self.stats: Callable[[], dict[str, Any]] | None = None  # set where only they left the device


def take(value: object, limit: int, stats_only: bool) -> Snapshot:
    if not isinstance(value, torch.Tensor):
        if type(value) in ATOMS or stats_only:
            kept = value if type(value) in ATOMS else None
            return Snapshot(writer.reserve((), len(kept) if isinstance(kept, str) else 0, limit), lambda: kept)
        with _unobserved():
            return _of_object(value, limit)
    if _dispatch_keys(value).raw_repr() in _ORDINARY and value.is_contiguous():
        size, storage = value.nbytes, value.untyped_storage()
        if 0 < size <= _HOLD_GIL_UP_TO and (at := value.data_ptr()) + size <= storage.data_ptr() + storage.nbytes():
            room = writer.reserve(((capacity_for(size, False), False),), 0, limit)
            buffer, dtype, shape = room.buffers[0], value.dtype, value.shape
            _copy_holding_gil(buffer.address, at, size)
            return Snapshot(room, lambda: buffer.tensor(dtype, shape))
    with _unobserved():
        return _of_tensor(value, limit, stats_only)


def cloned(value: object) -> tuple[Any, dict[str, Any] | None]:
    """A copy that stays on its device, and its place if it is a shard."""
    with _unobserved():
        if isinstance(value, torch.Tensor):
            local, shard = _readable(value)
            return local.clone(), shard
        try:
            inside = _Survey(value).tensors
        except Exception as error:  # what cannot be saved may still be copied
            interrupts.pass_on(error)
            inside = {}
        return copy.deepcopy(value, {key: _readable(tensor)[0].clone() for key, tensor in inside.items()}), None


def _unobserved() -> contextlib.AbstractContextManager[object]:
    """Selective checkpointing and counters of operations must not see the dumper's."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _readable(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any] | None]:
    local, shard = local_part(tensor)
    if torch._C._functorch.is_functorch_wrapped_tensor(local) or isinstance(local, torch._subclasses.FakeTensor):
        raise ValueError("it has no values of its own while it is being traced or transformed")
    if local.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph is being captured")
    if not stats.is_dense(local):
        return local.detach(), shard
    if local.numel() and not local.untyped_storage().nbytes() and not local._is_zerotensor():
        raise ValueError("its memory has been freed, as FSDP does with gathered parameters")
    return local.detach().as_subclass(torch.Tensor), shard


def _of_tensor(tensor: torch.Tensor, limit: int, stats_only: bool) -> Snapshot:
    local, shard = _readable(tensor)
    if stats_only and local.is_cuda and stats.is_dense(local):
        plan, numbers = stats.measure(local)
        room, (on_host,) = _to_host([numbers], 0, limit)
        snapshot = Snapshot(room, lambda: None, shard)
        snapshot.stats = lambda: plan.stats(on_host)
        return snapshot
    room, (copied,) = _to_host([local], 0, limit)
    return Snapshot(room, lambda: copied, shard)


def _of_object(value: object, limit: int) -> Snapshot:
    survey = _Survey(value)
    room, copies = _to_host([_readable(tensor)[0] for tensor in survey.tensors.values()], survey.bytes, limit)
    try:
        copied = copy.deepcopy(
            value, dict(zip(survey.tensors, map(_like, survey.tensors.values(), copies), strict=True))
        )
    except BaseException:
        writer.cancel(room)
        raise
    return Snapshot(room, lambda: copied)


def _like(original: torch.Tensor, copied: torch.Tensor) -> torch.Tensor:
    return dressed(copied, original.requires_grad, isinstance(original, torch.nn.Parameter))


def dressed(copied: torch.Tensor, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    """SGLang's files keep these two facts about a tensor."""
    with torch.inference_mode(False):
        if copied.is_inference() or not (requires_grad or is_parameter):
            return copied
        return torch.nn.Parameter(copied, requires_grad) if is_parameter else copied.detach().requires_grad_()


def _to_host(tensors: list[torch.Tensor], other_bytes: int, limit: int) -> tuple[Room, list[torch.Tensor]]:
    buffered = [stats.is_dense(tensor) and tensor.numel() > 0 for tensor in tensors]
    needs = []
    for tensor, has_buffer in zip(tensors, buffered, strict=True):
        if has_buffer:
            needs.append((capacity_for(tensor.nbytes, tensor.is_cuda), tensor.is_cuda))
        elif not tensor.is_meta:
            other_bytes += (tensor._values() if tensor.is_sparse else tensor).numel() * tensor.element_size()
    room = writer.reserve(needs, other_bytes, limit)
    try:
        buffers = iter(room.buffers)
        return room, [
            _copy(tensor, next(buffers) if has else None) for tensor, has in zip(tensors, buffered, strict=True)
        ]
    except BaseException:
        writer.cancel(room)
        raise


def _copy(tensor: torch.Tensor, buffer: Buffer | None) -> torch.Tensor:
    if buffer is None:
        return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
    buffer.fill(tensor)
    with torch.inference_mode(False):
        return buffer.tensor(tensor.dtype, tensor.shape)


class _Scale:
    bytes = 0

    def write(self, data: Any) -> None:
        self.bytes += memoryview(data).nbytes


class _Survey(pickle.Pickler):
    """Finds an object's tensors and the size of the rest, and fails now if it cannot be saved later."""

    def __init__(self, value: object) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        super().__init__(scale := _Scale(), pickle.HIGHEST_PROTOCOL)
        self.dump(value)
        self.bytes = scale.bytes

    def persistent_id(self, item: object) -> int | None:
        if not isinstance(item, torch.Tensor):
            return None
        self.tensors[id(item)] = item
        return id(item)
