"""One dump, from what the caller noted to its file, its line in the index and on the console, and its metrics."""

from __future__ import annotations

from dataclasses import dataclass
from time import monotonic
from typing import Any, TextIO

import torch

from distobs.dumper import metrics
from distobs.dumper.failures import Counts
from distobs.dumper.settings import Setup
from distobs.dumper.sglang import console, frameworks
from distobs.dumper.stats import stats_of
from distobs.dumper.storage.folder import Folder
from distobs.dumper.storage.value_copies import ValueCopy, dressed
from distobs.model import dump_format
from distobs.model.dump_format import IndexLine, OwnMeta, ShardPlace, Tags, TensorStats
from distobs.probe import spans
from distobs.probe.hooks import interrupts

# Spans share a ring with the evidence about collectives, which they must not push out.
MAX_SPANS_PER_SECOND = 100
_RESERVED_IN_NEWER = dump_format.RESERVED | {"step", "recompute_status"}
_spans = {"second": 0, "count": 0}


@dataclass(slots=True)
class DumpCall:
    """What the script said about a value. The tags are plain copies."""

    name: str
    kind: str
    step: int
    tags: Tags
    context: Tags
    module: str | None
    save: bool
    recompute_status: str | None = None  # None for a gradient from a backward hook
    dims: str | None = None
    dims_grad: str | None = None
    shard: ShardPlace | None = None  # where the value is a graph's copy of a DTensor's local part

    @property
    def all_tags(self) -> Tags:
        return self.tags | {key: value for key, value in self.context.items() if key not in self.tags}


@dataclass(slots=True)
class PendingRecord:
    """All of a dump but its value. The caller's thread makes it, and hands it to the writer's."""

    call: DumpCall
    index: int
    setup: Setup
    folder: Folder
    parallel: dict[str, Any]
    counts: Counts
    at: float
    stream: TextIO | None
    value_type: type = object
    value_id: int = 0
    shape: torch.Size | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    requires_grad: bool = False
    is_parameter: bool = False

    def describe(self, value: object) -> None:
        """Notes what the value's copy will not tell."""
        self.value_type = type(value)
        self.value_id = id(value)
        if isinstance(value, torch.Tensor):
            self.shape = None if value.is_nested else value.shape
            self.dtype = value.dtype
            self.device = value.device
            is_parameter = isinstance(value, torch.nn.Parameter)
            if not (is_parameter and self.setup.older):  # which saves only a parameter's data
                self.requires_grad = value.requires_grad
                self.is_parameter = is_parameter

    def fields(self) -> dict[str, Any]:
        """Those of the file's name. SGLang's tools pair files by it, so a gradient's has no context, as theirs."""
        call = self.call
        fields: dict[str, Any] = {self.setup.step_key: call.step}
        fields |= {"rank": self.folder.position.rank, "dump_index": self.index, "name": call.name}
        if call.recompute_status and not self.setup.older:
            fields["recompute_status"] = call.recompute_status
        fields |= self._renamed(call.all_tags if call.recompute_status else call.tags)
        if self.setup.config.include_parallel_rank_in_filename:
            fields |= frameworks.parallel_ranks(self.parallel)
        return fields

    def _renamed(self, tags: Tags) -> Tags:
        reserved = dump_format.RESERVED if self.setup.older else _RESERVED_IN_NEWER
        renamed = {}
        for key, value in tags.items():
            name = key
            while key in reserved and name in tags:
                name = f"tag_{name}"
            renamed[name] = value
        return renamed

    def meta(self, shard: ShardPlace | None) -> dict[str, Any]:
        call = self.call
        meta = self.fields() | self._renamed(call.all_tags)
        meta |= {"world_rank": self.folder.position.rank, "world_size": self.folder.position.world_size}
        meta |= self.parallel
        meta |= {key: dims for key, dims in (("dims", call.dims), ("dims_grad", call.dims_grad)) if dims is not None}
        if call.recompute_status in ("original", "recompute"):
            meta["recompute_pseudo_rank"] = 0 if call.recompute_status == "original" else 1
            meta["recompute_pseudo_size"] = 2
        own = OwnMeta(version=dump_format.VERSION, kind=call.kind, module=call.module, tags=call.all_tags, shard=shard)
        return meta | {"distobs": own}

    def dress(self, value: object) -> object:
        return dressed(value, self.requires_grad, self.is_parameter) if isinstance(value, torch.Tensor) else value

    def write(self, copy: ValueCopy, to_disk: bool) -> None:
        """Saves and prints it, on the writer's thread."""
        try:
            name = dump_format.file_name(self.fields())
            began = monotonic()
            value = copy.value()
            stats_only = self.setup.config.stats_only
            stats = None
            # With `stats_only`, nothing would be left of a number without them.
            if stats_only or (to_disk and isinstance(value, torch.Tensor)):
                stats = self._stats(copy, value)
            if to_disk:
                self._store(
                    None if stats_only else name, self.dress(value), copy.shard or self.call.shard, stats, began
                )
            if self.setup.config.enable_output_console:
                self._print(name, f"stats={stats}" if stats_only else f"sample_value={console.sample(value)}")
        except Exception as error:
            self.counts.fail_with("save", f"cannot save the dump {self.call.name!r}", error)

    def _stats(self, copy: ValueCopy, value: object) -> TensorStats | None:
        try:
            return copy.measured.stats() if copy.measured else stats_of(value)
        except Exception as error:
            self.counts.fail_with("stats", f"the dump {self.call.name!r} has no statistics", error)
            return None

    def _store(
        self, name: str | None, value: object, shard: ShardPlace | None, stats: TensorStats | None, began: float
    ) -> None:
        if self.folder.stopped:
            self.counts.drop()
            return
        call = self.call
        try:
            size = self.folder.save(name, {"value": value, "meta": self.meta(shard)}) if name else 0
            line = IndexLine(
                file=name, name=call.name, step=call.step, rank=self.folder.position.rank, dump_index=self.index,
                kind=call.kind, module=call.module, tags=call.all_tags, dims=call.dims, shard=shard, bytes=size,
                stats=stats,
            )  # fmt: skip
            written = size + self.folder.note(line)
        except OSError as error:
            interrupts.pass_on(error)
            self.folder.stop(error, self.counts)
            self.counts.drop()
            return
        self.counts.dumps += 1
        self.counts.bytes += written
        _count(call.kind, size, written, began)

    def _print(self, name: str, content: str) -> None:
        start = console.prefix(self.setup.older, self.folder.position.rank, self.at, self.call.kind)
        facts = f"type={self.value_type} shape={self.shape} dtype={self.dtype} device={self.device} id={self.value_id}"
        console.say(self.stream, f"{start} {self.folder.path / name} {facts} {content}")


def _count(kind: str, size: int, written: int, began: float) -> None:
    seconds = monotonic() - began
    metrics.DUMPS.add(kind=kind)
    metrics.WRITTEN.add(written)
    metrics.WRITE_SECONDS.observe(seconds)
    if size:
        metrics.FILE_SIZES.observe(size)
    if _spans["second"] != int(began):
        _spans.update(second=int(began), count=0)
    _spans["count"] += 1
    if _spans["count"] <= MAX_SPANS_PER_SECOND:
        spans.record("dump", began, seconds, {"kind": kind})
