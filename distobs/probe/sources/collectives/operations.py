"""Writes an operation down before it is issued, whichever hook has seen it."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import monotonic, thread_time
from typing import Any, Protocol

import torch
import torch.distributed as dist

from distobs.probe.hooks import device, hidden_threads, passive
from distobs.probe.hooks.model_reading import PLAIN_TENSORS, in_function_mode, is_meta, unseen
from distobs.probe.hooks.patching import opaque
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.collectives.calls import CallKey, KnownCall, KnownCalls
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.collectives.sites import NO_STACK, Site, Sites
from distobs.probe.sources.collectives.splits import splits
from distobs.probe.sources.collectives.tensor_kinds import NO_TENSOR, TensorKinds, count_elements
from distobs.probe.sources.collectives.waits import Issued, latest, waits
from distobs.probe.sources.cuda.target import target
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import (
    BACKGROUND,
    COLLECTIVES,
    HEAD,
    ON_DEVICE,
    OP_BYTES,
    OP_COUNTS,
    OP_EVENT,
    PROGRESS_AT,
    RING_AT,
    RING_EVENTS,
)

# Told of the event's index, the device, and whether the operation is synchronous.
# It may return a function, to be called once the operation has been issued.
DeviceWatcher = Callable[[int, torch.device, bool], Callable[[], None] | None]

_CHECKSUM_MODULUS = float((1 << 45) - 55)  # floats are exact at this size, and cheaper than Python's large integers
_BARRIER = COLLECTIVES.index("barrier")
_Tensor = torch.Tensor


class CallOptions(Protocol):
    """Read only where it matters, as torch's own object makes that a call into C++."""

    @property
    def async_op(self) -> bool: ...


class Operations:
    """Owns the calls and the kinds of tensor met so far. It runs on any thread that issues an operation."""

    def __init__(self) -> None:
        self.on_device_op: DeviceWatcher | None = None  # called before each operation on a device
        # While `metering` is set, these add up.
        self.metering = False
        self.metered_calls = 0
        self.metered_seconds = 0.0
        self.metered_device_seconds = 0.0  # in `on_device_op`, and not among the others
        self._calls = KnownCalls()
        self._tensor_kinds = TensorKinds()
        self._training_threads_sites = Sites(skips=False)

    def record(
        self,
        site: Site,
        number: int,
        group: Any,
        group_name: str,
        sent: list[Any],
        agreed: list[Any] | None,
        peer: int | None,
        tag: int,
        options: CallOptions,
        hidden: bool = False,
    ) -> None:
        """`number` is its place in `COLLECTIVES`. All ranks must agree on the size of the tensors in `agreed`.

        The measured hot path, so it is long, makes plain tuples, and stores a value twice in a line.
        """
        tensor = sent[0]
        if hidden:
            if passive.is_a(tensor, torch._subclasses.FakeTensor):
                return
        elif type(tensor) not in PLAIN_TENSORS or in_function_mode():
            with unseen():
                self.record(site, number, group, group_name, sent, agreed, peer, tag, options, True)
                return
        on_host = device.runtime.is_cpu(tensor)
        flags = clock.flags
        if not on_host:
            # What a graph captures runs only when that is replayed, and ranks capture at different times.
            if is_meta(tensor) or (target.captures and device.runtime.is_capturing()):
                return
            tag = 0  # NCCL ignores tags
            flags |= ON_DEVICE

        began = thread_time() if self.metering else 0.0
        own_thread = get_ident() == clock.thread or clock.may_take_over()
        in_backward = clock.in_backward and (own_thread or torch._C._current_graph_task_id() != -1)
        key = (site, number, group_name, channels.generation, peer, tag, on_host, latest.reduction)
        if in_backward and site is NO_STACK:
            call = self._training_threads_call(key, group)
        else:
            call = self._calls.by_key.get(key) or self._calls.add(key, group)

        if number == _BARRIER:
            kind = NO_TENSOR
            elements = -1
        else:
            kinds = self._tensor_kinds
            alone = len(sent) == 1 and type(tensor) is _Tensor
            kind = (alone and kinds.by_key.get((tensor.shape, tensor.dtype))) or kinds.of(sent)
            elements = kind.elements if agreed is sent else count_elements(agreed)

        if call.weight_checks_left:
            call.weight_checks_left -= 1
            if not in_backward and _is_weight(tensor):
                channels.reduces_weights = True

        channel = call.channel
        cells = recorder.cells
        now = monotonic()
        index = cells[HEAD] = next(event_indexes)  # Recorder.event, written out as in Clock.switch
        # From here to the event there is no call, so a signal handler's exception leaves it counted or not.
        channel.issued = seq = channel.issued + 1
        earlier = channel.checksum
        latest.issued = issued = (call.number, seq, number, channel, earlier)
        checksum = (earlier * 31.0 + (call.checksum_term + kind.checksum_term + elements)) % _CHECKSUM_MODULUS
        channel.checksum = checksum
        if own_thread or in_backward:
            cells[PROGRESS_AT] = now
        else:
            flags |= BACKGROUND
            channel.in_background = True
        try:
            pack_event(
                recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE,
                now, elements, OP_EVENT, call.number, kind.number, clock.steps, clock.batch, flags, seq, index,
            )  # fmt: skip
        finally:
            cells[channel.cell] = seq
            cells[channel.cell + 1] = checksum
            cells[OP_COUNTS + number] += 1.0
            cells[OP_BYTES + number] += kind.size
        if in_backward and options.async_op:
            clock.tail_at = now
            clock.tail_op = number
            if clock.on_tail is not None:
                clock.on_tail()
        if clock.before_operation is not None and (own_thread or in_backward):
            clock.before_operation(number, tensor)
        if began:
            self.metered_seconds += thread_time() - began
            self.metered_calls += 1
        if not on_host:
            self._launch(issued, index, tensor, not options.async_op)

    def _training_threads_call(self, key: CallKey, group: Any) -> KnownCall:
        """Where C++ issues on autograd's thread, the line is the one at which the training thread waits for that."""
        if frame := hidden_threads.current_frames().get(clock.thread or 0):
            key = (self._training_threads_sites.find(frame), *key[1:])
        return self._calls.by_key.get(key) or self._calls.add(key, group, frame)

    def _launch(self, issued: Issued, index: int, tensor: Any, synchronous: bool) -> None:
        """Any call may block, since NCCL connects inside it. A synchronous one has no Work, so it is itself timed."""
        when_issued = None
        if self.on_device_op is not None:
            began = thread_time() if self.metering else 0.0
            when_issued = self.on_device_op(index, device.runtime.device_of(tensor), synchronous)
            if began:
                self.metered_device_seconds += thread_time() - began
        waits.enter_call(issued, synchronous, when_issued)


def _is_weight(tensor: torch.Tensor) -> bool:
    """One of the parameters, or all of them in one flat buffer."""
    plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
    return plain and (tensor.data_ptr() in channels.weights or tensor.numel() == channels.weight_count)


@opaque
def take_back(error: BaseException) -> None:
    """This thread's latest operation has raised. If its arguments were refused, it was not issued, and may be again."""
    if passive.is_a(error, dist.DistError) or "gloo/transport" in call_sites.message(error):
        return
    _, seq, _, channel, earlier = latest.issued
    if channel is not None:
        channel.issued = seq - 1
        channel.checksum = earlier
        splits.take_back(channel, seq)
        recorder.cells[channel.cell] = seq - 1
        recorder.cells[channel.cell + 1] = earlier


operations = Operations()
