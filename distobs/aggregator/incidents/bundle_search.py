"""Finds the newest bundle in whatever people hand over: a zip, an unzipped one, a folder, or an archive of those."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from distobs.aggregator.incidents import archives, bundle
from distobs.aggregator.incidents.bundle import Bundle, BundleError

MAX_FOLDER_DEPTH = 3
MAX_LAYERS = 4  # of archives in archives
_NAME = re.compile(r"incident-\d+(-\w+|)")
_MEMBERS = ("manifest.json", "snapshot.json", "findings.json", "stacks.txt", "environment.json", bundle.STDERR)


@dataclass
class _FoundBundle:
    path: Path  # a zip file or a folder, perhaps a temporary one
    shown: Path  # where the user knows it to be
    node: str  # of a bundle that an agent saved on its own

    def created(self) -> str:
        """The bundle's own time, since a copy has another. A damaged one has only its file's."""
        try:
            return bundle.read_manifest(self.path).created
        except BundleError:
            return datetime.fromtimestamp(self.path.stat().st_mtime, timezone.utc).isoformat()

    def read(self) -> Bundle:
        return bundle.read(self.path, self.shown)


def is_meant_as_bundle(path: Path) -> bool:
    """Of a file: whether it is a bundle's member, or is named or begins as an archive."""
    return path.suffix == ".zip" or _is_member(path) or archives.kind_of(path) is not None


def read_newest(path: Path) -> Bundle | None:
    """The newest bundle there, or None. Those that agents saved on their own are merged."""
    path = path.parent if _is_member(path) else path
    try:
        with tempfile.TemporaryDirectory(prefix="distobs-bundle-") as scratch:
            search = _BundleSearch(Path(scratch))
            found = list(search.in_folder(path, path, 0) if path.is_dir() else search.in_file(path, path, 0))
            found.sort(key=lambda each: (each.created(), each.path.stat().st_mtime, each.shown), reverse=True)
            return _merged(found) if found else None
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror or error}") from None


def _merged(newest_first: list[_FoundBundle]) -> Bundle:
    first = newest_first[0]
    newest = first.read()
    if not newest.snapshot.partial:
        return newest
    by_node = {first.node: newest}
    for other in newest_first:
        if other.node and other.node not in by_node and _run_of(other) == _run_of(first):
            with contextlib.suppress(BundleError):
                by_node[other.node] = other.read()
    run = (newest.snapshot.run_id, newest.snapshot.attempt)
    same_run = [each for each in by_node.values() if (each.snapshot.run_id, each.snapshot.attempt) == run]
    return bundle.merge(same_run) if len(same_run) > 1 else newest


def _run_of(found: _FoundBundle) -> str:
    """The name of the run's folder, of which each node may have its own."""
    return next((part for part in reversed(found.shown.parts) if not _NAME.match(part)), "")


class _BundleSearch:
    """One search, in one thread. It unpacks the archives that it meets into a scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._unpacker = archives.Unpacker(lambda name: name in _MEMBERS or name.endswith(archives.SUFFIXES))

    def in_file(self, path: Path, shown: Path, layer: int) -> Iterator[_FoundBundle]:
        kind = archives.kind_of(path)
        if kind is None or (kind == "zip" and bundle.is_zipped(path)):
            yield _found(path, shown)  # reading it will say what is wrong with it, if anything is
            return
        if layer == MAX_LAYERS:
            raise BundleError(f"{shown} is inside {MAX_LAYERS} archives, which is the limit")
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            self._unpacker.unpack(path, folder)
        except archives.ArchiveError as error:
            if layer and _NAME.match(path.name):  # as in a folder, a damaged bundle matters only if it is the newest
                yield _found(path, shown)
                return
            raise BundleError(f"{shown} {error}") from None
        content = folder / archives.GZIP_CONTENT
        if content.exists():
            yield from self.in_file(content, shown, layer + 1)
        else:
            yield from self.in_folder(folder, shown, layer + 1)

    def in_folder(self, root: Path, shown_root: Path, layer: int) -> Iterator[_FoundBundle]:
        for name, folders, files in os.walk(root):
            folder = Path(name)
            inside = folder.relative_to(root)
            if not layer and len(inside.parts) == MAX_FOLDER_DEPTH + 1:
                folders.clear()
                files = [file for file in files if file in _MEMBERS]
            if _is_unzipped(folder, files):
                yield _found(folder, shown_root / inside)
            for file in files:
                path = folder / file
                if not file.endswith(archives.SUFFIXES) or file.startswith("._"):
                    continue
                # A folder may hold a data set's archives too, and those are not to be unpacked.
                if _NAME.match(file) or (layer and archives.kind_of(path)) or _is_renamed_bundle(path):
                    yield from self.in_file(path, shown_root / inside / file, layer)


def _found(path: Path, shown: Path) -> _FoundBundle:
    named = next(filter(None, map(_NAME.match, reversed(shown.parts[-2:]))), None)
    return _FoundBundle(path, shown, named[1] if named else "")


def _is_renamed_bundle(path: Path) -> bool:
    with contextlib.suppress(BundleError):
        return path.suffix == ".zip" and bool(bundle.read_manifest(path))
    return False


def _is_member(path: Path) -> bool:
    return path.name in _MEMBERS and path.is_file() and _is_unzipped(path.parent, os.listdir(path.parent))


def _is_unzipped(folder: Path, files: list[str]) -> bool:
    """Whether it holds a bundle, or a part of one, whose flight recorders alone would give another verdict."""
    if "stacks.txt" in files and "environment.json" in files:
        return True
    for name in set(files) & {"manifest.json", "snapshot.json", "findings.json"}:
        with contextlib.suppress(OSError):
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    head = file.read(512)
                if bundle.FORMAT.encode() in head or (b'"run_id"' in head and b'"world_size"' in head):
                    return True
    return False
