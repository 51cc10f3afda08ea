"""The hooks that a process group calls around each operation, from torch 2.14 on. They cost far less than kernels.

A hook is a Python object inside C++. If torch destroys it after the interpreter has ended, the process aborts. So a
group is kept alive, past that end too, for as long as it has our hooks, and only those groups get them whose
destruction torch.distributed announces.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distobs.probe.hooks import device, hidden_threads, interrupts, torch_requirements
from distobs.probe.hooks.keep_alive import keep_forever, let_go
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives import methods
from distobs.probe.sources.collectives.operations import operations, take_back
from distobs.probe.sources.collectives.sites import Site, Sites
from distobs.probe.sources.collectives.waits import latest, waits
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import COLLECTIVES

# The hooks are told no tag, no split sizes and no barrier's device, and nothing at all of a monitored barrier.
LEFT_TO_KERNELS = ("barrier", "monitored_barrier_", "send", "recv_", "recv_any_source_", "alltoall_", "alltoall_base_")
_HOOK_ID = int.from_bytes(b"distobs", "big")
_REGISTRY_CHANGES = ("_register_process_group", "_unregister_process_group", "_unregister_all_process_groups")
_sites = Sites()


class _Operation(NamedTuple):
    """How to read a pre-hook's arguments for one kind of operation."""

    number: int  # its place in COLLECTIVES, or -1 if it is not for the hooks to record
    sends_outputs: bool = False  # only the root has inputs
    agreed: str = "sent"  # the tensors whose size all ranks must agree on
    has_root: bool = False


_NOT_OURS = _Operation(-1)
# By the beginning of torch's name, which later releases extend, as to ALLGATHER_BASE. The first that fits counts.
_OPERATIONS = {
    "ALLREDUCE": _Operation(COLLECTIVES.index("all_reduce")),
    "ALLGATHER": _Operation(COLLECTIVES.index("all_gather"), agreed="outputs"),
    "REDUCE_SCATTER": _Operation(COLLECTIVES.index("reduce_scatter")),
    "BROADCAST": _Operation(COLLECTIVES.index("broadcast"), has_root=True),
    "REDUCE": _Operation(COLLECTIVES.index("reduce"), has_root=True),
    "GATHER": _Operation(COLLECTIVES.index("gather"), has_root=True),
    "SCATTER": _Operation(COLLECTIVES.index("scatter"), sends_outputs=True, has_root=True),
}
_BY_VALUE = {
    member.value: next((each for start, each in _OPERATIONS.items() if name.startswith(start)), _NOT_OURS)
    for name, member in torch_requirements.find("_C._distributed_c10d.HookOpName.__members__", {}).items()
}


def are_available() -> bool:
    needs = [f"distributed.distributed_c10d.{name}" for name in _REGISTRY_CHANGES]
    needs.append("distributed.ProcessGroup.register_pre_hook")
    return bool(_BY_VALUE) and not torch_requirements.first_missing(needs)


def _device_calls_hooks() -> bool:
    """Each device's own operators must call them. Those of a plug-in, which may be imported late, need not."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is None or accelerator.type == "cuda"


class HookedGroup:
    """One group's hooks. They run on any thread that issues, and like kernels they let no exception into C++."""

    def __init__(self, owner: GroupHooks, group: Any) -> None:
        self.group = group
        self._name = group.group_name
        self._owner = owner
        self._source = owner.source

    @opaque
    @interrupts.sheltered
    def before(self, call: Any) -> None:
        """The measured hot path."""
        try:
            earlier = latest.issued
            if self._source.on and self._owner.on:
                site = _sites.find()
                number, sends_outputs, agreed, has_root = site.operation or _operation_of(site, call)
                if number >= 0 and (sent := call.output_tensors if sends_outputs else call.input_tensors):
                    sized = sent if agreed == "sent" else call.output_tensors
                    peer = call.root if has_root else None
                    operations.record(site, number, self.group, self._name, sent, sized, peer, 0, call)
            return
        except BaseException as error:
            interruption = error
        try:
            if not interrupts.is_interruption(interruption):
                self._source.fail(interruption)
                return
            if latest.issued is earlier:  # it was not counted, and the peers' will be
                self.before(call)
        except BaseException as error:
            interruption = error if interrupts.is_interruption(error) else interruption
        try:
            interrupts.postpone(interruption)
        except BaseException as error:  # on another thread than the main one, where it ends the call
            if error is interruption and latest.issued is not earlier:
                take_back(error)
            raise
        finally:
            del interruption  # its traceback holds this frame

    @opaque
    @interrupts.sheltered
    def after(self, _: Any) -> None:
        """It is not called if the back end raises."""
        try:
            if latest.call is not None:
                waits.leave_call()
        except BaseException as error:
            waits.leave_call()
            interrupts.postpone(error)


