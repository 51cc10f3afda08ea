"""What OTLP's messages say, on whichever release of their definitions is installed."""

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from distobs.export.finding_logs import LogEntry
from distobs.export.otlp_messages import encode
from distobs.export.otlp_settings import OtlpSettings
from distobs.export.points import DataPoint
from distobs.model.spans import Span
from support.servers.otlp import plain, spans_of


def exported(span, own=None, **variables):
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1", **variables}
    request = encode("traces", OtlpSettings(environ, print).resource, [(own or {}, span)])
    return spans_of(ExportTraceServiceRequest.FromString(request))[0]


def test_a_resource_has_the_required_attributes_and_the_variables_in_their_order_of_precedence():
    span = Span("one", "1" * 32, "2" * 16, "", 1, 2)
    resource = exported(span).resource
    assert {f"telemetry.sdk.{name}" for name in ("name", "language", "version")} < resource.keys()
    assert resource["service.name"] == "distobs"
    given = {"OTEL_RESOURCE_ATTRIBUTES": "service.name=listed, team = a%2Cb ,service.instance.id=x"}
    resource = exported(span, {"service.instance.id": "own"}, **given).resource
    assert [resource[name] for name in ("service.name", "team", "service.instance.id")] == ["listed", "a,b", "own"]
    assert exported(span, OTEL_SERVICE_NAME="named", **given).resource["service.name"] == "named"


def test_values_that_protobuf_refuses_cost_no_batch():
    attributes = {"path": "a\udcff", "huge": 2**70, "flag": True, "count": -3}
    span = exported(Span("n\udcff", "1" * 32, "2" * 16, "", 1, 2, attributes))
    assert span.name == "n\\udcff"
    assert span.attributes == {"path": "a\\udcff", "huge": str(2**70), "flag": True, "count": -3}


def test_a_log_record_names_its_event_and_its_span():
    entry = LogEntry(5, "critical", "distobs.finding", "text", {"kind": "deadlock"}, "1" * 32, "2" * 16)
    request = ExportLogsServiceRequest.FromString(encode("logs", {}, [({}, entry)]))
    (record,) = request.resource_logs[0].scope_logs[0].log_records
    assert (getattr(record, "event_name", "") or plain(record.attributes)["event.name"]) == "distobs.finding"
    assert (record.body.string_value, record.severity_number, record.span_id.hex()) == ("text", 17, "2" * 16)


def test_a_histogram_has_a_sum_only_if_it_was_given_one():
    points = [DataPoint("h", "s", "", "histogram", {}, 1, 2, total, [1.0], [2, 3]) for total in (None, 0.0)]
    request = ExportMetricsServiceRequest.FromString(encode("metrics", {}, [({}, point) for point in points]))
    (metric,) = request.resource_metrics[0].scope_metrics[0].metrics
    assert [(point.HasField("sum"), point.count) for point in metric.histogram.data_points] == [(False, 5), (True, 5)]
