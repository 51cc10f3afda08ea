"""Settings, TLS, and collectors that misbehave."""

import asyncio
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.protobuf.duration_pb2 import Duration
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from distobs.export import otlp_transport
from distobs.export.otlp import Exporter
from distobs.export.otlp_replies import read_status
from distobs.export.otlp_settings import OtlpSettings
from distobs.export.outbox import RetryableError
from distobs.export.points import otlp_name
from distobs.export.prometheus import Samples, join
from distobs.export.retry_after import retry_after
from distobs.model.spans import Span, parse_traceparent
from support.docs.reference import ALL_METRICS
from support.jobs import Metrics, need, until
from support.ports import free_port
from support.servers import otlp

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
SPAN = Span("one", "1" * 32, "2" * 16, "", 1, 2)
TRAINS = """
import distobs
for _ in range(50):
    with distobs.span("work"):
        distobs.step()
reached("trained")
gate()
"""


def settings(**variables):
    warnings = []
    return OtlpSettings({f"OTEL_{name}": value for name, value in variables.items()}, warnings.append), warnings


def test_endpoints_follow_the_specification():
    found, warnings = settings(
        EXPORTER_OTLP_ENDPOINT="http://a:4318/base/", EXPORTER_OTLP_TRACES_ENDPOINT="http://b:1", LOGS_EXPORTER="none",
        EXPORTER_OTLP_TIMEOUT="2500", EXPORTER_OTLP_TRACES_PROTOCOL="GRPC", EXPORTER_OTLP_METRICS_ENDPOINT=" ",
    )  # fmt: skip
    assert {signal: (d.endpoint, d.grpc, d.timeout) for signal, d in found.destinations.items()} == {
        "traces": ("http://b:1", True, 2.5),
        "metrics": ("http://a:4318/base/v1/metrics", False, 2.5),
    }
    assert not warnings
    assert not settings(EXPORTER_OTLP_ENDPOINT="http://a", SDK_DISABLED="True")[0].destinations
    assert settings(TRACES_SAMPLER="the script's own")[1] == []


@pytest.mark.parametrize(
    "name",
    [
        "TRACES_SAMPLER",
        "BSP_MAX_QUEUE_SIZE",
        *(f"EXPORTER_OTLP_{end}" for end in ("PROTOCOL", "TIMEOUT", "ENDPOINT", "COMPRESSION", "HEADERS")),
        "RESOURCE_ATTRIBUTES",
        "EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
    ],
)
def test_a_bad_value_is_named(name):
    warnings = settings(**{"EXPORTER_OTLP_ENDPOINT": "http://a", name: "nan"})[1]
    assert len(set(warnings)) == 1 and f"OTEL_{name} must" in warnings[0]


def test_a_ratio_agrees_with_the_sdks_sampler():
    from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

    ours = settings(EXPORTER_OTLP_ENDPOINT="http://a", TRACES_SAMPLER="traceidratio", TRACES_SAMPLER_ARG="0.25")[0]
    ids = [number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128 for number in range(1, 200)]
    theirs = [TraceIdRatioBased(0.25).should_sample(None, each, "").decision.is_sampled() for each in ids]
    assert [ours.samples(f"{each:032x}") for each in ids] == theirs and 20 < sum(theirs) < 80


def test_no_two_metrics_share_a_name_over_otlp():
    names = [otlp_name(metric.name.removesuffix("_total"))[0] for metric in ALL_METRICS]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("header", ["", f"ff-{'a' * 32}-{'b' * 16}-01", f"00-{'0' * 32}-{'b' * 16}-01", f"00-{'A' * 32}-{'b' * 16}-01", f"00-{'a' * 32}-{'b' * 16}-01-x"])  # fmt: skip
def test_an_invalid_traceparent_is_ignored(header):
    assert parse_traceparent(header) is None


