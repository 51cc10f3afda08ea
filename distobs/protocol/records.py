"""What the probe writes into a rank's table. Its lines have no checksum, so a damaged one is known by its shape."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from distobs.model import secrets
from distobs.protocol import layout

_Number = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Frames = list[tuple[str, _Number, str]]


class _Error(Struct):
    type: str
    message: str
    frames: _Frames
    causes: list[str]
    step: _Number


class _Call(Struct):
    op: str
    channel: str
    peer: _Number | None
    frames: _Frames
    via: str
    api: str
    handling: _Error | None = None


class _Channel(Struct):
    name: str
    group: str
    kind: str
    peer: _Number | None
    tag: _Number
    cell: Annotated[int, Meta(ge=layout.FIXED_CELLS, le=layout.CELL_COUNT - 2)]


class _Group(Struct):
    name: str
    members: list[tuple[_Number, _Number, _Number]]
    label: str
    prior: _Number
    frames: _Frames


class _Tensor(Struct):
    dtype: str
    shape: list[int] | None
    bytes: _Number = 0


class _Span(Struct):
    name: str
    attributes: dict[str, Any] = {}


# Metrics' records are not here: each collector fails alone.
_SHAPES: dict[str, type] = {"call": _Call, "channel": _Channel, "group": _Group, "tensor": _Tensor, "span": _Span}


def checked(line: object) -> tuple[str, int, dict[str, Any]]:
    """A line's kind, number and record. Raises ValueError."""
    kind, number, record = msgspec.convert(line, tuple[str, int, dict[str, Any]])
    if kind in _SHAPES:
        msgspec.convert(record, _SHAPES[kind])
    if kind == "span":
        _mask_span(record)
    return kind, number, record


def _mask_span(record: dict[str, Any]) -> None:
    """Its name and attributes may hold the script's text, on their way to the timeline and to OTLP."""
    record["name"] = secrets.mask_text(record["name"])
    attributes = record.get("attributes", {})
    for name, value in attributes.items():
        if isinstance(value, str):
            attributes[name] = secrets.mask_text(value)
