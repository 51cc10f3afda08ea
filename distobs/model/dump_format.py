"""The tensor dumper's format on disk: the names of its files, and its index."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

VERSION = 1
FORMAT = "distobs-dump"
INDEX_PATTERN = "distobs-index-rank*.jsonl"
SUFFIX = ".pt"
SEPARATOR = "___"
MAX_FILE_NAME = 255
# Marks a name or a value that was cut. Escaping never produces it.
SHORTENED = "%~"

_COUNTERS = ("step", "forward_pass_id", "rank", "dump_index")
# What a file system, a terminal, or splitting on "___" and "=" would get wrong.
_UNSAFE = re.compile(r"[^ -~]|[/\\%=]|_{3,}|_+\Z")
_DIGEST = 8
# A field is cut by its own length first, so that the same tensor has the same name at every step.
_WIDTHS = (160, 64, 32, 16)
_COUNTERS_ROOM = 72


def file_name(fields: Mapping[str, object]) -> str:
    """SGLang's name for a record, with what is unsafe percent-encoded and what is too long cut."""
    pairs = [(_escape(key), _escape(value)) for key, value in fields.items()]
    head = ""
    while pairs and _is_counter(*pairs[0]):
        head += "=".join(pairs.pop(0)) + SEPARATOR
    room = MAX_FILE_NAME - len(SUFFIX) - max(len(head), _COUNTERS_ROOM)
    tail = whole = SEPARATOR.join(f"{key}={value}" for key, value in pairs)
    for width in _WIDTHS:
        if len(tail) <= room:
            break
        tail = SEPARATOR.join(f"{_cut(key, width)}={_cut(value, width)}" for key, value in pairs)
    if len(tail) > room:
        last = f"{SEPARATOR}more={SHORTENED}{_digest(whole)}"
        tail = tail[: room - len(last) + len(SEPARATOR)].rpartition(SEPARATOR)[0] + last
    return (head + tail).removesuffix(SEPARATOR) + SUFFIX


def parse_file_name(name: str) -> dict[str, Any]:
    """The fields in a file's name: step, rank and index as numbers, the others as text.

    Empty if the name holds none. If `SHORTENED` is in the name, only the file has them in full.
    """
    fields: dict[str, Any] = {}
    for part in name.removesuffix(SUFFIX).split(SEPARATOR):
        key, equals, value = part.partition("=")
        if equals:
            fields[_unescape(key)] = int(value) if _is_counter(key, value) else _unescape(value)
    return fields


def index_name(rank: int, pid: int) -> str:
    return INDEX_PATTERN.replace("*", f"{rank}-{pid}")


def read_index(path: str | Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """An index's first line and its records, without the lines that are cut short or damaged.

    Raises ValueError if the file is not an index, or is of a later version.
    """
    with open(path, "rb") as lines:
        header = _object(lines.readline())
        if header is None or header.get("format") != FORMAT:
            raise ValueError(f"{path} is not the index of a dump")
        if header.get("version") != VERSION:
            raise ValueError(
                f"{path} has format version {header.get('version')!r}, and this distobs reads version {VERSION}"
            )
        return header, [record for line in lines if (record := _object(line)) is not None]


def _object(line: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _is_counter(key: str, value: str) -> bool:
    """Counters are never cut, so only a number of a counter's size is one."""
    return key in _COUNTERS and re.fullmatch(r"-?[0-9]{1,20}", value) is not None


def _escape(value: object) -> str:
    return _UNSAFE.sub(_percent, str(value))


def _percent(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))


def _unescape(text: str) -> str:
    try:
        return unquote(text, errors="surrogatepass")
    except UnicodeDecodeError:
        return text


def _cut(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return text[: width - len(SHORTENED) - _DIGEST] + SHORTENED + _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST]
