"""A file's bytes as plain data: pickle or JSON, perhaps gzipped, perhaps cut short."""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

MAX_FILE_BYTES = 256 << 20
GZIP = b"\x1f\x8b"
_ENTRIES = re.compile(r'"entries"\s*:\s*\[|^\s*\[')
_BETWEEN = re.compile(r"[\s,]*")


class UnreadableDump(Exception):
    """The message continues a sentence about the file."""


class DecodedFile(NamedTuple):
    content: Any  # whatever the file holds
    whole: bool


class _PlainUnpickler(pickle.Unpickler):
    """With no class or function to be had, a pickle can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableDump(f"names the Python object {module[:60]}.{name[:60]}, and a dump holds only plain data")


class _SalvagingUnpickler(pickle._Unpickler):
    """The slow unpickler, whose stacks can be read after it has failed. No public interface gives what it had read."""

    stack: list[Any]
    metastack: list[list[Any]]
    find_class = _PlainUnpickler.find_class


def unzip(data: bytes, most: int) -> bytes:
    """Unpacks up to `most` bytes. Unlike the gzip module, it gives what there is of a stream that ends early."""
    return zlib.decompressobj(wbits=31).decompress(data, most)


def load(path: Path) -> DecodedFile:
    """Reads a dump. Call it only in a process whose memory and time are limited."""
    with path.open("rb") as file:
        data = file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    if data.startswith(GZIP):
        data = unzip(data, MAX_FILE_BYTES + 1)
    if not data:
        raise UnreadableDump("is empty")
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableDump(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
    content, whole = _decode(data)
    if isinstance(content, bytes | str):  # torch returns a dump encoded, and the script encoded it again
        content, whole = _decode(content.encode() if isinstance(content, str) else content)
    if isinstance(content, list):  # the first format had nothing but entries
        content = {"entries": content}
    if not whole and not content.get("entries"):
        raise UnreadableDump("is cut short or damaged before its first entry")
    if not isinstance(content, dict) or not content.keys() & {"entries", "pg_config", "pg_status"}:
        raise UnreadableDump("is not a flight-recorder dump")
    return DecodedFile(content, whole)


def _decode(data: bytes) -> DecodedFile:
    if data.startswith(b"\x80"):
        try:
            # Without a buffer to peek into, the unpickler would call read() for each opcode.
            return DecodedFile(_PlainUnpickler(io.BufferedReader(io.BytesIO(data), 1 << 17)).load(), whole=True)
        except (pickle.UnpicklingError, EOFError, ValueError):
            return DecodedFile(_salvage_pickle(data), whole=False)
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        return DecodedFile(msgspec.json.decode(data), whole=True)
    except ValueError:
        return DecodedFile(_salvage_json(data.decode(errors="replace")), whole=False)


def _salvage_pickle(data: bytes) -> dict[str, Any]:
    unpickler = _SalvagingUnpickler(io.BytesIO(data))
    with contextlib.suppress(Exception):
        unpickler.load()
    # Each container that is still open has a level: the dump itself, then its fields, then its entries.
    levels = [*unpickler.metastack, unpickler.stack, [], []]
    if levels[0] and isinstance(levels[0][0], list):
        return {"entries": levels[0][0] + _finished(levels[1])}
    fields = levels[1]
    content = {key: value for key, value in zip(fields[::2], fields[1::2], strict=False) if isinstance(key, str)}
    if fields[-2:-1] == ["entries"] and isinstance(fields[-1], list):
        content["entries"] = fields[-1] + _finished(levels[2])
    return content


def _finished(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if isinstance(entry, dict) and entry]


def _salvage_json(text: str) -> dict[str, Any]:
    entries: list[Any] = []
    if start := _ENTRIES.search(text):
        decoder = json.JSONDecoder()
        place = start.end()
        with contextlib.suppress(ValueError):
            while gap := _BETWEEN.match(text, place):
                entry, place = decoder.raw_decode(text, gap.end())
                entries.append(entry)
    return {"entries": entries}
