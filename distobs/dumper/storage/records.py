"""One dump, from what the caller noted to its file, its line in the index and on the console, and its metrics."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from time import monotonic
from typing import Any, TextIO

import torch

from distobs.dumper.failures import Counts
from distobs.dumper.settings import Setup
from distobs.dumper.sglang import console, frameworks
from distobs.dumper.stats import stats_of
from distobs.dumper.storage.folder import Folder
from distobs.dumper.storage.value_copies import Snapshot, dressed
from distobs.model import dump_format
from distobs.probe import spans
from distobs.probe.hooks import interrupts
from distobs.probe.shm.metrics import record_metric

# Spans share a ring with the evidence about collectives, which they must not push out.
MAX_SPANS_PER_SECOND = 100
_RESERVED = frozenset(
    "forward_pass_id rank dump_index name world_rank world_size dims dims_grad distobs sglang_parallel_info "
    "megatron_parallel_info".split()
)
_RESERVED_IN_NEWER = _RESERVED | {"step", "recompute_status"}
_spans = {"second": 0, "count": 0}


@dataclass(slots=True)
class Call:
    """What the script said about a value. The tags are plain copies."""

    name: str
    kind: str
    step: int
    tags: dict[str, Any]
    context: dict[str, Any]
    save: bool = True
    recompute_status: str | None = None  # None for a gradient from a backward hook
    module: str | None = None
    dims: str | None = None
    dims_grad: str | None = None

    @property
    def all_tags(self) -> dict[str, Any]:
        return self.tags | {key: value for key, value in self.context.items() if key not in self.tags}


class Record:
    __slots__ = ("about", "at", "call", "counts", "folder", "index", "kind", "parallel", "setup", "stream")

    def __init__(
        self, call: Call, value: object, index: int, setup: Setup, folder: Folder, parallel: dict[str, Any],
        counts: Counts, at: float, stream: TextIO | None,
    ) -> None:  # fmt: skip
        self.call, self.index, self.setup, self.folder = call, index, setup, folder
        self.parallel, self.counts, self.at, self.stream, self.kind = parallel, counts, at, stream, type(value)
        self.about: tuple[Any, ...] = (id(value), False, False, None, None, None)
        if isinstance(value, torch.Tensor):
            is_parameter = not setup.older and isinstance(value, torch.nn.Parameter)
            requires_grad = value.requires_grad and not (setup.older and isinstance(value, torch.nn.Parameter))
            shape = None if value.is_nested else value.shape
            self.about = (id(value), requires_grad, is_parameter, shape, value.dtype, value.device)

    def fields(self) -> dict[str, Any]:
        """Those of the file's name. SGLang's tools pair files by it, so a gradient's has no context, as theirs."""
        call, older = self.call, self.setup.older
        fields: dict[str, Any] = {"forward_pass_id" if older else "step": call.step}
        fields |= {"rank": self.folder.position.rank, "dump_index": self.index, "name": call.name}
        if call.recompute_status and not older:
            fields["recompute_status"] = call.recompute_status
        fields |= self._renamed(call.all_tags if call.recompute_status else call.tags)
        if self.setup.config.include_parallel_rank_in_filename:
            fields |= frameworks.parallel_ranks(self.parallel)
        return fields

    def _renamed(self, tags: dict[str, Any]) -> dict[str, Any]:
        reserved = _RESERVED if self.setup.older else _RESERVED_IN_NEWER
        renamed = {}
        for key, value in tags.items():
            if key in reserved:
                key = next(other for n in itertools.count(1) if (other := "tag_" * n + key) not in tags)
            renamed[key] = value
        return renamed

    def meta(self, shard: dict[str, Any] | None) -> dict[str, Any]:
        call, position = self.call, self.folder.position
        meta = self.fields() | self._renamed(call.all_tags)
        meta |= {"world_rank": position.rank, "world_size": position.world_size, **self.parallel}
        meta |= {key: dims for key, dims in (("dims", call.dims), ("dims_grad", call.dims_grad)) if dims is not None}
        if call.recompute_status in ("original", "recompute"):
            meta |= {"recompute_pseudo_rank": int(call.recompute_status == "recompute"), "recompute_pseudo_size": 2}
        ours = {"version": dump_format.VERSION, "kind": call.kind, "module": call.module, "tags": call.all_tags}
        return meta | {"distobs": ours | {"shard": shard}}

    def dress(self, value: object) -> object:
        return dressed(value, *self.about[1:3]) if isinstance(value, torch.Tensor) else value

    def write(self, snapshot: Snapshot, to_disk: bool) -> None:
        """On the writer's thread."""
        try:
            name, began = dump_format.file_name(self.fields()), monotonic()
            value, stats_only = snapshot.value(), self.setup.config.stats_only
            stats = self._stats(snapshot, value) if to_disk or stats_only else None
            if to_disk:
                self._store(None if stats_only else name, self.dress(value), snapshot.shard, stats, began)
            if self.setup.config.enable_output_console:
                self._print(name, f"stats={stats}" if stats_only else f"sample_value={console.sample(value)}")
        except Exception as error:
            self.counts.fail_with("save", f"cannot save the dump {self.call.name!r}", error)

    def _stats(self, snapshot: Snapshot, value: Any) -> dict[str, Any] | None:
        try:
            if snapshot.stats:
                return snapshot.stats()
            if self.setup.config.stats_only and type(value) in (bool, int, float):  # or nothing would be left of it
                value = torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device="cpu")
            return stats_of(value) if isinstance(value, torch.Tensor) else None
        except Exception as error:
            self.counts.fail_with("stats", f"the dump {self.call.name!r} has no statistics", error)
            return None

    def _store(self, name: str | None, value: object, shard: Any, stats: Any, began: float) -> None:
        call, folder = self.call, self.folder
        if folder.stopped:
            self.counts.drop()
            return
        try:
            size = folder.save(name, {"value": value, "meta": self.meta(shard)}) if name else 0
            written = size + folder.note({
                "file": name, "name": call.name, "step": call.step, "rank": folder.position.rank,
                "dump_index": self.index, "kind": call.kind, "module": call.module, "tags": call.all_tags,
                "dims": call.dims, "shard": shard, "bytes": size, "stats": stats,
            })  # fmt: skip
        except OSError as error:
            interrupts.pass_on(error)
            folder.stop(error, self.counts)
            self.counts.drop()
            return
        self.counts.dumps += 1
        self.counts.bytes += written
        _count(call.kind, size, written, began)

    def _print(self, name: str, content: str) -> None:
        identity, _, _, shape, dtype, device = self.about
        start = console.prefix(self.setup.older, self.folder.position.rank, self.at, self.call.kind)
        facts = f"type={self.kind} shape={shape} dtype={dtype} device={device} id={identity}"
        console.say(self.stream, f"{start} {self.folder.path / name} {facts} {content}")


def _count(kind: str, size: int, written: int, began: float) -> None:
    seconds = monotonic() - began
    record_metric("dumper_dumps_total", kind=kind)
    record_metric("dumper_written_bytes_total", written)
    record_metric("dumper_write_duration_seconds", seconds)
    if size:
        record_metric("dumper_file_size_bytes", size)
    if _spans["second"] != int(began):
        _spans.update(second=int(began), count=0)
    _spans["count"] += 1
    if _spans["count"] <= MAX_SPANS_PER_SECOND:
        spans.record("dump", began, seconds, {"kind": kind})
