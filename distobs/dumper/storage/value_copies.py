"""A value as it was at the call. This is all that the script waits for, so the common case avoids torch."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from distobs.dumper import stats
from distobs.dumper.storage.buffers import Buffer, capacity_for
from distobs.dumper.storage.shards import local_part, place_of
from distobs.dumper.storage.writer import Reservation, writer
from distobs.dumper.values import ATOMS
from distobs.model.dump_format import ShardPlace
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


@dataclass(slots=True)
class ValueCopy:
    """`value` and `measured` are for the writer's thread, until it releases the reservation."""

    reservation: Reservation
    value: Callable[[], Any]
    shard: ShardPlace | None = None
    measured: stats.Measured | None = None  # set where only the statistics left the device


class _OnHost(NamedTuple):
    reservation: Reservation
    tensors: list[torch.Tensor]


def take(value: object, limit: int, stats_only: bool) -> ValueCopy:
    if not isinstance(value, torch.Tensor):
        if type(value) in ATOMS or stats_only:
            kept = value if type(value) in ATOMS else None
            return ValueCopy(writer.reserve((), len(kept) if isinstance(kept, str) else 0, limit), lambda: kept)
        with unobserved():
            return _of_object(value, limit)
    # The hot path, which asks torch for each fact once, and only when it is needed.
    if _dispatch_keys(value).raw_repr() in _ORDINARY and value.is_contiguous():
        size = value.nbytes
        storage = value.untyped_storage()
        if 0 < size <= _HOLD_GIL_UP_TO and (at := value.data_ptr()) + size <= storage.data_ptr() + storage.nbytes():
            reservation = writer.reserve(((capacity_for(size, False), False),), 0, limit)
            buffer = reservation.buffers[0]
            _copy_holding_gil(buffer.address, at, size)
            dtype = value.dtype
            shape = value.shape
            return ValueCopy(reservation, lambda: buffer.tensor(dtype, shape))
    with unobserved():
        return _of_tensor(value, limit, stats_only)


def cloned(value: object) -> object:
    """A copy that stays on its device."""
    if isinstance(value, torch.Tensor):
        return _readable(value).clone()
    inside = {}
    with interrupts.suppress(Exception):  # what cannot be saved may still be copied
        inside = _TensorFinder(value).tensors
    return copy.deepcopy(value, {key: _readable(tensor).clone() for key, tensor in inside.items()})


def unobserved() -> contextlib.AbstractContextManager[object]:
    """Hides our operations from dispatch modes: selective checkpointing replays operations by count."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def cloned_in_graph(tensor: torch.Tensor) -> torch.Tensor:
    """During a capture: a copy that the graph fills anew in each replay."""
    with unobserved():
        return _readable(tensor, in_graph=True).clone()


def _readable(tensor: torch.Tensor, in_graph: bool = False) -> torch.Tensor:
    local = local_part(tensor)
    if torch._C._functorch.is_functorch_wrapped_tensor(local) or isinstance(local, torch._subclasses.FakeTensor):
        raise ValueError("it has no values of its own while it is being traced or transformed")
    if local.is_cuda and not in_graph and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph is being captured. To dump plain tensors at its replays, set cuda_graph_enable")
    if not stats.is_dense(local):
        return local.detach()
    if local.numel() and not local.untyped_storage().nbytes() and not local._is_zerotensor():
        raise ValueError("its memory has been freed, as FSDP does with gathered parameters")
    return local.detach().as_subclass(torch.Tensor)


def _of_tensor(tensor: torch.Tensor, limit: int, stats_only: bool) -> ValueCopy:
    shard = place_of(tensor)
    local = _readable(tensor)
    if stats_only and local.is_cuda and stats.is_dense(local):
        measured = stats.measure(local, may_read=False)
        reservation, (numbers,) = _to_host([measured.numbers], 0, limit)
        return ValueCopy(reservation, lambda: None, shard, measured._replace(numbers=numbers))
    reservation, (copied,) = _to_host([local], 0, limit)
    return ValueCopy(reservation, lambda: copied, shard)


def _of_object(value: object, limit: int) -> ValueCopy:
    found = _TensorFinder(value)
    reservation, copies = _to_host([_readable(tensor) for tensor in found.tensors.values()], found.bytes, limit)
    try:
        memo = {
            key: dressed(on_host, original.requires_grad, isinstance(original, torch.nn.Parameter))
            for (key, original), on_host in zip(found.tensors.items(), copies, strict=True)
        }
        copied = copy.deepcopy(value, memo)
    except BaseException:
        writer.cancel(reservation)
        raise
    return ValueCopy(reservation, lambda: copied)


def dressed(copied: torch.Tensor, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    """SGLang's files keep these two facts about a tensor."""
    with torch.inference_mode(False):
        if copied.is_inference() or not (requires_grad or is_parameter):
            return copied
        return torch.nn.Parameter(copied, requires_grad) if is_parameter else copied.detach().requires_grad_()


def _to_host(tensors: list[torch.Tensor], other_bytes: int, limit: int) -> _OnHost:
    buffered = [stats.is_dense(tensor) and tensor.numel() > 0 for tensor in tensors]
    needs = []
    for tensor, has_buffer in zip(tensors, buffered, strict=True):
        if has_buffer:
            needs.append((capacity_for(tensor.nbytes, tensor.is_cuda), tensor.is_cuda))
        elif not tensor.is_meta:
            other_bytes += (tensor._values() if tensor.is_sparse else tensor).numel() * tensor.element_size()
    reservation = writer.reserve(needs, other_bytes, limit)
    try:
        buffers = iter(reservation.buffers)
        copies = [_copy(tensor, next(buffers) if has else None) for tensor, has in zip(tensors, buffered, strict=True)]
        return _OnHost(reservation, copies)
    except BaseException:
        writer.cancel(reservation)
        raise


def _copy(tensor: torch.Tensor, buffer: Buffer | None) -> torch.Tensor:
    if buffer is None:
        return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
    buffer.fill(tensor)
    with torch.inference_mode(False):
        return buffer.tensor(tensor.dtype, tensor.shape)


class _ByteCounter:
    bytes = 0

    def write(self, data: Any) -> None:
        self.bytes += memoryview(data).nbytes


class _TensorFinder(pickle.Pickler):
    """Finds an object's tensors and the size of the rest, and fails now if it cannot be saved later."""

    def __init__(self, value: object) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        counter = _ByteCounter()
        super().__init__(counter, pickle.HIGHEST_PROTOCOL)
        self.dump(value)
        self.bytes = counter.bytes

    def persistent_id(self, item: object) -> int | None:
        if not isinstance(item, torch.Tensor):
            return None
        self.tensors[id(item)] = item
        return id(item)
