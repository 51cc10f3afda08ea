"""Finds the dumps in a folder, the rank of each, and which of them were taken together."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from distobs.model.ranks import MAX_WORLD_SIZE
from distobs.unwatched.flight_recorder.decoding import GZIP, unzip

MAX_DEPTH = 4
MAX_FILES = 200_000
_HEAD_BYTES = 1 << 16
_ENDINGS = re.compile(r"(\.(json|pkl|pickle|gz))+$", re.I)
_NAMED_RANK = re.compile(r"(?<!local)(?<!local[_-])(?<!node[_-])rank[_=.-]?([0-9]+)", re.I)
_NUMBER = re.compile(r"([0-9]+)")
_TORCH_NAME = re.compile(r"trace_rank_[0-9]+$")
_FIELDS = re.compile(rb"pg_config|pg_status|comm_lib_version|profiling_name|seq_id")
_START = re.compile(rb"\x80[\x02-\x05]|(\xef\xbb\xbf)?\s*[\[{\"]")


class RecordingError(Exception):
    """The dumps cannot be examined. The message is for the user."""


@dataclass(frozen=True)
class DumpFile:
    path: Path
    rank: int | None
    pattern: str  # its name without the rank and the format
    written: float
    is_dump: bool  # by its first bytes
    is_pickle: bool

    @property
    def has_torch_name(self) -> bool:
        return bool(_TORCH_NAME.search(_ENDINGS.sub("", self.path.name)))


class _RankInName(NamedTuple):
    rank: int | None
    pattern: str


@dataclass
class DumpSet:
    """The dumps that one job's ranks wrote at one time."""

    root: Path
    word: str  # what stands before the rank in its names
    files: dict[int, list[DumpFile]] = field(default_factory=dict)  # a rank's copies, the best first
    written: float = 0.0
    unnumbered: list[Path] = field(default_factory=list)

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    @property
    def example(self) -> str:
        return self.name(self.files[min(self.files)][0].path)


def dump_files(path: Path) -> Iterator[DumpFile]:
    """Dumps, and the files that may be damaged ones because their names hold a number."""
    for found in _walk(path) if path.is_dir() else [path]:
        try:
            status = found.stat()
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode):
            head = _head(found)
            rank, pattern = _rank_in(found)
            is_dump = bool(_START.match(head) and _FIELDS.search(head))
            if is_dump or rank is not None:
                yield DumpFile(found, rank, pattern, status.st_mtime, is_dump, head.startswith(b"\x80"))


def _walk(root: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    seen = 0
    for folder, folders, names in os.walk(root):
        deeper = len(Path(folder).parts) - len(root.parts) < depth
        folders[:] = sorted(name for name in folders if deeper and not name.startswith("."))
        seen += len(names) + 1
        if seen > MAX_FILES:
            raise RecordingError(f"{root} holds more than {MAX_FILES:,} files; name the folder of the dumps")
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return unzip(head, _HEAD_BYTES) if head.startswith(GZIP) else head
    except (OSError, zlib.error):
        return b""


def _rank_in(path: Path) -> _RankInName:
    """The number after `rank` in its name, or in a folder such as rank_3; failing that, the last number of its name."""
    name = _ENDINGS.sub("", path.name)
    in_folder = f"{path.parent.name}/{name}" if _NAMED_RANK.fullmatch(path.parent.name) else ""
    for text, expression in ((name, _NAMED_RANK), (in_folder, _NAMED_RANK), (name, _NUMBER)):
        if matches := list(expression.finditer(text)):
            start, end = matches[-1].span(1)
            rank = int(matches[-1][1])
            return _RankInName(rank if rank < MAX_WORLD_SIZE else None, f"{text[:start]}*{text[end:]}")
    return _RankInName(None, name)


def find_sets(path: Path) -> list[DumpSet]:
    """The sets of dumps in a folder, the newest first. For a file, its own set alone."""
    if not path.exists():
        raise RecordingError(f"{path} does not exist")
    if path.is_dir():
        root = path
        paths = [path]
    elif "/" in _rank_in(path).pattern:  # each rank has a folder
        root = path.parent.parent
        paths = [each for each in _walk(root, depth=1) if each.name == path.name]
    else:
        root = path.parent
        paths = list(_walk(root, depth=0))
    files = [file for each in paths for file in dump_files(each)]
    patterns = {file.pattern for file in files if file.is_dump or file.has_torch_name}
    families: dict[tuple[Path, str], DumpSet] = {}
    for file in sorted(files, key=lambda file: (not file.is_dump, not file.is_pickle)):
        if file.rank is not None and file.pattern in patterns:
            word = re.findall(r"[a-z]+", file.pattern.partition("*")[0].lower())[-1:]
            family = families.setdefault((file.path.parent, file.pattern), DumpSet(root, "".join(word)))
            family.files.setdefault(file.rank, []).append(file)
            family.written = max(family.written, file.written)
    sets = _merge_upwards(root, families)
    if root is not path:
        sets = [each for each in sets if any(file.path == path for copies in each.files.values() for file in copies)]
    unnumbered = [file.path for file in files if file.rank is None]
    if not sets and unnumbered:
        raise RecordingError(f"the name of {unnumbered[0]} holds no rank; name the dumps like trace_rank_0")
    if not sets:
        raise RecordingError(f"there is no flight-recorder dump at {path}")
    for each in sets:
        each.unnumbered = unnumbered
    return sets


def _merge_upwards(root: Path, families: dict[tuple[Path, str], DumpSet]) -> list[DumpSet]:
    """Files of different ranks belong together, and those in the nearest folders first: hosts before attempts."""
    folders: dict[Path, list[DumpSet]] = {root: []}
    for (folder, _), family in families.items():
        folders.setdefault(folder, []).append(family)
    for depth in range(len(root.parts) + MAX_DEPTH, len(root.parts), -1):
        for folder in [folder for folder in folders if len(folder.parts) == depth]:
            folders.setdefault(folder.parent, []).extend(_merge(folders.pop(folder)))
    return _merge(folders[root])


def _merge(parts: list[DumpSet]) -> list[DumpSet]:
    sets: list[DumpSet] = []
    for part in sorted(parts, key=lambda part: -part.written):
        for each in sets:
            if each.word == part.word and each.files.keys().isdisjoint(part.files):
                each.files |= part.files
                break
        else:
            sets.append(part)
    return sets
