"""Python kernels on torch's operators, which look at the arguments and pass them on.

They see Python's calls, DDP's, FSDP's and compiled ones alike, on any group and any release of torch. The passage from
the dispatcher into Python and back makes them dear, so `group_hooks` takes over what it can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distobs.probe.hooks import interrupts
from distobs.probe.hooks.model_reading import is_meta, unseen
from distobs.probe.hooks.patching import opaque
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.operations import operations, take_back
from distobs.probe.sources.collectives.sites import Site, Sites
from distobs.probe.sources.collectives.splits import splits
from distobs.probe.sources.collectives.waits import UNKNOWN, latest, waits
from distobs.protocol.layout import COLLECTIVES

# operator: (our name, the argument that it sends, the one whose size all ranks must agree on)
OPERATORS: dict[str, tuple[str, int, int | None]] = {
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
    "barrier": ("barrier", 0, None),
    "monitored_barrier_": ("barrier", 0, None),
    "send": ("send", 0, 0),
    "recv_": ("recv", 0, 0),
    "recv_any_source_": ("recv", 0, 0),
}

Note = Callable[[Any, tuple[Any, ...]], None]  # takes the call's site and the operator's arguments


class _Mode(NamedTuple):
    async_op: bool


_SYNCHRONOUS = _Mode(async_op=False)
_ASYNCHRONOUS = _Mode(async_op=True)


class Kernels:
    """Owns the kernels, which stay for the life of the process: torch does not guard their removal against threads."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._installed: set[str] = set()
        self._sites = Sites()
        self._library = torch.library.Library("c10d", "IMPL")
        self._functional = torch.library.Library("_c10d_functional", "IMPL")

    def install(self, names: Iterable[str]) -> None:
        """On those of these operators that torch has, and that have none yet."""
        for name in names:
            if name not in self._installed and hasattr(torch.ops.c10d, name):
                operator = getattr(torch.ops.c10d, name).default
                note = _noting(operator, *OPERATORS[name])
                kernel = self._make(operator, self._sites.find, note, may_refuse=name != "monitored_barrier_")
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
                self._installed.add(name)

    def install_on_functional_waits(self) -> None:
        operator = torch.ops._c10d_functional.wait_tensor.default
        kernel = self._make(operator, lambda: None, _note_functional_wait, may_refuse=False)
        self._functional.impl("wait_tensor", kernel, "BackendSelect", with_keyset=True)

    def _make(self, operator: Any, find_site: Callable[[], Any], note: Note, may_refuse: bool) -> Callable[..., Any]:
        """DDP calls operators from C++ in the middle of backward. A handler's exception there would leave it with half
        of its buckets reduced, so the operator always runs, and the exception is raised once C++ has returned.
        """
        source = self._source
        redispatch = operator._handle.redispatch_boxed
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @opaque
        @interrupts.sheltered
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                interruption = None
                earlier = latest.issued
                # Python looks for signals after a call, but not after a step of an iterator.
                issue = starmap(partial(redispatch, **kwargs) if kwargs else redispatch, [(keys & below, *args)])
                if source.on:
                    note(find_site(), args)
            except BaseException as error:
                interruption = error
            if interruption is not None:
                issue = starmap(partial(redispatch, **kwargs), [(keys & below, *args)])
                try:
                    if not interrupts.is_interruption(interruption):
                        source.fail(interruption)
                        interruption = None
                    elif source.on and latest.issued is earlier:  # it was not counted, and the peers' will be
                        note(find_site(), args)
                except BaseException as error:
                    interruption = error if interrupts.is_interruption(error) else interruption
            try:
                (result,) = issue
            except Exception as error:
                if may_refuse and latest.issued is not earlier:
                    take_back(error)
                raise
            finally:
                try:
                    if latest.call is not None:
                        waits.leave_call()
                    if interruption is not None:  # inside the guard: Python 3.10 looks for signals at a branch
                        raise interruption
                except BaseException as error:
                    interruption = None  # its traceback holds this frame
                    waits.leave_call()
                    interrupts.postpone(error)
            return result

        return kernel


def _noting(operator: Any, op: str, sent_at: int, agreed_at: int | None) -> Note:
    names = [argument.name for argument in operator._schema.arguments]
    group_at = names.index("process_group")
    peer_at = _position_of(names, "root_rank", "dst", "src")
    tag_at = _position_of(names, "tag")
    async_at = _position_of(names, "async_op")
    blocks = "wait_all_ranks" in names
    has_splits = op == "all_to_all"
    number = COLLECTIVES.index(op)
    unbox = dist.ProcessGroup.unbox
    record = operations.record

    def note(site: Site, args: tuple[Any, ...]) -> None:
        sent = _tensors_in(args[sent_at])
        if not sent:
            return
        agreed = sent if agreed_at == sent_at else None if agreed_at is None else _tensors_in(args[agreed_at])
        group = unbox(args[group_at])
        peer = None if peer_at is None else args[peer_at]
        tag = 0 if tag_at is None else args[tag_at]
        synchronous = async_at is not None and len(args) > async_at and not args[async_at]
        mode = _SYNCHRONOUS if synchronous else _ASYNCHRONOUS
        earlier = latest.issued
        record(site, number, group, group.group_name, sent, agreed, peer, tag, mode)
        if has_splits and latest.issued is not earlier and (channel := latest.issued[3]):
            splits.note(channel, latest.issued[1], args)
        if blocks and latest.issued is not earlier:
            waits.enter_call(latest.issued, timed=True)

    return note


def _position_of(names: list[str], *choices: str) -> int | None:
    return next((names.index(name) for name in choices if name in names), None)


def _tensors_in(argument: Any) -> list[Any]:
    """It is a tensor, a list of them, or a list of such lists."""
    if type(argument) is not list:
        return [argument]
    return [each for inner in argument for each in inner] if argument and type(argument[0]) is list else argument


def _note_functional_wait(_: None, args: tuple[Any, ...]) -> None:
    with unseen():
        if is_meta(args[0]) or torch.compiler.is_compiling():
            return
    waits.enter_call(UNKNOWN, timed=True, at_end=waits.tell_of_other_wait())
