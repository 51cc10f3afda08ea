"""All that the probe asks of a GPU. The tests' simulated GPU stands in for `runtime`, and for nothing else."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch

from distobs.probe.hooks import model_reading
from distobs.probe.hooks.cuda_driver import Driver, DriverEvent, RawStream, StickyError


class Identity(NamedTuple):
    uuid: str
    total_memory: int
    name: str = ""


class Runtime:
    """By torch's own calls, as under ROCm. Any thread may use it. Always reach it as `device.runtime`."""

    poll_seconds = 0.5  # between two looks at the GPU from the probe's own thread
    is_cpu = staticmethod(model_reading.is_cpu)
    device_of = staticmethod(model_reading.device)

    def is_built(self) -> bool:
        return bool(torch.backends.cuda.is_built())

    def is_initialized(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def is_capturing(self) -> bool:
        """Whether this thread's stream records a graph. It makes no context."""
        return torch.cuda.is_current_stream_capturing()

    def graph_types(self) -> list[Any]:
        """The classes that have `capture_begin`, `capture_end` and `replay`."""
        return list(filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]))

    def stream_type(self) -> Any:
        """The class that has `wait_event`."""
        return torch.cuda.Stream

    def nccl_version(self) -> str | None:
        return ".".join(map(str, torch.cuda.nccl.version())) if hasattr(torch._C, "_nccl_version") else None

    def has_two_back_ends(self, group: Any) -> bool:
        """As under `cpu:gloo,cuda:nccl`, where each numbers its operations by itself."""
        kinds = group._device_types
        return len({group._get_backend(kind).name() for kind in kinds}) > 1

    def only_device_in_use(self) -> torch.device | None:
        """The GPU on which the process has a context, if there is just one."""
        indexes = self._devices_in_use()
        return torch.device("cuda", indexes[0]) if len(indexes) == 1 else None

    def _devices_in_use(self) -> list[int]:
        return list(filter(vars(torch._C)["_cuda_hasPrimaryContext"], range(torch.cuda.device_count())))

    def is_failure_of_gpu(self, error: BaseException) -> bool:
        """Whether a call of ours raised this because the GPU has failed, and not through a fault of its own."""
        return type(error) is StickyError

    def identity(self, device: torch.device) -> Identity:
        about = torch.cuda.get_device_properties(device)
        return Identity(str(getattr(about, "uuid", "")), about.total_memory, str(getattr(about, "name", "")))

    def memory_stats(self, device: torch.device) -> dict[str, Any]:
        return torch.cuda.memory_stats(device)

    def current_stream(self, device: torch.device) -> Any:
        """This thread's; for a device without an index, on the current one. Two results for one stream are equal."""
        return torch.cuda.current_stream(device)

    def as_own_stream(self, stream: Any) -> Any:
        """One of the script's streams, in the form that `current_stream` gives."""
        return stream

    def default_stream(self, device: torch.device) -> Any:
        """None while it may not be used. No graph is ever captured on it, so any thread may ask about it."""
        return torch.cuda.default_stream(device)

    def is_drained(self, stream: Any) -> bool:
        return bool(stream.query())

    def allow_queries_during_captures(self) -> None:
        """For the calling thread, whose queries would otherwise invalidate another thread's capture."""

    def new_event(self, timed: bool = False) -> Any:
        """It has `record(stream)`, and stays with the GPU of its first stream. Only the two methods below read it."""
        return torch.cuda.Event(enable_timing=timed)

    def has_reached(self, event: Any) -> bool:
        return bool(event.query())

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Both must be timed, and reached."""
        return float(earlier.elapsed_time(later)) / 1000


class DriverRuntime(Runtime):
    """CUDA, with no call that can block while it holds the GIL."""

    # Well within the 0.1 s in which torch's watchdog aborts the process after a CUDA error.
    poll_seconds = 0.025

    @cached_property
    def _driver(self) -> Driver:
        """First used once torch has loaded the library."""
        return Driver()

    def is_capturing(self) -> bool:
        if not torch.cuda.is_initialized():
            return False
        stream = _current_stream(torch.cuda.current_device())
        return stream.handle != 0 and self._driver.is_capturing(stream)

    def _devices_in_use(self) -> list[int]:
        return self._driver.devices_in_use()

    def current_stream(self, device: torch.device) -> RawStream:
        return _current_stream(torch.cuda.current_device() if device.index is None else device.index)

    def as_own_stream(self, stream: Any) -> RawStream:
        return RawStream(stream.device_index, stream.cuda_stream)

    def default_stream(self, device: torch.device) -> RawStream | None:
        stream = RawStream(device.index, 0)
        return None if self._driver.is_capturing(stream) else stream

    def is_drained(self, stream: RawStream) -> bool:
        return self._driver.is_drained(stream)

    def allow_queries_during_captures(self) -> None:
        self._driver.allow_queries_during_captures()

    def new_event(self, timed: bool = False) -> DriverEvent:
        return DriverEvent(self._driver, timed)


def _current_stream(index: int) -> RawStream:
    return RawStream(index, torch._C._cuda_getCurrentRawStream(index))


runtime = DriverRuntime() if torch.version.cuda else Runtime()