def _operation_of(site: Site, call: Any) -> _Operation:
    operation = _BY_VALUE[call.name.value]
    if methods.is_one(site.innermost):  # each issues only one kind, whereas other C++ may issue any
        site.operation = operation
    return operation


class GroupHooks:
    """Keeps hooks on the groups that torch.distributed knows. It runs on the threads that make and destroy them."""

    def __init__(self, source: Source, use_kernels: Callable[[], None]) -> None:
        self.source = source
        self.on = True  # until kernels have taken over
        self.by_id: dict[int, HookedGroup] = {}
        self._use_kernels = use_kernels

    def install(self) -> None:
        def changing(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return original(*args, **kwargs)
                finally:
                    self._follow_registry()

            return call

        for name in _REGISTRY_CHANGES:
            wrap(dist.distributed_c10d, name, changing)
        self._follow_registry()
        atexit.register(self._unhook_all)

    def _unhook_all(self) -> None:
        """So that the groups that the script has left are destroyed at exit, as they would be without us."""
        with interrupts.suppress(Exception):
            if not _may_be_in_use():
                self.on = False
                for key in list(self.by_id):
                    self._unhook(key)

    @opaque
    def meet(self, group: Any) -> None:
        """A group without hooks is about to issue an operation."""
        if self.on and self.source.on:
            self._follow_registry()
            if id(group) not in self.by_id:
                self._hand_over()

    def _hand_over(self) -> None:
        """For all groups, as a kernel cannot be put on one alone."""
        try:
            try:
                self._use_kernels()
            except BaseException as error:
                if interrupts.is_interruption(error):  # with some kernels in place, those would count twice
                    self._use_kernels()
                raise
            finally:
                self.on = False
        except Exception as error:
            self.source.fail(error)

    @opaque
    def _follow_registry(self) -> None:
        try:
            known = {id(group): group for group in list(dist.distributed_c10d._world.pg_names)}
            gone = self.by_id.keys() - known.keys()
            if gone and not _may_be_in_use():  # else at the next change
                for key in gone:
                    self._unhook(key)
            for key, group in known.items():
                if self.on and key not in self.by_id:
                    self._hook(group)
        except Exception as error:
            self.source.fail(error)

    def _hook(self, group: Any) -> None:
        # A subclass may override the methods that take hooks.
        if type(group) is not dist.ProcessGroup or not _device_calls_hooks():
            self._hand_over()
            return
        hooked = HookedGroup(self, group)
        keep_forever(group)
        hooked.group.register_pre_hook(_HOOK_ID, hooked.before)
        if device.runtime.is_built():  # only an operation on a device leaves something to do
            hooked.group.register_post_hook(_HOOK_ID, hooked.after)
        self.by_id[id(group)] = hooked

    def _unhook(self, key: int) -> None:
        if hooked := self.by_id.pop(key, None):
            hooked.group.unregister_pre_hook(_HOOK_ID)
            hooked.group.unregister_post_hook(_HOOK_ID)
            let_go(hooked.group)


def _may_be_in_use() -> bool:
    """A thread is in a hook, or is about to run one and waits only for the GIL. torch would free it under its feet."""
    if clock.in_backward:
        return True
    frames = hidden_threads.current_frames()
    return _is_in_hook(frames.pop(get_ident())) or any(map(_is_issuing, frames.values()))


def _is_in_hook(frame: FrameType | None) -> bool:
    """A signal handler that destroys the group may run there."""
    while frame is not None:
        if frame.f_code in (HookedGroup.before.__code__, HookedGroup.after.__code__):
            return True
        frame = frame.f_back
    return False


def _is_issuing(frame: FrameType | None) -> bool:
    while frame is not None:
        file = frame.f_code.co_filename
        if file == __file__ or methods.is_one(frame.f_code) or file.endswith("/torch/_ops.py"):
            return True
        frame = frame.f_back
    return False
