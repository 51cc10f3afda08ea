"""The incident bundle: a zip of JSON documents, from which the rules can be run again without torch."""

from __future__ import annotations

import codecs
import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import msgspec

from distobs.diagnosis.rules import all_kinds
from distobs.model.findings import Diagnosis
from distobs.model.masking.secrets import mask_command
from distobs.model.snapshot import LostNode, Snapshot
from distobs.protocol.validation import UnsoundError, check_snapshot

FORMAT = "distobs-incident"
VERSION = 1
MAX_FILE_BYTES = 256 << 20
MAX_SNAPSHOT_BYTES = 1 << 30
MAX_ATTACHED_BYTES = 128 << 20
MAX_STDERR_BYTES = 2 << 20
MAX_ENVIRONMENT_BYTES = 16 << 20
MAX_COMMAND_CHARACTERS = 16_000
STDERR = "stderr.txt"
Document = TypeVar("Document")
_Members = zipfile.ZipFile | Path


class BundleError(Exception):
    pass


class Manifest(msgspec.Struct):
    format: str
    version: int
    created: str = ""  # ISO 8601, UTC
    written_by: str = ""
    left_out: list[str] = []
    command: list[str] = []  # the first culprit's, or else the first rank's; masked


class _Environment(msgspec.Struct):
    """Of one rank, in environment.json."""

    command: list[str] = []


@dataclass
class Bundle:
    manifest: Manifest
    snapshot: Snapshot
    paths: list[Path] = field(default_factory=list)
    stderr: str = ""  # the last lines of the ranks' files
    command: list[str] = field(default_factory=list)


def shortened(command: list[str]) -> list[str]:
    """The arguments that fit in the limit, and a mark if there were more."""
    lengths = accumulate(len(argument) + 1 for argument in command)
    kept = [argument for argument, length in zip(command, lengths, strict=True) if length <= MAX_COMMAND_CHARACTERS]
    return kept if len(kept) == len(command) else [*kept, "..."]


def pack(manifest: Manifest, snapshot: Snapshot, diagnosis: Diagnosis, attachments: dict[str, bytes]) -> bytes:
    """The zip. Attachments are for people and other tools; those over the limit are only named in the manifest."""
    buffer = io.BytesIO()
    free_bytes = MAX_ATTACHED_BYTES
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        archive.writestr("findings.json", msgspec.json.format(msgspec.json.encode(diagnosis)))
        archive.writestr("snapshot.json", msgspec.json.encode(snapshot))
        for name, content in attachments.items():
            if len(content) > free_bytes:
                manifest.left_out.append(name)
                continue
            free_bytes -= len(content)
            archive.writestr(name, content)
        archive.writestr("manifest.json", msgspec.json.format(msgspec.json.encode(manifest)))
    return buffer.getvalue()


def read(path: Path, shown: Path | None = None) -> Bundle:
    """Reads a zip file, or the folder that it was unzipped to. Messages call it `shown`."""
    shown = shown or path
    with _opened(path, shown) as members:
        manifest = _manifest(members, shown)
        snapshot = _document(members, "snapshot.json", Snapshot, MAX_SNAPSHOT_BYTES, shown)
        stderr = _stderr(members)
        command = shortened(mask_command(shortened(manifest.command or _first_command(members, shown))))
    try:
        check_snapshot(snapshot)
        if any(finding.kind not in all_kinds() for finding in snapshot.proven):
            raise UnsoundError("a finding is of no known kind")
    except UnsoundError as error:
        raise BundleError(f"{shown} is damaged: its snapshot contradicts itself ({error})") from None
    return Bundle(manifest, snapshot, [shown], stderr, command)


def read_manifest(path: Path) -> Manifest:
    with _opened(path, path) as members:
        return _manifest(members, path)


def is_zipped(path: Path) -> bool:
    """Whether it is a zip file with a bundle's members at its top, and no archive that only holds bundles."""
    with contextlib.suppress(BundleError), _opened(path, path) as members:
        return _has(members, "manifest.json") or _has(members, "snapshot.json")
    return False


