"""How large spans are as OTLP, and how the ranks share one trace. The sizes are upper bounds, and need no protobuf."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from distobs.export.otlp_settings import OtlpSettings
from distobs.model.spans import MAX_TRACE_RANKS, Attributes

# Tempo drops what a trace has beyond 5 MB. We promise 4 MB, and the rest of that is for the root.
RANKS_BYTES = 3_900_000
LEAST_RANK_BYTES = 12_000  # holds a rank's own span with the longest error, and its phases
_SPAN_BYTES = 80  # its ids, times, kind and status, and the lengths of its parts
_ATTRIBUTE_BYTES = 12
_NUMBER_BYTES = 8
_SDK_BYTES = 200  # the scope, and the attributes that name the SDK


class SpanContent(Protocol):
    name: str
    attributes: Attributes
    error: str | None


def _text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="backslashreplace"))


def _attribute_bytes(attributes: Mapping[str, object]) -> int:
    values = (_text_bytes(value) if isinstance(value, str) else _NUMBER_BYTES for value in attributes.values())
    return sum(values) + sum(map(_text_bytes, attributes)) + _ATTRIBUTE_BYTES * len(attributes)


def resource_bytes(settings: OtlpSettings, resource: Attributes) -> int:
    return _SDK_BYTES + _attribute_bytes(settings.resource) + _attribute_bytes(resource)


def even_share(world_size: int) -> int:
    """What each rank gets where none comes first."""
    return RANKS_BYTES // min(max(1, world_size), MAX_TRACE_RANKS)


class SpanBudget(NamedTuple):
    """The bytes that one rank may take of one trace."""

    most: int = RANKS_BYTES
    resource: int = 0  # its size; each batch that holds some of the rank's spans repeats it
    batch: int = 1
    is_whole: bool = False  # only the bytes limit its spans, and not their number

    @property
    def fixed(self) -> int:
        """For the batches at both ends, and the attribute that says how many spans are left out."""
        return 2 * self.resource + _SPAN_BYTES

    @property
    def room(self) -> int:
        return self.most - self.fixed

    def size(self, span: SpanContent) -> int:
        texts = _text_bytes(span.name) + _text_bytes(span.error or "")
        return _SPAN_BYTES + texts + _attribute_bytes(span.attributes) + self.resource // self.batch + 1
