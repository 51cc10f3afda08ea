"""Lists a run's records, from its index where it has one and from its file names otherwise."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from distobs.model import dump_format
from distobs.model.dump_format import OLDER_STEP, IndexLine, OwnMeta, Tags, TensorStats
from distobs.model.text import first_few, plural
from distobs.tensor_diff import files
from distobs.tensor_diff.documents import FileProblems, RunOutline, TensorIdentity
from distobs.tensor_diff.files import CannotCompare, Contents, UnreadableRecord

_NOT_TAGS = dump_format.RESERVED | {"step", "tokenizer_path", "recompute_pseudo_rank", "recompute_pseudo_size"}
_STARTS = ("step=", f"{OLDER_STEP}=")
_KINDS = (("grad__param__", "param_grad"), ("grad__", "grad"), ("param__", "param"))
_MODULE = re.compile(r"(?:grad__)?(?:non_intrusive__(.+)\.(?:output|inputs)(?:\.\w+)*|param__(.+)\.\w+)")
_LAYER = re.compile(r"(?:^|[._])([0-9]{1,6})(?:\.|$)")
_MAX_DEPTH = 16


@dataclass(slots=True, eq=False)
class SavedRecord:
    """One rank's dump of one value."""

    file: str | None
    name: str
    step: int
    rank: int
    dump_index: int
    tags: dict[str, str]
    entry: IndexLine  # empty if it has none

    @property
    def kind(self) -> str:
        if self.entry.get("kind") in dump_format.KINDS:
            return self.entry["kind"]
        return next((kind for prefix, kind in _KINDS if self.name.startswith(prefix)), "value")

    @property
    def module(self) -> str | None:
        if isinstance(self.entry.get("module"), str):
            return self.entry["module"] or None
        named = _MODULE.fullmatch(self.name)
        return named[1] or named[2] if named else None

    @property
    def layer(self) -> str | None:
        if "layer_id" in self.tags:
            return self.tags["layer_id"]
        numbered = _LAYER.search(self.module or self.name.partition(".output")[0].partition(".inputs")[0])
        return numbered[1] if numbered else None

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.tags.items())])

    @property
    def stats(self) -> TensorStats | None:
        stats = self.entry.get("stats")
        if not isinstance(stats, dict) or not isinstance(stats.get("shape"), list):
            return None
        figures = (stats.get(key) for key in ("norm", "min", "max", "non_finite"))
        if not all(figure is None or isinstance(figure, int | float) for figure in figures):
            return None
        return dump_format.without_baseless_norm(stats)

    def identity(self) -> TensorIdentity:
        return {"name": self.name, "tags": self.tags, "kind": self.kind, "module": self.module}


@dataclass
class DumpRun:
    """A folder of dumps. It owns their records, and notes each file that turns out to be unreadable."""

    folder: str
    records: list[SavedRecord] = field(default_factory=list)
    old_layout: bool = False
    world_size: int | None = None
    unreadable: dict[str, str] = field(default_factory=dict)
    foreign: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def path(self, file: str) -> str:
        return os.path.join(self.folder, file)

    def load(self, record: SavedRecord) -> Contents:
        """A record's value and metadata. Without a file there is no value, and the index is the metadata."""
        if record.file is None:
            own = OwnMeta(shard=record.entry.get("shard"))
            return Contents(None, {"dims": record.entry.get("dims"), "distobs": own, "world_size": self.world_size})
        try:
            contents = files.load(self.path(record.file))
        except UnreadableRecord as error:
            self.unreadable[record.file] = str(error)
            raise
        if not record.entry:
            own = files.ours(contents.meta)
            record.entry = {"kind": own.get("kind", ""), "module": own.get("module")}
        return contents

    def describe(self) -> RunOutline:
        return {
            "folder": self.folder,
            "records": len(self.records),
            "ranks": sorted({record.rank for record in self.records}),
            "steps": sorted({record.step for record in self.records}),
            "statistics_only": all(record.file is None for record in self.records),
        }


def problems(runs: Sequence[DumpRun]) -> FileProblems:
    return {
        "unreadable": [{"file": run.path(file), "reason": why} for run in runs for file, why in run.unreadable.items()],
        "foreign": [run.path(file) for run in runs for file in run.foreign],
    }


def open_run(folder: str) -> DumpRun:
    run = DumpRun(folder)
    try:
        entries = list(os.scandir(folder))
        names = sorted(_file_names(entries))
        inner = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(_STARTS))
        if not any(_is_ours(name) for name in names):
            return open_run(_only_run(folder, inner))
    except OSError as error:
        raise CannotCompare(f"cannot read the folder {folder}: {error.strerror}") from None
    indexes = fnmatch.filter(names, dump_format.INDEX_PATTERN)
    _read_indexes(run, indexes)
    known = {record.file for record in run.records} | set(indexes)
    for name in sorted(set(names) - known):
        record = _from_file(run, name) if _is_record(name) else None
        if record:
            run.records.append(record)
        else:
            run.foreign.append(name)
    run.foreign += [f"{name}/" for name in inner]
    run.old_layout = any(
        (record.file or "").startswith(OLDER_STEP) or record.entry.get("layout") == "older" for record in run.records
    )
    run.records.sort(key=lambda record: (record.step, record.dump_index, record.rank))
    return run


