"""Delivers OTLP requests over HTTP or gRPC, and tries again where the specification says so."""

from __future__ import annotations

import gzip
import random
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import requests

from distobs import __version__
from distobs.export.otlp_replies import read_status
from distobs.export.otlp_settings import Destination
from distobs.export.outbox import RetryableError
from distobs.export.retry_after import retry_after
from distobs.model.masking.secrets import mask_text
from distobs.model.text import printable

MAX_TRIES = 6
MAX_QUOTED_CHARACTERS = 200  # of a refusal
_MAX_READ_BYTES = 1 << 16
_USER_AGENT = f"distobs/{__version__}"
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRYABLE_CODES = "CANCELLED DEADLINE_EXCEEDED RESOURCE_EXHAUSTED ABORTED OUT_OF_RANGE UNAVAILABLE DATA_LOSS".split()
_SERVICES = {"traces": "trace.v1.TraceService", "metrics": "metrics.v1.MetricsService", "logs": "logs.v1.LogsService"}

Post = Callable[[bytes, float], None]  # a request, and the seconds that it may take


def deliver(post: Post, request: bytes, timeout: float) -> None:
    """Blocks for about `timeout` at most. Raises if the request was not accepted."""
    deadline = time.monotonic() + timeout
    for tries in range(1, MAX_TRIES + 1):
        try:
            post(request, max(0.001, deadline - time.monotonic()))
            return
        except RetryableError as error:
            # The jitter keeps a job's agents from all coming back at once.
            pause = error.pause or 2 ** (tries - 1) * random.uniform(0.8, 1.2)
            if tries == MAX_TRIES or time.monotonic() + pause >= deadline:
                raise
        time.sleep(pause)


def _quoted(said: str, destination: Destination) -> str:
    """The collector's words as one line. They may repeat a credential from the headers."""
    secrets = [word for value in destination.headers.values() for word in value.split() if len(word) >= 8]
    line = printable(" ".join(mask_text(said[:_MAX_READ_BYTES], secrets).split()))
    return f" ({line[:MAX_QUOTED_CHARACTERS]})" if line else ""


def _if_unsupported(signal: str) -> str:
    """Jaeger, for one, takes only traces."""
    return f". If it takes no {signal}, set OTEL_{signal.upper()}_EXPORTER=none"


def over_http(signal: str, destination: Destination) -> Post:
    session = requests.Session()
    session.trust_env = False  # no proxy
    session.verify = destination.certificate or True
    if destination.client_certificate:
        session.cert = destination.client_certificate
        if destination.client_key:
            session.cert = (destination.client_certificate, destination.client_key)
    session.headers.update({"User-Agent": _USER_AGENT, **destination.headers})
    session.headers["Content-Type"] = "application/x-protobuf"
    if destination.gzip:
        session.headers["Content-Encoding"] = "gzip"

    def post(request: bytes, seconds: float) -> None:
        body = gzip.compress(request) if destination.gzip else request
        try:
            reply = session.post(destination.endpoint, body, timeout=seconds, allow_redirects=False)
        except requests.ConnectionError as error:
            raise RetryableError(str(error)) from None
        status = reply.status_code
        if status < 300:
            return
        if status < 400:
            raise ConnectionError(f"the endpoint redirects ({status}); give the collector's own address")
        content = reply.content[:_MAX_READ_BYTES]
        is_protobuf = "protobuf" in reply.headers.get("Content-Type", "")
        said = read_status(content).message if is_protobuf else content.decode(errors="replace")
        reason = f"the collector answers {status} {reply.reason}{_quoted(said, destination)}"
        if status in _RETRYABLE_STATUSES:
            raise RetryableError(reason, retry_after(reply.headers.get("Retry-After", "")))
        raise ConnectionError(reason + (_if_unsupported(signal) if status == 404 else ""))

    return post


def over_grpc(signal: str, destination: Destination) -> Post:
    import grpc  # here, because it is large and starts threads

    target = destination.endpoint
    if target.lower().startswith(("http://", "https://")):
        target = urlsplit(target).netloc
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.primary_user_agent", _USER_AGENT),
        ("grpc.max_reconnect_backoff_ms", 5000),  # else a collector that is back goes unnoticed for two minutes
    ]
    compression = grpc.Compression.Gzip if destination.gzip else grpc.Compression.NoCompression
    if destination.insecure:
        channel = grpc.insecure_channel(target, options, compression)
    else:
        files = (destination.certificate, destination.client_key, destination.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
        channel = grpc.secure_channel(target, credentials, options, compression)

    def post(request: bytes, seconds: float) -> None:
        export = channel.unary_unary(f"/opentelemetry.proto.collector.{_SERVICES[signal]}/Export")
        try:
            export(request, timeout=seconds, metadata=tuple(destination.headers.items()))
        except grpc.RpcError as error:
            code = error.code().name
            reason = code + _quoted(error.details() or "", destination)
            if code in _RETRYABLE_CODES:
                status = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
                raise RetryableError(reason, read_status(status).pause) from None
            raise ConnectionError(reason + (_if_unsupported(signal) if code == "UNIMPLEMENTED" else "")) from None

    return post
