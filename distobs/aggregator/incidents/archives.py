"""Unpacks the wrappings in which people pass a bundle on: gzip, tar and zip."""

from __future__ import annotations

import gzip
import os
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

MAX_UNPACKED_BYTES = 4 << 30  # of all layers together
MAX_MEMBERS = 100_000
SUFFIXES = (".zip", ".gz", ".tar", ".tgz")
GZIP_CONTENT = "content"  # the name of the one file that a gzipped file unpacks to
_CHUNK_BYTES = 1 << 20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError, ValueError)


class ArchiveError(Exception):
    """Its text follows the archive's name."""


def kind_of(path: Path) -> str | None:
    """Whether it is gzip, tar or zip, by its first bytes, since mail and chat rename files.

    A gzipped file counts only if another archive is inside: flight-recorder dumps may be gzipped too.
    """
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            kind = _kind_by_head(file.read(tarfile.BLOCKSIZE))
        if kind == "gzip":
            with gzip.open(path) as inner:
                return kind if _kind_by_head(inner.read(tarfile.BLOCKSIZE)) else None
    except (OSError, *_DAMAGE):
        return None
    return kind


def _kind_by_head(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head.startswith(b"ustar", 257):
        return "tar"
    return "zip" if head.startswith(b"PK") else None


class Unpacker:
    """Writes only regular files with wanted names, and only inside the folder that it is given.

    It counts bytes and members over all the archives of one search, in one thread.
    """

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._bytes = 0
        self._members = 0

    def unpack(self, path: Path, folder: Path) -> None:
        kind = kind_of(path)
        try:
            if kind == "gzip":
                with gzip.open(path) as inner:
                    self._write(inner, folder / GZIP_CONTENT, path.stat().st_mtime)
            elif kind == "tar":
                self._untar(path, folder)
            else:
                self._unzip(path, folder)
        except (*_DAMAGE, OverflowError, MemoryError) as error:
            raise ArchiveError(f"is cut short or damaged ({error})") from None
        except OSError as error:
            raise ArchiveError(f"cannot be unpacked: {error.strerror or error}") from None

    def _untar(self, path: Path, folder: Path) -> None:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                target = self._target(member.name, folder)
                content = archive.extractfile(member) if target and member.isfile() else None
                if target and content:
                    self._write(content, target, member.mtime)
            # tarfile takes a cut between two members for the end, and the newest bundle may be what is missing.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("its end is missing")

    def _unzip(self, path: Path, folder: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                target = self._target(member.filename, folder)
                if target is None or member.is_dir() or stat.S_ISLNK(member.external_attr >> 16):
                    continue
                # zipfile unpacks the other methods whole, whatever size the archive claims.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ArchiveError("is packed by another method than deflate")
                with archive.open(member) as content:
                    self._write(content, target, time.mktime((*member.date_time, 0, 0, -1)))

    def _target(self, name: str, folder: Path) -> Path | None:
        self._members += 1
        if self._members > MAX_MEMBERS:
            raise ArchiveError(f"has more than {MAX_MEMBERS:,} members, the limit for an archive")
        # Windows writes backslashes, and macOS adds a `._NAME` for each file.
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if not parts or parts[-1].startswith("._") or not self._is_wanted(parts[-1]):
            return None
        return folder.joinpath(*parts)

    def _write(self, content: IO[bytes] | gzip.GzipFile, target: Path, modified_at: float) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            while chunk := content.read(_CHUNK_BYTES):
                self._bytes += len(chunk)
                if self._bytes > MAX_UNPACKED_BYTES:
                    raise ArchiveError(f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
                file.write(chunk)
        os.utime(target, (modified_at, modified_at))
