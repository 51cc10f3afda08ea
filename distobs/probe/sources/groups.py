"""The creation of process groups, which is no operator, and which tells a process that it is a rank."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import islice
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
from distobs.probe.hooks.patching import opaque, wrap, wrap_inside
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources import versions
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.channels import ChannelCounter, channels
from distobs.probe.sources.collectives.membership import described, members_of
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout

MAX_TIMEOUTS = 64
_ENDLESS_SECONDS = 1e9
_RENDEZVOUS = "rendezvous"  # as an operation, and as the name of a group with another job until that has its own
_Note = Callable[[dict[str, Any], FrameType], None]  # given a call's arguments by name, and its caller


class Groups(Source):
    """Hooks the functions behind `init_process_group`, `new_group` and `split_group`, which scripts import by name.

    Only `init_process_group` says which rank this is. RL trainers call the same functions to make a group with an
    inference engine, in which they have another number. Such a group is recorded with no members.
    """

    name = "groups"
    needs = (
        *HIDING,
        "distributed.distributed_c10d._get_default_store",
        "distributed.distributed_c10d._get_split_source",
        "distributed.distributed_c10d._new_process_group_helper",
        "distributed.distributed_c10d._update_default_pg",
        "distributed.distributed_c10d._world",
        "distributed.ProcessGroup._get_sequence_number_for_group",
    )

    def __init__(self) -> None:
        super().__init__()
        # Some trainers meet their engine anew in every step, which would fill the table with equal calls.
        self._foreign_calls: dict[tuple[object, ...], int] = {}
        self._timeouts: dict[str, float] = {}  # by group

    def install(self) -> None:
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d

        def meeting(original: Any) -> Any:
            def call(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
                frame = sys._getframe(1)
                if not _is_initializing(frame):
                    return self._meeting_others(url, original(url, rank, world_size, **kwargs))
                self._before_rendezvous(url, rank, world_size, frame)
                return self._leaving_on_error(original(url, rank, world_size, **kwargs))

            return call

        def creating(note: _Note, original: Any) -> Any:
            parameters = inspect.signature(original)

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    self._before_creation(note, parameters, args, kwargs, sys._getframe(1))
                    return original(*args, **kwargs)
                finally:
                    self._after_creation()

            return call

        def replacing(original: Any) -> Any:
            def call(pg: Any) -> Any:
                original(pg)
                self._default_changed(pg)

            return call

        def timing(original: Any) -> Any:
            def call(timeout: Any, group: Any = None) -> Any:
                result = original(timeout, group)
                self._timeout_changed(timeout, dist.group.WORLD if group is None else group)
                return result

            return call

        if hasattr(c10d, "set_timeout"):  # from torch 2.14, where the private name calls it
            public = getattr(dist, "set_timeout", None) is c10d.set_timeout
            wrap(c10d, "set_timeout", timing)
            if public:
                vars(dist)["set_timeout"] = c10d.set_timeout
        elif hasattr(c10d, "_set_pg_timeout"):
            wrap(c10d, "_set_pg_timeout", timing)
        wrap(c10d, "rendezvous", meeting)
        wrap(c10d, "_new_process_group_helper", partial(creating, self._note_creation))
        wrap_inside(c10d, "split_group", partial(creating, self._note_split))
        wrap(c10d, "_update_default_pg", replacing)

    def resume(self) -> None:
        self._foreign_calls.clear()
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
                members = members_of(group)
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

    def _meeting_others(self, url: str, meeting: Iterator[Any]) -> Iterator[Any]:
        """The wait for processes that are no ranks lasts until there is a store."""
        try:
            self._before_meeting_others(url, sys._getframe())
            first = list(islice(meeting, 1))
        finally:
            self._after_creation()
        yield from first
        yield from meeting

    @opaque
    def _before_meeting_others(self, url: str, frame: FrameType) -> None:
        try:
            # With the launcher's variables, a script only fetches the store of its own job.
            if self.on and urlsplit(url).scheme != "env":
                self._enter_foreign(_RENDEZVOUS, "", frame)
        except Exception as error:
            self.fail(error)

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
        key = channels.group_key("0")
        channels.add_group(key, list(range(position.world_size)), "default_pg", 0, frame)
        _enter("init_process_group", key, frame)

    @opaque
    def _before_creation(
        self, note: _Note, parameters: inspect.Signature, args: Any, kwargs: Any, frame: FrameType
    ) -> None:
        if not self.on:
            return
        try:
            given = None
            with interrupts.suppress(TypeError):  # torch is about to refuse the call, and the script may try another
                given = parameters.bind(*args, **kwargs).arguments
            if given is not None:
                note(given, frame)
        except Exception as error:
            self.fail(error)

    def _note_creation(self, given: dict[str, Any], frame: FrameType) -> None:
        label = given.get("group_desc") or ""
        if members := list(given["global_ranks_in_group"]):
            _enter_new_group(given["group_name"], members, label, given["backend"], frame)
        elif not _is_initializing(frame):
            self._enter_foreign(given["group_name"], label, frame)
        elif recorder.cells[layout.MEMBERSHIP] != layout.JOINING and given["group_rank"] >= 0:
            position = RankPosition(given["group_rank"], given["group_size"])
            self._join(position, _address(given["store"]), frame)
        if channels.members.get(channels.group_key(given["group_name"])):
            self._note_timeout(given["group_name"], given.get("timeout"))

    @opaque
    def _timeout_changed(self, timeout: object, group: Any) -> None:
        try:
            if self.on and type(group) is dist.ProcessGroup:
                self._note_timeout(group.group_name, timeout)
        except Exception as error:
            self.fail(error)

    def _note_timeout(self, name: str, timeout: object) -> None:
        key = channels.group_key(name)
        if type(timeout) is timedelta and (key in self._timeouts or len(self._timeouts) < MAX_TIMEOUTS):
            self._timeouts[key] = min(timeout.total_seconds(), _ENDLESS_SECONDS)
            attachment.publish_identity({"timeouts": dict(self._timeouts)})

    def _note_split(self, given: dict[str, Any], frame: FrameType) -> None:
        """The new group is described when it is first used."""
        parent: Any = given.get("parent_pg") or dist.group.WORLD
        if passive.is_a(parent, dist.ProcessGroup):
            _enter("split_group", described(parent, parent.group_name), frame)

    def _enter_foreign(self, name: str, label: str, frame: FrameType) -> None:
        if not attachment.folder or not passive.is_a(name, str):
            return
        key = channels.group_key(name)
        if channels.members.get(key) != []:
            channels.add_group(key, [], label, 0, frame)
        channel = channels.channel(key, "create")
        place = (key, *call_sites.stack(frame))
        call = self._foreign_calls.get(place) or channels.describe_call(_RENDEZVOUS, channel, None, frame)
        if call:  # there are no more than the table holds
            self._foreign_calls[place] = call
        _wait(channel, call, 0 if get_ident() == clock.thread else layout.BACKGROUND)

    @opaque
    def _after_creation(self) -> None:
        cells = recorder.cells
        if self.on and get_ident() == clock.thread:
            cells[layout.WAIT_CALL] = 0
            cells[layout.PROGRESS_AT] = monotonic()
            if since := cells[layout.RENDEZVOUS_SINCE]:
                cells[layout.RENDEZVOUS_SINCE] = 0
                cells[layout.RENDEZVOUS_SECONDS] += monotonic() - since
            if cells[layout.MEMBERSHIP] == layout.JOINING:
                cells[layout.MEMBERSHIP] = layout.ALONE

    def _default_changed(self, group: Any) -> None:
        if not self.on:
            return
        try:
            recorder.cells[layout.MEMBERSHIP] = layout.LEFT if group is None else layout.JOINED
            if group is not None:
                self.session.join(RankPosition(group.rank(), group.size()), "")
                key = channels.group_key(group.group_name)
                if channels.members.get(key) == []:  # made as if with another job, and then declared the default
                    channels.add_group(key, list(range(group.size())), group.group_desc, 0, None)
                versions.publish()
        except Exception as error:
            self.fail(error)


def _is_initializing(frame: FrameType | None) -> bool:
    """Whether torch's `init_process_group` is at work. Copies of it that make other groups often have its name."""
    while frame is not None:
        if frame.f_code.co_name == "init_process_group" and frame.f_globals is vars(dist.distributed_c10d):
            return True
        frame = frame.f_back
    return False


