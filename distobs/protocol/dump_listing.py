"""What a rank has dumped, as its agent lists it for the aggregator."""

from typing import Any, TypedDict


class DumpRow(TypedDict):
    step: int
    dump_index: int
    name: str
    kind: str
    tags: str
    bytes: int
    file: str | None
    stats: dict[str, Any] | None  # as the dump's index has them


class DumpListing(TypedDict):
    rows: list[DumpRow]
    more: bool
    error: str
