"""From OTLP to Prometheus's remote write, by the standard mapping. Debian's Prometheus has no OTLP receiver."""

import re
import struct
from itertools import accumulate

from support.jobs import http
from support.servers.otlp import plain

_STALE = struct.pack("<Q", 0x7FF0000000000002)
_NO_RECORDED_VALUE = 1


def prometheus_name(metric):
    """As Prometheus's otlptranslator has it: a unit is not added to a name that has that word anywhere."""
    words = re.findall(r"[a-zA-Z0-9:]+", metric.name)
    unit = {"s": "seconds", "By": "bytes", "": None}[metric.unit]
    if unit and unit not in words:
        words.append(unit)
    if metric.sum.is_monotonic:
        words = [*(word for word in words if word != "total"), "total"]
    return "_".join(words)


def _samples(metric, point):
    """The suffix, the further labels and the value of each."""
    if not metric.HasField("histogram"):
        return [("", {}, point.as_double)]
    bounds = [*(f"{bound:f}".rstrip("0").rstrip(".") for bound in point.explicit_bounds), "+Inf"]
    buckets = [("_bucket", {"le": le}, n) for le, n in zip(bounds, accumulate(point.bucket_counts), strict=True)]
    return [*buckets, ("_count", {}, point.count), *([("_sum", {}, point.sum)] if point.HasField("sum") else [])]


def _integer(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _integer(value >> 7)


def _field(number, content):
    return _integer(number << 3 | 2) + _integer(len(content)) + content


def _series(labels, value, milliseconds):
    pairs = (_field(1, name.encode()) + _field(2, text.encode()) for name, text in sorted(labels.items()) if text)
    sample = b"\x09" + value + b"\x10" + _integer(milliseconds)
    return _field(1, b"".join(_field(1, pair) for pair in pairs) + _field(2, sample))


def write(address, points):
    """Writes what `Sink.points` gives, with the sender's own timestamps. Fails if Prometheus refuses any of it."""
    parts = []
    for resource, metric, point in points:
        target = {"job": resource["service.name"], "instance": resource["service.instance.id"]}
        for suffix, more, value in _samples(metric, point):
            labels = plain(point.attributes) | more | target | {"__name__": prometheus_name(metric) + suffix}
            encoded = _STALE if point.flags & _NO_RECORDED_VALUE else struct.pack("<d", value)
            parts.append(_series(labels, encoded, point.time_unix_nano // 10**6))
    if message := b"".join(parts):
        snappy = _integer(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message  # one literal
        headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
        reply = http(f"http://{address}/api/v1/write", "POST", data=snappy, headers=headers)
        assert reply.ok, reply.text
