"""The creation of process groups, which is no operator, and which tells a process that it is a rank."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from distobs.host import launchers
from distobs.host.launchers import RankPosition
from distobs.probe import identity
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts, passive
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources import versions
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout


class Groups(Source):
    """Hooks the functions behind `init_process_group` and `new_group`, which a script may have imported by name."""

    name = "groups"
    needs = (
        *HIDING,
        "distributed.distributed_c10d._get_default_store",
        "distributed.distributed_c10d._new_process_group_helper",
        "distributed.distributed_c10d._update_default_pg",
        "distributed.distributed_c10d._world",
        "distributed.ProcessGroup._get_sequence_number_for_group",
    )

    def install(self) -> None:
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d
        parameters = inspect.signature(c10d._new_process_group_helper)

        def meeting(original: Any) -> Any:
            def call(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
                self._before_rendezvous(url, rank, world_size, sys._getframe(1))
                return self._leaving_on_error(original(url, rank, world_size, **kwargs))

            return call

        def creating(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    self._before_creation(parameters, args, kwargs, sys._getframe(1))
                    return original(*args, **kwargs)
                finally:
                    self._after_creation()

            return call

        def replacing(original: Any) -> Any:
            def call(pg: Any) -> Any:
                original(pg)
                self._default_changed(pg)

            return call

        wrap(c10d, "rendezvous", meeting)
        wrap(c10d, "_new_process_group_helper", creating)
        wrap(c10d, "_update_default_pg", replacing)

    def resume(self) -> None:
        if attachment.folder and recorder.cells[layout.MEMBERSHIP] == layout.JOINING:
            return
        if dist.is_available() and dist.is_initialized():
            self.on = True
            channels.reset(channels.generation + 1)
            c10d: Any = dist.distributed_c10d
            for group in list(c10d._world.pg_names):
                prior = 0
                with interrupts.suppress(RuntimeError):
                    prior = group._get_sequence_number_for_group()
                members = dist.get_process_group_ranks(group)
                channels.add_group(channels.group_key(group.group_name), members, group.group_desc, prior, None)
            position = RankPosition(dist.get_rank(), dist.get_world_size())
            self.session.join(position, _address(c10d._get_default_store()))
            self._default_changed(dist.group.WORLD)

    def _leaving_on_error(self, meeting: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from meeting
        except Exception:
            self._after_creation()
            raise

    @opaque
    def _before_rendezvous(self, url: str, rank: int, world_size: int, frame: FrameType) -> None:
        if not self.on:
            return
        try:
            # torch has not checked their types yet.
            given = RankPosition(int(rank), int(world_size)) if 0 <= rank < world_size else None
            if position := given or identity.likely_position(os.environ):
                parts = urlsplit(url)
                address = {"tcp": parts.netloc, "file": f"file:{parts.path}"}.get(parts.scheme)
                self._join(position, address or launchers.store_address(os.environ), frame)
        except Exception as error:
            self.fail(error)

    def _join(self, position: RankPosition, store: str, frame: FrameType) -> None:
        recorder.cells[layout.MEMBERSHIP] = layout.JOINING
        self.session.join(position, store)
        channels.reset(channels.generation + 1)
        self._enter("init_process_group", "0", list(range(position.world_size)), "default_pg", frame)

    @opaque
    def _before_creation(self, parameters: inspect.Signature, args: Any, kwargs: Any, frame: FrameType) -> None:
        if not self.on:
            return
        try:
            given = parameters.bind(*args, **kwargs).arguments
            if dist.is_initialized():
                members = list(given["global_ranks_in_group"]) or list(range(dist.get_world_size()))
                self._enter("new_group", given["group_name"], members, given.get("group_desc") or "", frame)
            elif recorder.cells[layout.MEMBERSHIP] != layout.JOINING and given["group_rank"] >= 0:
                position = RankPosition(given["group_rank"], given["group_size"])
                self._join(position, _address(given["store"]), frame)
        except Exception as error:
            self.fail(error)

    def _enter(self, op: str, name: str, members: list[int], label: str, frame: FrameType) -> None:
        key = channels.group_key(name)
        member = attachment.rank in members
        channels.add_group(key, members, label, 0 if member else -1, frame)
        if not member:
            del channels.members[key]
            return
        channel = channels.channel(key, "create")
        cells = recorder.cells
        now = monotonic()
        call = channels.describe_call(op, channel, None, frame)
        recorder.event(now, -1, layout.OP_EVENT, call, 0, clock.steps, clock.batch, clock.flags, 1)
        cells[channel.cell] = 1
        channel.issued = 1
        if get_ident() == clock.thread:
            cells[layout.WAIT_SEQ] = 1
            cells[layout.WAIT_CALL] = call
            cells[layout.PROGRESS_AT] = now

    @opaque
    def _after_creation(self) -> None:
        cells = recorder.cells
        if self.on and get_ident() == clock.thread:
            cells[layout.WAIT_CALL] = 0
            cells[layout.PROGRESS_AT] = monotonic()
            if cells[layout.MEMBERSHIP] == layout.JOINING:
                cells[layout.MEMBERSHIP] = layout.ALONE

    def _default_changed(self, group: Any) -> None:
        if not self.on:
            return
        try:
            recorder.cells[layout.MEMBERSHIP] = layout.LEFT if group is None else layout.JOINED
            if group is not None:
                self.session.join(RankPosition(group.rank(), group.size()), "")
                versions.publish()
        except Exception as error:
            self.fail(error)


def _address(store: Any) -> str:
    while type(store) is dist.PrefixStore:
        store = store.underlying_store
    if type(store) is dist.TCPStore:
        return f"{store.host}:{store.port}"
    return f"file:{store.path}" if passive.is_a(store, dist.FileStore) else ""


groups = Groups()
