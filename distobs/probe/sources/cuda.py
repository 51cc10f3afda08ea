"""GPU time and memory. Events are recorded on the stream and read at a later step, never waited for."""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic
from typing import Any

import torch

from distobs.probe.attachment import attachment
from distobs.probe.hooks import model_reading
from distobs.probe.hooks.keep_alive import keep_forever
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.hooks.readback import MAX_PENDING, readback
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.protocol import layout, slots

MAX_TIMED_EVENTS = 4096
TRACKED_OPERATIONS = 512
_STALL_SECONDS = 1.0
# By their keys in `torch.cuda.memory_stats`.
_ALLOCATOR = {
    key: RankMetric(name, text, while_alive=True)
    for key, name, text in (
        ("allocated_bytes.all.current", "cuda_allocated_bytes", "Memory in tensors, by torch's CUDA allocator."),
        ("reserved_bytes.all.current", "cuda_reserved_bytes", "Memory that torch's CUDA allocator holds."),
        ("allocated_bytes.all.peak", "cuda_peak_allocated_bytes", "The most memory in tensors so far."),
        ("num_alloc_retries", "cuda_allocation_retries_total", "Allocations that had to empty the cache first."),
        ("num_ooms", "cuda_out_of_memory_total", "Allocations that failed."),
    )
}


