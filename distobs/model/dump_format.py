"""The tensor dumper's format on disk: the names of its files, their metadata, and its index.

The types say what the dumper writes. A file may be damaged or SGLang's, so a reader checks what it takes.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast
from urllib.parse import unquote

VERSION = 1
FORMAT = "distobs-dump"
INDEX_PATTERN = "distobs-index-rank*.jsonl"
SUFFIX = ".pt"
SEPARATOR = "___"
MAX_FILE_NAME = 255
# Marks a name or a value that was cut. Escaping never produces it.
SHORTENED = "%~"
KINDS = ("value", "grad", "param", "param_grad")
OLDER_STEP = "forward_pass_id"  # what the older layout calls `step`
AXIS_RANKS = ("pp_rank", "tp_rank", "cp_rank", "ep_rank", "etp_rank")  # in a file's name on request
# The keys of a file's `meta` that no tag may take, in either layout.
RESERVED = frozenset(
    f"{OLDER_STEP} rank dump_index name world_rank world_size dims dims_grad distobs sglang_parallel_info "
    "megatron_parallel_info".split()
)

_COUNTERS = ("step", OLDER_STEP, "rank", "dump_index")
# What a file system, a terminal, or splitting on "___" and "=" would get wrong.
_UNSAFE = re.compile(r"[^ -~]|[/\\%=]|_{3,}|_+\Z")
_DIGEST = 8
# A field is cut by its own length first, so that the same tensor has the same name at every step.
_WIDTHS = (160, 64, 32, 16)
_COUNTERS_WIDTH = 72

Tags = dict[str, Any]  # the script's own


class TensorStats(TypedDict, total=False):
    """`norm`, `min` and `max` are those of the finite values. None if there is none, or nothing was computed."""

    shape: list[int] | None
    dtype: str
    norm: float | None
    min: float | None
    max: float | None
    non_finite: int | None
    hash: str | None


class ShardPlace(TypedDict, total=False):
    """Where a DTensor's local part is in the whole."""

    global_shape: list[int]
    offset: list[int] | None
    mesh: list[Any]  # ranks, nested once for each dimension
    mesh_dim_names: list[str] | None
    coordinate: list[int] | None
    placements: list[str]


class OwnMeta(TypedDict, total=False):
    """A file's `meta["distobs"]`. The other keys of `meta` are SGLang's, and the tags."""

    version: int
    kind: str
    module: str | None
    tags: Tags
    shard: ShardPlace | None


class IndexHeader(TypedDict, total=False):
    format: str
    version: int
    rank: int
    world_size: int


class IndexLine(TypedDict, total=False):
    file: str | None  # None if only statistics were kept
    name: str
    step: int
    rank: int
    dump_index: int
    kind: str
    module: str | None
    tags: Tags
    dims: str | None
    shard: ShardPlace | None
    bytes: int
    stats: TensorStats | None
    layout: str  # "older", or absent


class DumpIndex(NamedTuple):
    header: IndexHeader
    lines: list[IndexLine]


class OtherVersion(Exception):
    """A dump is in a format that this distobs does not read. The message is for the user."""

    def __init__(self, path: str | Path, version: object) -> None:
        found = f"{path} has dump format version {version!r:.20}, and this distobs reads version {VERSION}"
        super().__init__(f"{found}. Upgrade distobs to read it.")


def file_name(fields: Mapping[str, object]) -> str:
    """SGLang's name for a record, with what is unsafe percent-encoded and what is too long cut."""
    pairs = [(_escape(key), _escape(value)) for key, value in fields.items()]
    head = ""
    while pairs and _is_counter(*pairs[0]):
        head += "=".join(pairs.pop(0)) + SEPARATOR
    longest = MAX_FILE_NAME - len(SUFFIX) - max(len(head), _COUNTERS_WIDTH)
    whole = SEPARATOR.join(f"{key}={value}" for key, value in pairs)
    tail = whole
    for width in _WIDTHS:
        if len(tail) > longest:
            tail = SEPARATOR.join(f"{_cut(key, width)}={_cut(value, width)}" for key, value in pairs)
    if len(tail) > longest:
        last = f"{SEPARATOR}more={SHORTENED}{_digest(whole)}"
        tail = tail[: longest - len(last) + len(SEPARATOR)].rpartition(SEPARATOR)[0] + last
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


def step_of(fields: Mapping[str, object]) -> object:
    return fields.get(OLDER_STEP, fields.get("step"))


def index_name(rank: int, pid: int) -> str:
    return INDEX_PATTERN.replace("*", f"{rank}-{pid}")


def read_index(path: str | Path) -> DumpIndex:
    """Leaves out the lines that are cut short or damaged. Raises ValueError if it is no index, or OtherVersion."""
    with open(path, "rb") as file:
        header = _object(file.readline())
        if header is None or header.get("format") != FORMAT:
            raise ValueError(f"{path} is not the index of a dump")
        if header.get("version") != VERSION:
            raise OtherVersion(path, header.get("version"))
        lines = [cast(IndexLine, line) for line in map(_object, file) if line is not None]
    return DumpIndex(cast(IndexHeader, header), lines)


def without_baseless_norm(stats: TensorStats) -> TensorStats:
    """Over no finite values the norm is 0, which reads as a tensor of zeros. Older indexes hold that 0."""
    shape = stats.get("shape")
    if stats.get("norm") != 0 or not isinstance(shape, list) or not all(isinstance(size, int) for size in shape):
        return stats
    return stats | {"norm": None} if stats.get("non_finite") == math.prod(shape) else stats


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
