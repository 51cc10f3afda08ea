"""What a collector says when it refuses a request: why, and how long to wait."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import DecodeError

_MESSAGE = 2  # fields of google.rpc.Status
_DETAILS = 3
_RETRY_DELAY = 1  # of google.rpc.RetryInfo


class RpcStatus(NamedTuple):
    message: str = ""
    pause: float | None = None


def read_status(encoded: bytes) -> RpcStatus:
    """A google.rpc.Status, whose classes are in a package that distobs does not require. Empty if it is none."""
    message = ""
    pause = None
    try:
        for number, content in _fields(encoded):
            if number == _MESSAGE:
                message = content.decode(errors="replace")
            elif number == _DETAILS and (detail := Packed.FromString(content)).type_url.endswith(".RetryInfo"):
                delay = Duration.FromString(dict(_fields(detail.value)).get(_RETRY_DELAY, b""))
                pause = max(0.0, delay.seconds + delay.nanos / 1e9)
    except (ValueError, DecodeError):
        return RpcStatus()
    return RpcStatus(message, pause)


def _fields(encoded: bytes) -> Iterator[tuple[int, bytes]]:
    """The strings and messages in a protobuf message that has only those and integers, with their numbers."""
    at = 0

    def integer() -> int:
        nonlocal at
        value = 0
        for place, byte in enumerate(encoded[at : at + 10]):
            value |= (byte & 0x7F) << (7 * place)
            if byte < 0x80:
                at += place + 1
                return value
        raise ValueError("an integer is cut off")

    while at < len(encoded):
        number, wire_type = divmod(integer(), 8)
        size = integer()
        if wire_type == 2:
            yield number, encoded[at : at + size]
            at += size
        elif wire_type != 0:
            raise ValueError("not a message of that kind")