def export(monkeypatch, batches, **variables):
    """Sends the batches through an exporter of its own. Returns its counters once all is settled, and its warnings."""
    variables = {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none", **variables}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    exporter, warnings, samples = Exporter(), [], Samples("run")

    async def send():
        exporter.start({name: str(value) for name, value in variables.items()}, warnings.append)
        for batch in batches:
            exporter.spans({}, batch)
        assert await exporter.flush(time.monotonic() + 120) == 0
        await asyncio.sleep(0)

    asyncio.run(send())
    exporter.add_counters(samples, "agent")
    metrics = Metrics(join(samples.render(False), False).decode())
    return {"exported": metrics.value("otlp_exported_total"), **metrics.by("reason", "otlp_dropped_total")}, warnings


@pytest.mark.parametrize("trouble", [308, 429, 503, "down", "silent"])
def test_what_a_collector_does_not_take_is_counted_and_the_queue_is_bounded(monkeypatch, trouble):
    with otlp.Sink(trouble) as sink, socket.create_server(("127.0.0.1", 0)) as silent:
        ports = {"down": free_port(), "silent": silent.getsockname()[1]}
        url = f"http://me:hunter2@127.0.0.1:{ports[trouble]}" if trouble in ports else sink.url
        limits = {"OTEL_BSP_MAX_QUEUE_SIZE": 10, "OTEL_EXPORTER_OTLP_TIMEOUT": 200}
        counters, warnings = export(monkeypatch, [[SPAN] * 11, [SPAN] * 10], **{ENDPOINT: url}, **limits)
    assert counters == {"exported": 0, "queue_full": 11, "not_accepted": 10}
    assert len(warnings) == 1 and "are being dropped" in warnings[0] and "hunter2" not in warnings[0]


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def status(message, seconds=0):
    """A google.rpc.Status with the code UNAVAILABLE and a RetryInfo."""
    delay = field(1, Duration(seconds=seconds).SerializeToString())
    info = Any(type_url="type.googleapis.com/google.rpc.RetryInfo", value=delay)
    return b"\x08\x0e" + field(2, message) + field(3, info.SerializeToString())


def test_a_pause_too_long_for_one_batch_holds_for_the_next(monkeypatch):
    limits = {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 1, "OTEL_EXPORTER_OTLP_TIMEOUT": 900}
    with otlp.Sink(429) as sink:
        sink.refusal = {"Retry-After": "1"}, b""
        began = time.monotonic()
        export(monkeypatch, [[SPAN] * 2], **{ENDPOINT: sink.url}, **limits)
    assert time.monotonic() - began >= 1 and len(sink.headers) == 2


def test_a_batch_without_a_timeout_pauses_for_five_minutes_at_most(monkeypatch):
    pauses = []

    def refuse(request, seconds):
        raise RetryableError("busy", 86400.0)

    monkeypatch.setattr(otlp_transport, "time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append))
    with pytest.raises(RetryableError):
        otlp_transport.deliver(refuse, b"", 1e9)
    assert set(pauses) == {300}


def test_a_pause_is_also_kept_over_grpc(monkeypatch):
    asked_at = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            asked_at.append(time.monotonic())
            context.set_trailing_metadata([("grpc-status-details-bin", status(b"slow down", 2))])
            context.abort(grpc.StatusCode.UNAVAILABLE, "slow down")

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    variables = {ENDPOINT: f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    variables |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TIMEOUT": 1900}
    server.start()
    try:
        _, (warning,) = export(monkeypatch, [[SPAN] * 2], OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1, **variables)
    finally:
        server.stop(0).wait()
    assert asked_at[1] - asked_at[0] >= 2 and "UNAVAILABLE (slow down)" in warning


def test_a_refusal_is_read_whatever_its_form():
    assert read_status(status(b"why", 7)) == ("why", 7)
    assert {read_status(junk) for junk in (b"", b"<html>", b"\xff" * 20, field(3, b"\xff"))} == {("", None)}
    assert retry_after(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=100)
    assert [retry_after(header) for header in ("3", "", "soon", "-1", formatdate(1))] == [3, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", ["text/plain", "application/x-protobuf"])
def test_each_signal_has_its_own_warning_with_the_collectors_words_and_no_credential(kind):
    said, exporter, warnings = b"no route\nfor zq81kd02mx", Exporter(), []

    async def send():
        exporter.start({ENDPOINT: sink.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=zq81kd02mx"}, warnings.append)
        samples = Samples("run")
        samples.add("world_size", 1)
        for _ in range(2):
            exporter.metrics({"service.instance.id": "run/job"}, samples, 0)
            exporter.spans({}, [SPAN])
            assert await exporter.flush(time.monotonic() + 120) == 0
        await asyncio.sleep(0)

    with otlp.Sink(404) as sink:
        sink.refusal = {"Content-Type": kind}, said if kind == "text/plain" else status(said)
        asyncio.run(send())
    for signal, warning in zip(("metrics", "traces"), sorted(warnings), strict=True):
        assert "(no route for " in warning and "zq81kd02mx" not in warning
        assert f"set OTEL_{signal.upper()}_EXPORTER=none" in warning


def test_a_rate_over_grafanas_least_window_has_four_points():
    assert settings(EXPORTER_OTLP_ENDPOINT="http://a")[0].metric_interval * 4 <= 60


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    options = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([need("openssl"), *options.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


def export_over_grpc(monkeypatch, prefix, credentials=None, **variables):
    """Returns the metadata of the call that brought the span."""
    seen = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            seen.append((dict(context.invocation_metadata()), [s.name for s in otlp.spans_of(request)]))
            return trace_service_pb2.ExportTraceServiceResponse()

    server, address = grpc.server(ThreadPoolExecutor(1)), f"127.0.0.1:{free_port()}"
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    if credentials:
        server.add_secure_port(address, credentials)
    else:
        server.add_insecure_port(address)
    server.start()
    variables |= {"ENDPOINT": prefix + address, "PROTOCOL": "grpc"}
    try:
        counters, warnings = export(
            monkeypatch, [[SPAN]], **{f"OTEL_EXPORTER_OTLP_{k}": v for k, v in variables.items()}
        )
    finally:
        server.stop(0).wait()
    assert (counters["exported"], warnings, [names for _, names in seen]) == (1, [], [["one"]])
    return seen[0][0]


def test_grpc_with_headers_and_mutual_tls_from_general_and_signal_variables(monkeypatch, certificate):
    cert, key = certificate
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    files = {"TRACES_CERTIFICATE": cert, "CLIENT_CERTIFICATE": cert, "CLIENT_KEY": key}
    metadata = export_over_grpc(monkeypatch, "https://", credentials, HEADERS="x-team=a%20b", INSECURE="true", **files)
    assert metadata["x-team"] == "a b"


@pytest.mark.parametrize(
    ("prefix", "variables"),
    [
        ("http://", {"COMPRESSION": "none"}),
        ("http://", {"TRACES_COMPRESSION": "", "COMPRESSION": "gzip"}),
        ("http://", {"INSECURE": "false"}),
        ("", {"INSECURE": "True", "TRACES_INSECURE": "", "TIMEOUT": "0"}),
    ],
)
def test_grpc_takes_what_the_specification_allows(monkeypatch, prefix, variables):
    export_over_grpc(monkeypatch, prefix, **variables)


def test_http_with_mutual_tls_headers_gzip_and_a_retry(launch, tmp_path, certificate):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate[0])
    tls.load_cert_chain(*certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    (tmp_path / "tls").symlink_to(certificate[0].parent)
    with otlp.Sink(503, tls) as sink:
        variables = {"ENDPOINT": sink.url, "HEADERS": "authorization=Bearer%20s3cr3t", "COMPRESSION": "gzip", "TIMEOUT": "60000"}  # fmt: skip
        variables |= {"CERTIFICATE": "tls/cert", "CLIENT_CERTIFICATE": "tls/cert", "CLIENT_KEY": "tls/key"}
        source = "from distobs.debug import start_debug_server\ndist.init_process_group('gloo')\n"
        source += f"start_debug_server(port={free_port()}, dump_dir='dumps', enabled_dumps={{'stacks'}})\n"
        env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
        env |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job = launch(source + TRAINS, folder=tmp_path, **env)
        job.until(lambda: sink.headers, "a first try")
        sink.status = 200
        dump = job.until(lambda: next((span for span in sink.spans if span.name == "periodic dump"), None))
        job.until(lambda: sum(span.name == "step" for span in sink.spans) >= 3)
        job.finish()
    assert {(each["Authorization"], each["Content-Encoding"]) for each in sink.headers} == {("Bearer s3cr3t", "gzip")}
    assert dump.attributes["distobs.bytes"] == min((tmp_path / "dumps").iterdir()).stat().st_size
    assert not job.warnings()


def test_a_job_ends_and_sums_up_while_its_collector_stays_silent(launch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        job = launch(
            TRAINS, **{ENDPOINT: f"http://127.0.0.1:{silent.getsockname()[1]}", "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"}
        )
        job.metrics(lambda metrics: metrics.value("otlp_queued", signal="traces"))
        job.finish()
        until(lambda: not job.pids(), "the agent's end")
    assert "could not be sent in time" in job.log and "finished after" in job.log


def test_without_an_endpoint_the_agent_loads_and_sends_nothing(launch):
    job = launch(TRAINS, OTEL_TRACES_SAMPLER="always_on")
    job.metrics(lambda metrics: metrics.value("steps_total") == 50)
    job.until(lambda: '"work"' in job.get("/timeline").text, "the timeline")
    (agent,) = job.agents()
    assert "_upb" not in Path(f"/proc/{agent}/maps").read_text()  # protobuf, which every exporter needs
    assert not job.metrics().find("otlp_exported_total")
