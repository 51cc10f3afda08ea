"""Wrappers on the methods by which Python issues operations and waits for them.

They know which operation each Work stands for, and hear of a call that raises, as a group's hooks do not. They also
see the reduction, which neither those hooks nor the kernels of older releases can read.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from threading import get_ident
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from distobs.probe.hooks import interrupts, torch_requirements
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.operations import take_back
from distobs.probe.sources.collectives.waits import UNKNOWN, Issued, latest, waits
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import WAIT

_MOST_WORKS = 4096
_RETURN_WORK = (
    "allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "broadcast", "reduce", "gather", "scatter",
    "alltoall", "alltoall_base", "all_to_all_single", "barrier", "send", "recv", "recv_anysource",
    "gather_single", "gather_into_tensor", "allgather_into_tensor_coalesced", "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced",
)  # fmt: skip
_OPTIONS_WITH_REDUCTION = ("AllreduceOptions", "AllreduceCoalescedOptions", "ReduceOptions", "ReduceScatterOptions")
_tracing = torch.compiler.is_dynamo_compiling
_works: dict[int, Issued] = {}  # by id, because holding a Work would keep its tensors alive


def is_one(code: CodeType | None) -> bool:
    """Whether it is that of the wrapper around a method that issues an operation."""
    return code is not None and code.co_filename == __file__ and code.co_name in _RETURN_WORK


@opaque
def _failed(error: BaseException, earlier: Issued) -> None:
    waits.leave_call()
    if latest.issued is not earlier and not interrupts.is_interruption(error):
        take_back(error)


def install(source: Source, hooked: Container[int] = (), meet: Callable[[Any], None] | None = None) -> None:
    """`meet` is told of a group whose id is not in `hooked`, before each of its operations."""
    plain_work = dist.Work
    with_reduction = frozenset(
        torch_requirements.find(f"_C._distributed_c10d.{name}") for name in _OPTIONS_WITH_REDUCTION
    )

    def issuing(original: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _tracing():
                return original(self, *args, **kwargs)
            if meet is not None and id(self) not in hooked:
                meet(self)
            earlier = latest.issued
            try:
                if args and type(args[-1]) in with_reduction:
                    latest.reduction = hash(args[-1].reduceOp)
                work = original(self, *args, **kwargs)
            except BaseException as error:
                _failed(error, earlier)
                raise
            finally:
                latest.reduction = -1
            issued = latest.issued
            if work is not None and issued is not earlier:
                if len(_works) > _MOST_WORKS:
                    _works.clear()
                _works[id(work)] = issued
            return work

        return call

    def launching_batch(original: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _tracing() or not source.on:
                return original(self, *args, **kwargs)
            issued = latest.issued  # the batch's last member stands for it
            work = waits.during(issued, original, (self, *args), kwargs, timed=False)
            if work is not None and len(_works) <= _MOST_WORKS:
                _works[id(work)] = issued
            return work

        return call

    def waiting_for_work(original: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            # pybind calls a Python subclass again unless this frame is named `wait` and begins with `self`.
            if _tracing() or not source.on or type(self) is not plain_work:
                return original(self, *args, **kwargs)
            issued = _works.pop(id(self), UNKNOWN)
            left = clock.phase
            if get_ident() != clock.thread or left == WAIT:
                return waits.during(issued, original, (self, *args), kwargs)
            try:  # `during`, written out for the measured hot path
                waits.begin(issued)
                result = original(self, *args, **kwargs) if args or kwargs else original(self)
                waits.end(left)
            except BaseException:
                waits.end(left)
                raise
            return result

        return call

    def waiting(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _tracing() or not source.on:
                return original(*args, **kwargs)
            return waits.during(UNKNOWN, original, args, kwargs)

        return call

    for name in _RETURN_WORK:
        if hasattr(dist.ProcessGroup, name):
            wrap(dist.ProcessGroup, name, issuing)
    if hasattr(dist.ProcessGroup, "_end_coalescing"):
        wrap(dist.ProcessGroup, "_end_coalescing", launching_batch)
    wrap(dist.Work, "wait", waiting_for_work)
    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):  # DDP issues and waits in C++
        if hasattr(dist, name):
            wrap(dist, name, waiting)