@contextlib.contextmanager
def _opened(path: Path, shown: Path) -> Iterator[_Members]:
    try:
        if path.is_dir():
            yield path
            return
        if not path.is_file():
            raise BundleError(f"{shown} is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BundleError(f"{shown} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a bundle")
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        with path.open("rb") as file:
            begins_as_archive = file.read(2) in (b"PK", b"P", b"\x1f\x8b", b"")
        problem = f"cut short or damaged ({error})" if begins_as_archive else "not an incident bundle"
        raise BundleError(f"{shown} is {problem}") from None
    except OSError as error:
        raise BundleError(f"{shown} cannot be read: {error.strerror or error}") from None


def _has(members: _Members, name: str) -> bool:
    return (members / name).is_file() if isinstance(members, Path) else name in members.namelist()


def _manifest(members: _Members, shown: Path) -> Manifest:
    try:
        manifest = _document(members, "manifest.json", Manifest, 1 << 22, shown)
    except BundleError:
        if isinstance(members, Path) or _has(members, "snapshot.json"):
            raise
        raise BundleError(f"{shown} is not an incident bundle") from None
    if manifest.format != FORMAT or manifest.version < 1:
        raise BundleError(f"{shown} is not an incident bundle")
    if manifest.version > VERSION:
        raise BundleError(
            f"{shown} has format version {manifest.version}, and this distobs reads up to {VERSION}: upgrade it"
        )
    return manifest


def _document(members: _Members, name: str, kind: type[Document], limit: int, shown: Path) -> Document:
    if not _has(members, name):
        raise BundleError(f"{shown} is not an incident bundle, only a part of one: it has no {name}")
    if isinstance(members, Path):
        size = (members / name).stat().st_size
    else:
        size = members.getinfo(name).file_size
        # zipfile unpacks the other methods whole, whatever size the archive claims.
        if members.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BundleError(f"{name} in {shown} is packed by another method than deflate")
    if size > limit:
        raise BundleError(f"{name} in {shown} unpacks to more than the limit of {limit >> 20} MiB")
    try:
        with (members / name).open("rb") if isinstance(members, Path) else members.open(name) as member:
            return msgspec.json.decode(member.read(size).removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BundleError(f"{shown} is damaged: in {name}, {error}") from None


def _stderr(members: _Members) -> str:
    """The verdict does not need it, so a damaged one is left out."""
    with contextlib.suppress(KeyError, OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        if isinstance(members, Path):
            is_readable = _has(members, STDERR)
        else:
            is_readable = members.getinfo(STDERR).compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if is_readable:
            with (members / STDERR).open("rb") if isinstance(members, Path) else members.open(STDERR) as member:
                return member.read(MAX_STDERR_BYTES).decode(errors="replace")
    return ""


def _first_command(members: _Members, shown: Path) -> list[str]:
    """For an older bundle, whose manifest has none. The verdict does not need it either."""
    with contextlib.suppress(BundleError, OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        by_rank = _document(members, "environment.json", dict[int, _Environment], MAX_ENVIRONMENT_BYTES, shown)
        return next((each.command for _, each in sorted(by_rank.items()) if each.command), [])
    return []


def merge(bundles: list[Bundle]) -> Bundle:
    """Joins what agents saved on their own after they lost the aggregator. The newest comes first, and wins."""
    first = bundles[0]
    snapshot = msgspec.structs.replace(first.snapshot, ranks={}, details={}, lost=[])
    for bundle in reversed(bundles):
        snapshot.ranks |= bundle.snapshot.ranks
        snapshot.details |= bundle.snapshot.details
    nodes = {(node.host, *node.ranks): node for bundle in reversed(bundles) for node in bundle.snapshot.lost}
    for node in nodes.values():
        if unknown := [rank for rank in node.ranks if rank not in snapshot.ranks]:
            snapshot.lost.append(LostNode(node.host, unknown, node.silent_for))
    snapshot.partial = len(snapshot.ranks) + sum(len(node.ranks) for node in snapshot.lost) < snapshot.world_size
    stderr = "\n".join(bundle.stderr for bundle in bundles if bundle.stderr)[:MAX_STDERR_BYTES]
    paths = [path for bundle in bundles for path in bundle.paths]
    return Bundle(first.manifest, snapshot, paths, stderr, first.command)
