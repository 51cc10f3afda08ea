"""The hooks that need a GPU. Events are recorded on its streams and read later, never waited for."""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any

import torch

from distobs.probe.attachment import attachment
from distobs.probe.hooks import device, hidden_threads, model_reading
from distobs.probe.hooks.keep_alive import keep_forever
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.hooks.readback import readback
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm import call_sites
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.cuda.progress import GpuProgress
from distobs.probe.sources.cuda.running_dumps import let_dump_end
from distobs.probe.sources.cuda.target import target
from distobs.probe.sources.cuda.timing import StepTiming
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.protocol import layout, slots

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
    """Owns the hooks on graphs, and a hidden thread that looks at the GPU: a CUDA call may block it for good."""

    name = "cuda"
    records = "Everything that needs a CUDA call"
    needs = HIDING
    metrics = tuple(_ALLOCATOR.values())

    def __init__(self) -> None:
        super().__init__()
        self.timing = StepTiming(self)
        self.progress = GpuProgress()
        self._holds_model = False
        self._identity: device.Identity | None = None
        self._published: tuple[torch.device | None, str] = (None, "")  # whose identity, and in which of our files
        self._is_watched = False
        self._capture_lock = threading.Lock()

    def install(self) -> None:
        if device.runtime.is_built():
            self.hook()

    def hook(self) -> None:
        """The tests' simulated GPU calls this on a build of torch that has no CUDA."""
        from distobs.probe.sources.collectives.operations import operations

        def beginning(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                before = target.captures
                try:
                    self._count_captures(1)
                    return original(*args, **kwargs)
                except BaseException:
                    if target.captures > before:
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

        def replaying(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self._after_replay()
                return result

            return call

        for graph in device.runtime.graph_types():
            wrap(graph, "capture_begin", beginning)
            # From torch 2.14 on, `capture_end` has two halves, which a script may call by themselves.
            wrap(graph, "capture_end_pre" if hasattr(graph, "capture_end_pre") else "capture_end", ending)
            wrap(graph, "replay", replaying)
        self.timing.install()
        # Freeing a pinned copy records an event. After a CUDA error that throws in a destructor, which aborts.
        keep_forever(readback.pending)
        readback.on = lambda: self.on and not target.captures
        forwards.on_model.append(self._meet)
        clock.after_step[self._after_step] = None
        operations.on_device_op = self._before_operation
        attachment.periodic_tasks.append(self._start_watching)

    def after_fork(self) -> None:
        """Destroying one of torch's events calls the GPU's runtime, which throws in a forked child's destructor."""
        keep_forever((*self.timing.events(), *self.progress.events()))
        self._capture_lock = threading.Lock()
        self._is_watched = False

    def fail(self, error: BaseException) -> None:
        """A failed GPU is evidence, and no fault of this source. The script meets the error in its own next call."""
        if device.runtime.is_failure_of_gpu(error):
            self.on = False
            self.failed = True
            self.progress.note_error(call_sites.message(error))
        else:
            super().fail(error)

    @opaque
    def _count_captures(self, change: int) -> None:
        with self._capture_lock:
            target.captures = max(0, target.captures + change)
        # The agent must know, as a dump of NCCL's recorder queries events too.
        attachment.publish_identity({"capturing": bool(target.captures)})
        if change > 0:
            let_dump_end()

    def _meet(self, module: torch.nn.Module) -> None:
        """A script need not call set_device, and using the current device would then create a context on GPU 0."""
        if self._holds_model:
            return
        with model_reading.unseen():
            devices = list(map(device.runtime.device_of, model_reading.named_parameters(module).values()))
        if gpu := next((each for each in devices if each.type == "cuda"), None):
            self._holds_model = True
            self._move_to(gpu)

    def _move_to(self, gpu: torch.device) -> None:
        """The first operation may mislead: a barrier before set_device has its tensor on GPU 0."""
        if gpu != target.device:
            self.progress.forget()
            self.timing.forget()
            target.device = gpu

    def _before_operation(self, index: int, gpu: torch.device, synchronous: bool) -> Any:
        try:
            if gpu != target.device:
                if self._holds_model or gpu.type != "cuda":
                    return None
                self._move_to(gpu)
            if self.on and (stream := target.stream()) is not None:
                self.progress.add_event(index, stream)
                return self.timing.before_operation(synchronous)
        except Exception as error:
            self.fail(error)
        return None

    @opaque
    def _after_replay(self) -> None:
        """A server may run nothing but graphs, so a replay counts as progress."""
        try:
            if self.on and (stream := target.stream()) is not None:
                if threading.get_ident() == clock.thread:
                    recorder.cells[layout.PROGRESS_AT] = monotonic()
                self.progress.add_event(int(recorder.cells[layout.HEAD]) + 1, stream)
        except Exception as error:
            self.fail(error)

    def _after_step(self) -> None:
        if target.device is None and not readback.pending:
            return
        try:
            if self.on and not target.captures:  # on any stream
                readback.poll()
            self.timing.end_step()
            if self.on and (stream := target.stream()) is not None:
                self.progress.add_event(int(recorder.cells[layout.HEAD]) + 1, stream)
                if clock.mark is not None:
                    self._publish_memory()
                    self.timing.begin_step()
        except Exception as error:
            self.fail(error)

    def _publish_memory(self) -> None:
        stats = device.runtime.memory_stats(target.device) if target.device else {}
        for key, metric in _ALLOCATOR.items():
            if key in stats:
                metric.set(stats[key])
        self._publish_device(stats.get("allocated_bytes.all.current", 0))

    def _publish_device(self, allocated: int) -> None:
        if about := self._identity:
            memory = slots.DeviceMemory(uuid=about.uuid, total=about.total_memory, cuda_allocated_bytes=allocated)
            if about.name:
                memory["name"] = about.name[:100]
            recorder.publish(slots.DEVICE, memory)

    def _start_watching(self) -> None:
        """On the heartbeat thread, which must itself make no CUDA call. A job that uses no GPU gets no thread."""
        if self.on and not self._is_watched and device.runtime.is_initialized():
            self._is_watched = True
            hidden_threads.repeat_hidden(hidden_threads.Bell(device.runtime.poll_seconds).wait, self._device_beat)

    def _device_beat(self, _: bool) -> bool:
        if not self.on or recorder.cells[layout.EXITING]:
            self._is_watched = False
            return False
        try:
            if target.device is None and (gpu := device.runtime.only_device_in_use()):
                target.device = target.device or gpu  # the training thread may have learnt better meanwhile
            gpu = target.device
            if gpu is not None and self._published != (gpu, attachment.file_stem):
                self._published = (gpu, attachment.file_stem)
                self._identity = device.runtime.identity(gpu)
                self._publish_device(0)
            if gpu is not None:
                self.progress.look()
        except Exception as error:
            if not recorder.cells[layout.EXITING]:
                self.fail(error)
        return True


cuda = Cuda()
