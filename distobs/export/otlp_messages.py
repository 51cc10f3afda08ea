"""Turns our plain data into OTLP's messages. Loaded only where an endpoint is set.

The messages are the same in every release of OpenTelemetry. The SDK's classes for ready-made data are not, and a
job's environment often pins an old SDK.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1 import logs_pb2 as logs
from opentelemetry.proto.metrics.v1 import metrics_pb2 as metrics
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2 as trace

from distobs import __version__
from distobs.export.finding_logs import LogEntry
from distobs.export.points import DataPoint
from distobs.model.spans import Attributes, Span

_SCOPE = InstrumentationScope(name="distobs", version=__version__)
# The conventions keep the name "opentelemetry" for the official SDK.
_SDK = {"telemetry.sdk.name": "distobs", "telemetry.sdk.language": "python", "telemetry.sdk.version": __version__}
_REQUESTS: dict[str, Any] = {
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}
_SEVERITIES = {
    "info": logs.SEVERITY_NUMBER_INFO,
    "warning": logs.SEVERITY_NUMBER_WARN,
    "critical": logs.SEVERITY_NUMBER_ERROR,
}
_CUMULATIVE = metrics.AGGREGATION_TEMPORALITY_CUMULATIVE
_NO_RECORDED_VALUE = 1  # of a data point's flags; Prometheus makes it a stale marker
_SAMPLED = 1  # of W3C's trace flags


def encode(signal: str, common: Mapping[str, str], batch: list[tuple[Attributes, Any]]) -> bytes:
    """One export request. Each item comes with its resource's attributes, which are added to the `common` ones."""
    by_resource: dict[tuple[tuple[str, Any], ...], list[Any]] = {}
    for attributes, item in batch:
        by_resource.setdefault(tuple(attributes.items()), []).append(item)
    request = _REQUESTS[signal]()
    for own, items in by_resource.items():
        resource = Resource(attributes=_pairs({**_SDK, **common, **dict(own)}))
        if isinstance(request, ExportTraceServiceRequest):
            request.resource_spans.add(resource=resource).scope_spans.add(scope=_SCOPE, spans=map(_span, items))
        elif isinstance(request, ExportLogsServiceRequest):
            request.resource_logs.add(resource=resource).scope_logs.add(scope=_SCOPE, log_records=map(_log, items))
        else:
            request.resource_metrics.add(resource=resource).scope_metrics.add(scope=_SCOPE, metrics=_metrics(items))
    return bytes(request.SerializeToString())


def _text(text: str) -> str:
    """Escapes what is not UTF-8: protobuf takes nothing else, and a file's name may be anything."""
    return text.encode(errors="backslashreplace").decode()


def _value(value: str | int | float | bool) -> AnyValue:
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    return AnyValue(string_value=_text(str(value)))


def _pairs(attributes: Mapping[str, str | int | float | bool]) -> list[KeyValue]:
    return [KeyValue(key=_text(key), value=_value(value)) for key, value in attributes.items()]


def _span(span: Span) -> trace.Span:
    status = trace.Status()
    if span.error:
        status = trace.Status(code=trace.Status.STATUS_CODE_ERROR, message=_text(span.error))
    return trace.Span(
        name=_text(span.name),
        trace_id=bytes.fromhex(span.trace_id),
        span_id=bytes.fromhex(span.span_id),
        parent_span_id=bytes.fromhex(span.parent_id),
        kind=trace.Span.SpanKind.Value(f"SPAN_KIND_{span.kind.upper()}"),
        start_time_unix_nano=span.start,
        end_time_unix_nano=span.end,
        attributes=_pairs(span.attributes),
        status=status,
    )


def _log(entry: LogEntry) -> logs.LogRecord:
    record = logs.LogRecord(
        time_unix_nano=entry.time,
        observed_time_unix_nano=entry.time,
        severity_text=entry.severity.upper(),
        severity_number=_SEVERITIES[entry.severity],
        body=_value(entry.body),
        attributes=_pairs(entry.attributes),
        trace_id=bytes.fromhex(entry.trace_id),
        span_id=bytes.fromhex(entry.span_id),
        flags=_SAMPLED if entry.trace_id else 0,
    )
    if hasattr(record, "event_name"):
        record.event_name = entry.event
    else:  # older releases of OTLP name an event by an attribute
        record.attributes.extend(_pairs({"event.name": entry.event}))
    return record


def _metrics(points: list[DataPoint]) -> list[metrics.Metric]:
    """An end is a message of its own, as the Collector's Prometheus exporter skips the points that follow one."""
    groups: list[list[DataPoint]] = []
    by_name: dict[str, list[DataPoint]] = {}
    for point in points:
        if point.has_ended:
            groups.append([point])
            by_name.pop(point.name, None)  # if the series comes back in this batch, that must follow its end
        elif point.name in by_name:
            by_name[point.name].append(point)
        else:
            groups.append(by_name.setdefault(point.name, [point]))
    return list(map(_metric, groups))


def _metric(points: list[DataPoint]) -> metrics.Metric:
    first = points[0]
    metric = metrics.Metric(name=first.name, description=_text(first.help), unit=first.unit)
    if first.kind == "histogram":
        metric.histogram.aggregation_temporality = _CUMULATIVE
        metric.histogram.data_points.extend(map(_histogram_point, points))
    elif first.kind == "counter":
        metric.sum.aggregation_temporality = _CUMULATIVE
        metric.sum.is_monotonic = True
        metric.sum.data_points.extend(map(_number_point, points))
    else:
        metric.gauge.data_points.extend(map(_number_point, points))
    return metric


def _number_point(point: DataPoint) -> metrics.NumberDataPoint:
    return metrics.NumberDataPoint(
        attributes=_pairs(point.labels),
        start_time_unix_nano=point.start,
        time_unix_nano=point.time,
        as_double=point.value or 0.0,
        flags=_NO_RECORDED_VALUE if point.has_ended else 0,
    )


def _histogram_point(point: DataPoint) -> metrics.HistogramDataPoint:
    exemplars = [
        metrics.Exemplar(
            time_unix_nano=int(exemplar.timestamp * 1e9),
            as_double=exemplar.value,
            span_id=bytes.fromhex(exemplar.labels["span_id"]),
            trace_id=bytes.fromhex(exemplar.labels["trace_id"]),
        )
        for exemplar in point.exemplars
    ]
    return metrics.HistogramDataPoint(
        attributes=_pairs(point.labels),
        start_time_unix_nano=point.start,
        time_unix_nano=point.time,
        count=sum(point.counts),
        sum=point.value,  # absent where values can be negative
        bucket_counts=point.counts,
        explicit_bounds=point.bounds,
        exemplars=exemplars,
    )