def _is_record(name: str) -> bool:
    return name.startswith(_STARTS) and name.endswith(dump_format.SUFFIX)


def _is_ours(name: str) -> bool:
    return _is_record(name) or fnmatch.fnmatch(name, dump_format.INDEX_PATTERN)


def _file_names(entries: list[os.DirEntry[str]]) -> Iterator[str]:
    for entry in entries:
        if not entry.is_dir():
            yield entry.name
        elif entry.name.startswith(_STARTS):  # SGLang makes a folder of a name with a slash
            yield from _below(entry.path, entry.name, _MAX_DEPTH)


def _below(path: str, prefix: str, depth: int) -> Iterator[str]:
    for entry in list(os.scandir(path)):
        if depth and entry.is_dir(follow_symlinks=False):
            yield from _below(entry.path, f"{prefix}/{entry.name}", depth - 1)
        else:
            yield f"{prefix}/{entry.name}"


def _only_run(folder: str, inner: list[str]) -> str:
    def holds_a_run(path: str) -> bool:
        return os.access(path, os.R_OK | os.X_OK) and any(map(_is_ours, os.listdir(path)))

    runs = [name for name in inner if holds_a_run(os.path.join(folder, name))]
    if not runs:
        raise CannotCompare(f"{folder} holds no dumps. Was the dumper enabled (DUMPER_ENABLE=1)?")
    if len(runs) > 1:
        raise CannotCompare(f"{folder} holds {len(runs)} runs ({first_few(runs, 8)}). Name one of them.")
    return os.path.join(folder, runs[0])


def _read_indexes(run: DumpRun, names: list[str]) -> None:
    found: dict[object, SavedRecord] = {}
    writers: Counter[str] = Counter()
    # Oldest first: a later process that wrote to the same folder has replaced the files of the same name.
    for name in sorted(names, key=lambda name: os.lstat(run.path(name)).st_mtime_ns):
        try:
            if not os.path.isfile(run.path(name)):
                raise ValueError
            header, entries = dump_format.read_index(run.path(name))
        except dump_format.OtherVersion as error:
            raise CannotCompare(error) from None
        except (OSError, ValueError):
            run.unreadable[name] = "it is not the index of a dump"
            continue
        if isinstance(header.get("world_size"), int):
            run.world_size = max(run.world_size or 0, header["world_size"])
        writers[name.rpartition("-")[0]] += 1
        for entry in entries:
            if record := _from_entry(entry):
                found[record.file or (record.rank, record.step, record.dump_index, record.label)] = record
            else:
                run.unreadable[name] = "some of its lines are not records"
    run.records += found.values()
    most = max(writers.values(), default=0)
    if most > 1:
        run.notes.append(f"{run.folder} was written by {plural(most, 'process', 'processes')} of the same rank.")


def _from_entry(entry: IndexLine) -> SavedRecord | None:
    file = entry.get("file")
    tags = entry.get("tags") or {}
    if not isinstance(tags, dict) or not (file is None or (isinstance(file, str) and not {"/", "\0"} & set(file))):
        return None
    return _record(file, entry, tags, entry)


def _from_file(run: DumpRun, name: str) -> SavedRecord | None:
    fields = dump_format.parse_file_name(name)
    tags = None
    if "%" in name or "___tag_" in name or dump_format.file_name(fields) != name:  # the name may not tell all
        with contextlib.suppress(UnreadableRecord):
            meta = files.load(run.path(name)).meta
            if "name" in meta:
                fields = meta
                tags = files.ours(meta).get("tags")
    if not isinstance(tags, dict):
        tags = {key: value for key, value in fields.items() if key not in _NOT_TAGS}
    return _record(name, fields, tags, {})


def _record(file: str | None, fields: Mapping[str, object], tags: Tags, entry: IndexLine) -> SavedRecord | None:
    step = dump_format.step_of(fields)
    rank = fields.get("rank")
    index = fields.get("dump_index")
    if not (isinstance(step, int) and isinstance(rank, int) and isinstance(index, int) and "name" in fields):
        return None
    texts = {str(key): _text(value) for key, value in tags.items()}
    if texts.get("recompute_status") in ("disabled", "original"):  # the ordinary pass, untagged in the older layout
        del texts["recompute_status"]
    for key in dump_format.AXIS_RANKS:  # these say where a record was made, not which tensor it is
        texts.pop(key, None)
    return SavedRecord(file, str(fields["name"]), step, rank, index, texts, entry)


def _text(tag: object) -> str:
    """The same from a file's name as from the index, where JSON has made lists of tuples."""
    text = str(tag)
    is_sequence = text[:1] + text[-1:] in ("()", "[]")
    return text.replace(",)", ")").replace("(", "[").replace(")", "]") if is_sequence else text
