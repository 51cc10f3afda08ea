"""Every collective, send and receive, with its call site, written down before it is issued.

A kernel on each `c10d::*` operator sees Python's calls, DDP's, FSDP's and compiled ones alike.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic, thread_time
from typing import Any

import torch
import torch.distributed as dist

from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts, model_reading, passive
from distobs.probe.hooks.keep_alive import keep_forever
from distobs.probe.hooks.model_reading import PLAIN_TENSORS, dtype, in_function_mode, is_cpu, is_meta, shape, unseen
from distobs.probe.hooks.patching import opaque
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.calls import LONGEST_KEY, KnownCalls
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.collectives.kernels import Noted, make_kernel
from distobs.probe.sources.collectives.tensor_kinds import NO_TENSOR, TensorKinds, count_elements
from distobs.probe.sources.collectives.waits import UNKNOWN, waits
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

_CHECKSUM_MODULUS = (1 << 45) - 55
# The dispatcher's calls into Python and back, and the wait's hook, cannot be timed from inside. They cost about this
# many times what can be, the stack's walk apart; `benchmarks/overhead.py` checks it.
_UNSEEN_COST = 3.0

# operator: (our name, the argument that it sends, the one whose size all ranks must agree on)
_OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 1),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 1),
    "gather_into_tensor_": ("gather", 1, 1),
    "scatter_": ("scatter", 0, 0),
    "alltoall_": ("all_to_all", 1, None),
    "alltoall_base_": ("all_to_all", 1, None),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("barrier", None, None),
    "send": ("send", 0, 0),
    "recv_": ("recv", 0, 0),
    "recv_any_source_": ("recv", 0, 0),
}


def _position_of(names: list[str], *choices: str) -> int | None:
    return next((names.index(name) for name in choices if name in names), None)


def _is_weight(tensor: torch.Tensor) -> bool:
    """One of the parameters, or all of them in one flat buffer."""
    plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
    return plain and (tensor.data_ptr() in channels.weights or tensor.numel() == channels.weight_count)


def _note_functional_wait(args: tuple[Any, ...]) -> Noted | None:
    with unseen():
        return None if is_meta(args[0]) or torch.compiler.is_compiling() else (UNKNOWN, True, None)


class Collectives(Source):
    """Owns the kernels, which run on any thread that issues, and the call sites and kinds of tensor that they met."""

    name = "collectives"
    records = "Collectives, sends, receives and the waits for them"
    needs = (
        *HIDING,
        "_C._DispatchOperatorHandle.redispatch_boxed",
        "_C._current_graph_task_id",
        "_C._dispatch_keyset_full_after",
        "_C._is_torch_function_mode_enabled",
        "_subclasses.FakeTensor",
        "distributed.distributed_c10d._world",
        "distributed.ProcessGroup.unbox",
        "ops._c10d_functional.wait_tensor.default._handle",
    )

    def __init__(self) -> None:
        super().__init__()
        self.on_device_op: Callable[[int, torch.device], None] | None = None
        self.light = False  # call sites are no longer recorded
        self.metering = False
        self.metered_seconds = 0.0
        self.metered_calls = 0
        self._other_threads_issue = False
        self._calls = KnownCalls()
        self._tensor_kinds = TensorKinds()

    def install(self) -> None:
        if not dist.is_available():
            return
        self._library = torch.library.Library("c10d", "IMPL")
        for name, description in _OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                kernel = self._make_kernel(getattr(torch.ops.c10d, name).default, *description)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
        clock.on_mark.append(channels.add_counts)
        waits.install(self)
        self._functional = torch.library.Library("_c10d_functional", "IMPL")
        kernel = make_kernel(self, torch.ops._c10d_functional.wait_tensor.default, _note_functional_wait)
        self._functional.impl("wait_tensor", kernel, "BackendSelect", with_keyset=True)

    def lighten(self, why: str) -> None:
        self.light = True
        attachment.warn("light", why)

    def leave(self, why: str) -> None:
        self.on = False
        self.failed = True
        attachment.warn("collectives off", why)
        attachment.failures[self.name] = ""
        attachment.publish_identity()
        # torch does not guard its kernels against removal, so no thread may be in one or about to enter.
        # Without `get_kernel` a removed one cannot be kept alive, so there they stay, switched off.
        if not self._other_threads_issue and hasattr(torch.library, "get_kernel"):
            waits.before_issue = self._remove_kernels
            clock.after_step[self._remove_kernels] = None

    @opaque
    def _remove_kernels(self) -> None:
        if get_ident() == clock.thread and not clock.in_backward and torch._C._current_graph_task_id() == -1:
            waits.before_issue = None
            clock.after_step.pop(self._remove_kernels, None)
            with interrupts.suppress(Exception):
                # A thread's first collective may be in a kernel already, waiting for the GIL.
                names = [name for name in _OPERATORS if hasattr(torch.ops.c10d, name)]
                keep_forever([torch.library.get_kernel(f"c10d::{name}", "BackendSelect") for name in names])
                self._library._destroy()

    def _make_kernel(self, operator: Any, op: str, sent_at: int | None, agreed_at: int | None) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]
        group_at = names.index("process_group")
        peer_at = _position_of(names, "root_rank", "dst", "src")
        tag_at = _position_of(names, "tag")
        async_at = _position_of(names, "async_op")
        blocks = "wait_all_ranks" in names
        number = COLLECTIVES.index(op)
        unbox = dist.ProcessGroup.unbox
        calls = self._calls
        kinds = self._tensor_kinds

        def record(args: tuple[Any, ...], hidden: bool = False) -> Noted | None:
            """The measured hot path, so it is long, returns plain tuples, and stores a value twice in a line."""
            tensor = sent = args[sent_at or 0]
            while type(tensor) is list and tensor:
                tensor = tensor[0]
            if not hidden and (type(tensor) not in PLAIN_TENSORS or in_function_mode()):
                with unseen():
                    return record(args, True)
            if type(tensor) is list:
                return None
            on_host = is_cpu(tensor)
            if not on_host and is_meta(tensor):
                return None
            if type(tensor) not in PLAIN_TENSORS and passive.is_a(tensor, torch._subclasses.FakeTensor):
                return None

            own_thread = get_ident() == clock.thread
            began = thread_time() if self.metering else 0.0
            depth = 2 if hidden else 1
            frame = None if self.light else sys._getframe(depth).f_back
            in_backward = clock.in_backward and (own_thread or torch._C._current_graph_task_id() != -1)
            if frame is None and in_backward and not self.light:
                frame = sys._current_frames().get(clock.thread or 0)  # autograd's threads have no Python stack
            group = unbox(args[group_at])
            peer = None if peer_at is None else args[peer_at]
            tag = 0 if tag_at is None or not on_host else args[tag_at]  # NCCL ignores tags
            place = [number, group.group_name, channels.generation, peer, tag]
            walked = frame
            while walked is not None and len(place) < LONGEST_KEY:
                place.append(id(walked.f_code))
                place.append(walked.f_lasti)
                walked = walked.f_back
            key = tuple(place)
            call = calls.by_key.get(key) or calls.add(key, op, group, frame)
            located = thread_time() if began else 0.0

            if sent_at is None:
                kind = NO_TENSOR
                elements = -1
            else:
                alone = sent is tensor or (len(sent) == 1 and sent[0] is tensor)
                known = kinds.by_key.get((shape(tensor), dtype(tensor))) if alone else None
                kind = known or kinds.of(tensor, sent)
                elements = kind.elements if agreed_at == sent_at else count_elements(args, agreed_at)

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
            waits.latest.issued = issued = (call.number, seq, number)
            earlier = channel.checksum
            checksum = (earlier * 31 + call.checksum_term + kind.checksum_term + elements) % _CHECKSUM_MODULUS
            channel.checksum = checksum
            flags = clock.flags if on_host else clock.flags | ON_DEVICE
            if own_thread or in_backward:
                cells[PROGRESS_AT] = now
            else:
                flags |= BACKGROUND
                self._other_threads_issue = True
            try:
                pack_event(
                    recorder.memory, RING_AT + index % RING_EVENTS * EVENT_SIZE,
                    now, elements, OP_EVENT, call.number, kind.number, clock.steps, clock.batch, flags, seq, index,
                )  # fmt: skip
            finally:
                cells[channel.cell] = seq
                cells[channel.cell + 1] = checksum
                cells[OP_COUNTS + number] += 1
                cells[OP_BYTES + number] += kind.size
            synchronous = async_at is not None and len(args) > async_at and not args[async_at]
            if in_backward and not synchronous:
                clock.tail_at = now
                clock.tail_op = number
                if clock.on_tail is not None:
                    clock.on_tail()
            if flags & ON_DEVICE and self.on_device_op is not None:
                before = thread_time() if began else 0.0
                self.on_device_op(index, model_reading.device(tensor))
                if before:  # recording an event has no unseen part
                    self.metered_seconds -= _UNSEEN_COST * (thread_time() - before)
            if began:
                self.metered_seconds += located - began + (1 + _UNSEEN_COST) * (thread_time() - located)
                self.metered_calls += 1

            # On a device a synchronous call returns no Work: the call itself is all that can be timed.
            # A channel's first call may block as well, to make its communicator, before NCCL's recorder hears of it.
            blocks_on_device = not on_host and (synchronous or seq == 1)
            waits_in_call = blocks or blocks_on_device
            return issued, waits_in_call, (channel, earlier)

        def take_back(noted: Noted, error: Exception) -> None:
            """If the back end refused its arguments, nothing was issued, and the script may go on."""
            if blocks or passive.is_a(error, dist.DistError) or "gloo/transport" in call_sites.message(error):
                return
            (_, seq, _), _, (channel, earlier) = noted
            channel.issued = seq - 1
            channel.checksum = earlier
            recorder.cells[channel.cell] = seq - 1
            recorder.cells[channel.cell + 1] = earlier

        return make_kernel(self, operator, record, take_back)


collectives = Collectives()
