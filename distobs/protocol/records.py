"""What a rank appends to its table: `recorder.describe` writes a record, `RankFile.records` reads those of a kind.

The table's lines have no checksum, so a damaged one is known by its shape.
"""

from typing import Annotated, Any, Generic, TypedDict, TypeVar

from distobs.protocol import layout
from distobs.protocol.shapes import Bounds, Int64, RawError, RawFrame

Fields = TypeVar("Fields")


class RecordKind(Generic[Fields]):
    """The name that a kind's lines begin with, and the type of its records."""

    def __init__(self, name: str, shape: type[Fields]) -> None:
        self.name = name
        self.shape = shape


class _CallDetails(TypedDict, total=False):
    handling: RawError
    reduction: str


class CallRecord(_CallDetails):
    """See `snapshot.Call`."""

    op: str
    channel: str
    peer: Int64 | None
    frames: list[RawFrame]
    via: str
    api: str


class ChannelRecord(TypedDict):
    """See `snapshot.Channel`."""

    name: str
    group: str
    kind: str
    peer: Int64 | None
    tag: Int64
    cell: Annotated[int, Bounds(layout.FIXED_CELLS, layout.CELL_COUNT - 2)]  # its count; the next has its checksum


class GroupRecord(TypedDict):
    """See `snapshot.Group`."""

    name: str
    members: list[tuple[Int64, Int64, Int64]]
    label: str
    prior: Int64
    frames: list[RawFrame]


class _TensorDetails(TypedDict, total=False):
    bytes: Int64


class TensorRecord(_TensorDetails):
    dtype: str
    shape: list[int] | None


class _SpanDetails(TypedDict, total=False):
    attributes: dict[str, str | int | float | bool]


class SpanRecord(_SpanDetails):
    name: str


class SeriesRecord(TypedDict):
    """One series of a metric, whose values lie in the cells from `cell` on."""

    kind: str
    name: str
    help: str
    buckets: tuple[float, ...]
    while_alive: bool  # it is not exported once the rank has ended
    labels: dict[str, str]
    cell: Annotated[int, Bounds(layout.FIXED_CELLS, layout.CELL_COUNT - 1)]


class SplitsRecord(TypedDict):
    """Where a channel's latest all-to-all splits lie. An entry is an operation's number, sends and receives."""

    channel: str
    members: Annotated[int, Bounds(1, layout.CELL_COUNT)]
    entries: Annotated[int, Bounds(1, layout.CELL_COUNT)]
    cell: Annotated[int, Bounds(layout.FIXED_CELLS, layout.CELL_COUNT - 1)]


CALL = RecordKind("call", CallRecord)
CHANNEL = RecordKind("channel", ChannelRecord)
GROUP = RecordKind("group", GroupRecord)
TENSOR = RecordKind("tensor", TensorRecord)
SPAN = RecordKind("span", SpanRecord)
SERIES = RecordKind("series", SeriesRecord)
SPLITS = RecordKind("splits", SplitsRecord)

ALL: tuple[RecordKind[Any], ...] = (CALL, CHANNEL, GROUP, TENSOR, SPAN, SERIES, SPLITS)
