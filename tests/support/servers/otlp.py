"""A real OTLP receiver, rotel. It stores nothing, so it forwards to a sink that decodes what it gets."""

import contextlib
import gzip
import importlib.util
import os
import socket
import subprocess
import sys
import sysconfig
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.jobs import need, until
from support.ports import free_port

_REQUESTS = {
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}


def plain(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


def spans_of(request):
    return [
        SimpleNamespace(
            name=span.name, trace=span.trace_id.hex(), id=span.span_id.hex(), parent=span.parent_span_id.hex(),
            start=span.start_time_unix_nano, end=span.end_time_unix_nano, attributes=plain(span.attributes),
            error=span.status.message if span.status.code == 2 else None, resource=plain(group.resource.attributes),
        )
        for group in request.resource_spans for scope in group.scope_spans for span in scope.spans
    ]  # fmt: skip


def assert_well_formed(spans, foreign_parents=()):
    """No id twice, one root in each trace, no orphan, and each child inside its parent."""
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans) > 0
    roots = [span.trace for span in spans if not span.parent or span.parent in foreign_parents]
    assert sorted(roots) == sorted({span.trace for span in spans})
    for span in spans:
        if span.parent and span.parent not in foreign_parents:
            parent = by_id[span.parent]
            assert parent.trace == span.trace
            assert parent.start <= span.start <= span.end <= parent.end, (parent, span)


class Sink:
    """An OTLP/HTTP server that answers with `status`, and if that is not 200, with `refusal`."""

    def __init__(self, status=200, tls=None, host="127.0.0.1"):
        self.status, self.headers, self.requests = status, [], defaultdict(list)
        self.refusal = {}, b""  # headers and body
        sink = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, signal = self.rfile.read(int(self.headers["Content-Length"])), self.path.rpartition("/")[2]
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                sink.headers.append(self.headers)
                if (status := sink.status) == 200:
                    sink.requests[signal].append(_REQUESTS[signal].FromString(body))
                self.send_response(status)
                headers, reply = ({}, b"") if status == 200 else sink.refusal
                for header in ({"Content-Type": "application/x-protobuf"} | headers).items():
                    self.send_header(*header)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((host, 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def spans(self):
        return [span for request in list(self.requests["traces"]) for span in spans_of(request)]

    @property
    def logs(self):
        groups = [group for request in list(self.requests["logs"]) for group in request.resource_logs]
        return [record for group in groups for scope in group.scope_logs for record in scope.log_records]

    @property
    def points(self):
        """Resource, metric and data point."""
        groups = [group for request in list(self.requests["metrics"]) for group in request.resource_metrics]
        return [
            (plain(group.resource.attributes), metric, point)
            for group in groups for scope in group.scope_metrics for metric in scope.metrics
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]  # fmt: skip


@contextlib.contextmanager
def receiver(folder, protocol):
    """Yields the sink, and the variables that send a job's telemetry to it through rotel."""
    package = importlib.util.find_spec("rotel")
    if package is None and sys.version_info >= (3, 14):
        pytest.skip("rotel does not install on Python 3.14")
    program = Path(package.origin).with_name("rotel-agent") if package else need("rotel-agent")
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    # rotel is linked to libpython, which pyenv and conda keep off the loader's path.
    libraries = os.pathsep.join(filter(None, (sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH"))))
    env = os.environ | {"LD_LIBRARY_PATH": libraries}

    def listens():
        assert process.poll() is None, (folder / "rotel.log").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", ports[protocol])) == 0

    with Sink() as sink, (folder / "rotel.log").open("w") as log:
        listening = ["--otlp-grpc-endpoint", f"127.0.0.1:{ports['grpc']}"]
        listening += ["--otlp-http-endpoint", f"127.0.0.1:{ports['http/protobuf']}"]
        forwarding = ["--exporter", "otlp", "--otlp-exporter-endpoint", sink.url, "--otlp-exporter-protocol", "http"]
        process = subprocess.Popen([program, "start", *listening, *forwarding], stdout=log, stderr=log, env=env)
        try:
            until(listens, "rotel")
            endpoint = f"http://127.0.0.1:{ports[protocol]}"
            yield sink, {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        finally:
            process.kill()
            process.wait()