def _enter_new_group(name: str, members: list[int], label: str, backend: str, frame: FrameType) -> None:
    """With `device_id`, a new group is split from the default one, and so all of that one's ranks wait."""
    key = channels.group_key(name)
    is_member = attachment.rank in members
    channels.add_group(key, members, label, 0 if is_member else -1, frame)
    if not is_member:
        del channels.members[key]
    default = _group_to_split()
    is_split = default is not None and ("ccl" in backend or backend == dist.get_backend(default))
    # Those outside a group of another back end split all the same, so its members keep count with them.
    # A name that is no number says that only the members make the call.
    if is_split or (default is not None and name.isdigit()):
        _enter("new_group", described(default, default.group_name), frame)
    if is_member and not is_split:
        _enter("new_group", key, frame)


def _group_to_split() -> Any:
    c10d: Any = dist.distributed_c10d
    default = dist.group.WORLD
    if default is None or not default.bound_device_id or getattr(c10d, "_use_torchcomms_enabled", bool)():
        return None
    return default if c10d._get_split_source(default) else None


def _enter(op: str, key: str, frame: FrameType) -> None:
    """Wait for the members of that group. Its channel counts its own creation, and then each split of it."""
    channel = channels.channel(key, "create")
    _wait(channel, channels.describe_call(op, channel, None, frame))


def _wait(channel: ChannelCounter, call: int, flags: int = 0) -> None:
    cells = recorder.cells
    now = monotonic()
    seq = channel.issued + 1
    recorder.event(now, -1, layout.OP_EVENT, call, 0, clock.steps, clock.batch, clock.flags | flags, seq)
    cells[channel.cell] = seq
    channel.issued = seq
    if get_ident() == clock.thread or clock.may_take_over():
        cells[layout.WAIT_SEQ] = seq
        cells[layout.WAIT_CALL] = call
        cells[layout.PROGRESS_AT] = now
        if not cells[layout.FIRST_STEP_AT] and not cells[layout.RENDEZVOUS_SINCE]:
            cells[layout.RENDEZVOUS_SINCE] = now


def _address(store: Any) -> str:
    while type(store) is dist.PrefixStore:
        store = store.underlying_store
    if type(store) is dist.TCPStore:
        return f"{store.host}:{store.port}"
    return f"file:{store.path}" if passive.is_a(store, dist.FileStore) else ""


groups = Groups()