class Cuda(Source):
    """Owns the events of the step being timed and of recent operations. Only `_check_progress` runs outside a hook."""

    name = "cuda"
    records = "Everything that needs a CUDA call"
    needs = HIDING
    metrics = tuple(_ALLOCATOR.values())

    def __init__(self) -> None:
        super().__init__()
        self._timeline: list[tuple[int, Any]] = []
        self._tail: Any = None
        self._operations: deque[tuple[int, Any]] = deque()
        self._device: torch.device | None = None
        self._holds_model = False
        self._capturing = 0
        self._capture_lock = threading.Lock()

    def install(self) -> None:
        if torch.backends.cuda.is_built():
            self.hook()

    def hook(self) -> None:
        """The tests' simulated GPU calls this on a build of torch that has no CUDA."""
        from distobs.probe.sources.collectives.source import collectives

        def beginning(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                self._count_captures(1)
                try:
                    return original(*args, **kwargs)
                except BaseException:
                    self._count_captures(-1)
                    raise

            return call

        def ending(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return original(*args, **kwargs)
                finally:
                    self._count_captures(-1)

            return call

        for graph in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
            wrap(graph, "capture_begin", beginning)
            wrap(graph, "capture_end", ending)
        readback.on = lambda: self.on and not self._capturing
        forwards.on_model.append(self._meet)
        clock.after_step[self._after_step] = None
        collectives.on_device_op = self._before_operation
        attachment.periodic_tasks.append(self._check_progress)

    def after_fork(self) -> None:
        """Destroying an event calls CUDA, which throws in a forked child, and from a destructor."""
        keep_forever((*self._timeline, self._tail, *self._operations, *readback.pending))
        self._capture_lock = threading.Lock()

    @opaque
    def _count_captures(self, change: int) -> None:
        with self._capture_lock:
            self._capturing = max(0, self._capturing + change)
        # The agent must know, as a dump of NCCL's recorder queries events too.
        attachment.publish_identity({"capturing": bool(self._capturing)})

    def _meet(self, module: torch.nn.Module) -> None:
        """A script need not call set_device, and using the current device would then create a context on GPU 0."""
        if self._holds_model:
            return
        with model_reading.unseen():
            devices = [model_reading.device(parameter) for parameter in model_reading.named_parameters(module).values()]
        if device := next((device for device in devices if device.type == "cuda"), None):
            self._holds_model = True
            self._move_to(device)

    def _move_to(self, device: torch.device) -> None:
        """The first operation may mislead: a barrier before set_device has its tensor on GPU 0."""
        if device != self._device:
            self._operations = deque()
            self._device = device
            self._timeline = []
            self._tail = None

    def _usable(self) -> bool:
        if not self.on or self._device is None or self._capturing or not torch.cuda.is_initialized():
            return False
        return not torch.cuda.is_current_stream_capturing()

    def _timed_event(self) -> Any:
        try:
            if self._usable() and len(self._timeline) < MAX_TIMED_EVENTS:
                event = torch.cuda.Event(enable_timing=True)
                event.record(torch.cuda.current_stream(self._device))
                return event
        except Exception as error:
            self.fail(error)
        self._stop_timing()
        return None

    def _stop_timing(self) -> None:
        self._timeline = []
        clock.on_switch = None
        clock.on_tail = None

    def _switch(self, phase: int) -> None:
        event = self._timed_event()
        tail = self._tail
        self._tail = None
        if event is not None:
            if tail and phase != layout.WAIT and self._timeline and self._timeline[-1][0] == layout.BACKWARD:
                self._timeline.append((layout.WAIT, tail))
            self._timeline.append((phase, event))

    def _note_tail(self) -> None:
        self._tail = self._timed_event()

    def _after_step(self) -> None:
        if clock.mark is None and clock.on_switch is None and not readback.pending:
            return
        try:
            timeline = self._timeline
            self._stop_timing()
            if not self._capturing:  # on any stream
                readback.poll()
            if not self._usable():
                return
            if len(timeline) > 1 and len(readback.pending) < MAX_PENDING:
                readback.after(timeline[-1][1], lambda: self._add_times(timeline))
            if clock.mark is not None:
                self._publish_memory()
                clock.on_switch = self._switch
                clock.on_tail = self._note_tail
                self._switch(clock.phase)
        except Exception as error:
            self.fail(error)
            readback.pending.clear()

    @staticmethod
    def _add_times(timeline: list[tuple[int, Any]]) -> None:
        events = [event for _, event in timeline]
        if not all(event.query() for event in events):
            return  # the script switched streams within the step
        for (phase, began), ended in zip(timeline, events[1:], strict=False):
            recorder.cells[layout.DEVICE_PHASE_SECONDS + phase] += max(0.0, began.elapsed_time(ended) / 1000)
        recorder.cells[layout.DEVICE_STEPS] += 1

    def _publish_memory(self) -> None:
        stats = torch.cuda.memory_stats(self._device)
        for key, metric in _ALLOCATOR.items():
            if key in stats:
                metric.set(stats[key])
        about = torch.cuda.get_device_properties(self._device)
        uuid = str(getattr(about, "uuid", ""))
        allocated = stats.get("allocated_bytes.all.current", 0)
        memory = slots.DeviceMemory(uuid=uuid, total=about.total_memory, cuda_allocated_bytes=allocated)
        recorder.publish(slots.DEVICE, memory)

    def _before_operation(self, index: int, device: torch.device) -> None:
        """A hung GPU has issued all that its peers have. Only an event before each operation tells it apart."""
        try:
            if device != self._device:
                if self._holds_model or device.type != "cuda":
                    return
                self._move_to(device)
            if self._usable():
                full = len(self._operations) >= TRACKED_OPERATIONS
                event = self._operations.popleft()[1] if full else torch.cuda.Event()
                event.record(torch.cuda.current_stream(device))
                self._operations.append((index, event))
        except Exception as error:
            self.fail(error)

    def _check_progress(self) -> None:
        """On the heartbeat thread, and only while the training thread stands still."""
        cells = recorder.cells
        if not self.on or not self._operations or monotonic() - cells[layout.PROGRESS_AT] < _STALL_SECONDS:
            return
        with self._capture_lock:  # a query from any thread would invalidate a capture
            if self._capturing:
                return
            newest = cells[layout.HEAD]
            operations = list(self._operations)
            first = next((index for index, event in operations if not event.query()), None)
        if len(operations) < TRACKED_OPERATIONS or first != operations[0][0]:
            # Captured operations, and those of other devices, have no event. They must not look unreached.
            cells[layout.DEVICE_REACHED] = newest if first is None else first - 1
            cells[layout.DEVICE_CHECKED_AT] = monotonic()


cuda = Cuda()
