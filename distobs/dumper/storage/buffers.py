"""Memory that holds values between the call and the write. It is reused, since fresh pages cost more than the copy."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import time

import torch

_SMALLEST = 256
_MAPPED_FROM = 1 << 16
_HUGE_FROM = 4 << 20
_POLL_SECONDS = 0.001


def capacity_for(size: int, pinned: bool) -> int:
    """Few distinct sizes, so that shapes which vary still find a buffer. torch pins powers of two anyway."""
    if size <= _SMALLEST:
        return _SMALLEST
    unit = 1 << ((size - 1).bit_length() - (0 if pinned else 4))
    return -(-size // unit) * unit


class Buffer:
    """Host memory for one value. The caller's thread fills it, and then the writer's reads it."""

    pinned = False

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._memory = ctypes.create_string_buffer(capacity) if capacity < _MAPPED_FROM else _mapped(capacity)
        self.address = ctypes.addressof(self._memory)

    def tensor(self, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        """Its storage is no larger than the value, which is all that `torch.save` then writes."""
        return torch.frombuffer(self._memory, dtype=dtype, count=shape.numel()).view(shape)

    def fill(self, source: torch.Tensor) -> None:
        self.tensor(source.dtype, source.shape).copy_(source)

    def wait(self) -> None:
        """Until the value has arrived."""


class PinnedBuffer(Buffer):
    """Filled in the order of the caller's CUDA stream, and followed by one byte that says so.

    A byte and not an event: asking CUDA about an event from the writer's thread would break a graph capture that
    the script has begun in the meantime. For the same reason only the script's threads free these.
    """

    pinned = True

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        with torch.inference_mode(False):
            self._bytes = _pinned(capacity)
            self._flag = _pinned(1)
        self.address = self._bytes.data_ptr()
        self._memory = (ctypes.c_char * capacity).from_address(self.address)
        self._arrived = ctypes.c_bool.from_address(self._flag.data_ptr())

    def fill(self, source: torch.Tensor) -> None:
        self._arrived.value = False
        source = source.resolve_conj().resolve_neg()  # torch would do so on the host, before the values are there
        self._bytes[: source.nbytes].view(source.dtype).view(source.shape).copy_(source, non_blocking=True)
        self._flag.copy_(torch.ones(1, dtype=torch.uint8, device=source.device), non_blocking=True)

    def wait(self) -> None:
        while not self._arrived.value:
            time.sleep(_POLL_SECONDS)


def _mapped(size: int) -> ctypes.Array[ctypes.c_char]:
    """Giving up a mapping returns it to the system. One call for all pages is cheaper than their faults."""
    populate = getattr(mmap, "MAP_POPULATE", 0) if size < _HUGE_FROM else 0
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | populate)
    if not populate:
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return (ctypes.c_char * size).from_buffer(mapping)


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Pool:
    """The buffers that are not in use. The writer's lock guards it."""

    def __init__(self) -> None:
        self.bytes = 0
        self._idle: dict[tuple[int, bool], list[Buffer]] = {}

    def take(self, capacity: int, pinned: bool) -> Buffer | None:
        idle = self._idle.get((capacity, pinned))
        if not idle:
            return None
        self.bytes -= capacity
        return idle.pop()

    def give(self, buffer: Buffer) -> None:
        self.bytes += buffer.capacity
        self._idle.setdefault((buffer.capacity, buffer.pinned), []).append(buffer)

    def shrink(self, to: int, pinned_too: bool) -> None:
        for (capacity, pinned), idle in self._idle.items():
            while idle and self.bytes > to and (pinned_too or not pinned):
                self.take(capacity, pinned)
