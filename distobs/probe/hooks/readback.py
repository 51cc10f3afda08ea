"""Reads a few numbers from a tensor without ever waiting for its device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from distobs.probe.hooks import device, passive, torch_requirements
from distobs.probe.hooks.keep_alive import keep_forever
from distobs.probe.hooks.model_reading import PLAIN_TENSORS, unseen

MAX_PENDING = 64
_dispatch_modes = torch_requirements.find("_C._len_torch_dispatch_stack")
_is_profiled = torch_requirements.find("_C._autograd._profiler_enabled")


def unwatched() -> bool:
    """No dispatch mode or profiler would see a tensor being read."""
    return not _dispatch_modes() and not _is_profiled()


def readable(value: Any) -> torch.Tensor | None:
    """The plain, local tensor behind `value`, if no dispatch mode or profiler would see it being read.

    Call it, and read the tensor, under `model_reading.unseen()`.
    """
    if type(value) not in PLAIN_TENSORS:
        value = passive.stored(value, "_local_tensor")
        if type(value) not in PLAIN_TENSORS:
            return None
    if not value.is_floating_point() or value.layout != torch.strided or _dispatch_modes() or _is_profiled():
        return None
    if value.is_cpu or (value.is_cuda and readback.on() and not device.runtime.is_capturing()):
        return value  # type: ignore[no-any-return]
    return None


class Readback:
    """Owns the copies that are on their way from the device. The training thread polls them at a step's end."""

    def __init__(self) -> None:
        self.on: Callable[[], bool] = lambda: False  # the cuda source polls, so without it nothing is read there
        self.pending: deque[tuple[Any, Callable[[], None]]] = deque()

    def read(self, tensor: torch.Tensor, then: Callable[[Any], None]) -> None:
        """Give `tensor.tolist()` to `then`: now for a CPU tensor, else at a later step, or never if the GPU lags."""
        if tensor.is_cpu:
            then(tensor.tolist())
        elif len(self.pending) < MAX_PENDING:
            copy = tensor.detach().to("cpu", non_blocking=True)  # lands in pinned memory
            try:
                done = device.runtime.new_event()
                done.record(device.runtime.current_stream(tensor.device))
            except Exception:
                keep_forever(copy)  # after a CUDA error, freeing it would abort the process
                raise
            self.after(done, lambda: then(copy.tolist()))

    def read_all(self, tensors: list[torch.Tensor | None], then: Callable[..., None]) -> None:
        """As `read`, with one argument for each once all have come. None stays None."""
        values: list[Any] = [None] * len(tensors)
        awaited = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
        missing = set(awaited)

        def keep(place: int, value: Any) -> None:
            values[place] = value
            missing.remove(place)
            if not missing:
                then(*values)

        if not awaited:
            then(*values)
        for place, tensor in awaited.items():
            self.read(tensor, partial(keep, place))

    def after(self, event: Any, then: Callable[[], None]) -> None:
        self.pending.append((event, then))

    def poll(self) -> None:
        while self.pending and not device.runtime.is_capturing() and device.runtime.has_reached(self.pending[0][0]):
            with unseen():
                self.pending.popleft()[1]()


readback = Readback()
