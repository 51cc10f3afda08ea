"""The standard OTEL_* variables."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

SIGNALS = ("traces", "metrics", "logs")
BOUNDED = "bounded"
_LONGEST_TIMEOUT_MILLISECONDS = 2**31 - 1  # also stands for 0, which means no limit
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+=[ -~]*", re.ASCII)
_OWN_SAMPLERS = ("always_on", "always_off", "traceidratio")
_SAMPLERS = (BOUNDED, *_OWN_SAMPLERS, *(f"parentbased_{name}" for name in _OWN_SAMPLERS))


@dataclass(frozen=True)
class Destination:
    endpoint: str
    grpc: bool
    timeout: float
    gzip: bool
    insecure: bool
    certificate: str
    client_key: str
    client_certificate: str
    headers: dict[str, str] = field(repr=False)  # they may hold a secret


class OtlpSettings:
    """The variables, read once. A bad value gives one warning and the default, as the specification asks."""

    def __init__(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> None:
        self._environ = environ
        self._warn = warn
        found = {signal: self._destination(signal) for signal in SIGNALS}
        self.destinations = {signal: destination for signal, destination in found.items() if destination}
        self.service = self._text("SERVICE_NAME") or "distobs"
        if not self.destinations:
            self._environ = {}  # the rest belongs to the script's own set-up, and is not ours to criticise
        self.resource = {"service.name": self.service, **self._pairs("RESOURCE_ATTRIBUTES")}
        if self._text("SERVICE_NAME"):
            self.resource["service.name"] = self.service
        if "metrics" in self.destinations:
            self._choice("EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", ("cumulative",))
        sampler = self._choice("TRACES_SAMPLER", _SAMPLERS)
        self.sampler = sampler.removeprefix("parentbased_")
        self.follows_parent = sampler not in _OWN_SAMPLERS
        self.ratio = self._number("TRACES_SAMPLER_ARG", 1, 0, 1) if self.sampler == "traceidratio" else 1.0
        # Not the SDK's minute: Grafana takes rates over a minute, and a rate needs two points at least.
        self.metric_interval = self._number("METRIC_EXPORT_INTERVAL", 15_000, 100, 1e9) / 1000
        self.queue_size = int(self._number("BSP_MAX_QUEUE_SIZE", 32768, 1, 1 << 20))
        self.batch_size = int(self._number("BSP_MAX_EXPORT_BATCH_SIZE", 512, 1, 2048))

    def samples(self, trace_id: str) -> bool:
        """Whether a standard sampler keeps the trace. The ratio reads the id as the SDK's sampler does."""
        return self.sampler != "always_off" and int(trace_id[16:], 16) < round(self.ratio * (1 << 64))

    def _destination(self, signal: str) -> Destination | None:
        def name(setting: str) -> str:
            own = f"EXPORTER_OTLP_{signal.upper()}_{setting}"
            return own if self._text(own) else f"EXPORTER_OTLP_{setting}"

        exporters = (self._text(f"{signal.upper()}_EXPORTER") or "otlp").lower().replace(" ", "").split(",")
        endpoint = self._text(name("ENDPOINT"))
        if not endpoint or "otlp" not in exporters or self._text("SDK_DISABLED").lower() == "true":
            return None
        grpc = self._choice(name("PROTOCOL"), ("http/protobuf", "grpc")) == "grpc"
        scheme = endpoint.lower().partition("://")[0] if "://" in endpoint else ""
        if not grpc and scheme not in ("http", "https"):
            self._warn(f"OTEL_{name('ENDPOINT')} must begin with http:// or https://, so it is ignored.")
            return None
        if not grpc and name("ENDPOINT") == "EXPORTER_OTLP_ENDPOINT":
            endpoint = f"{endpoint.removesuffix('/')}/v1/{signal}"
        timeout = self._number(name("TIMEOUT"), 10_000, 0, _LONGEST_TIMEOUT_MILLISECONDS)
        return Destination(
            endpoint,
            grpc,
            timeout=(timeout or _LONGEST_TIMEOUT_MILLISECONDS) / 1000,
            gzip=self._choice(name("COMPRESSION"), ("none", "gzip")) == "gzip",
            insecure=scheme == "http" or (scheme != "https" and self._text(name("INSECURE")).lower() == "true"),
            certificate=self._text(name("CERTIFICATE")),
            client_key=self._text(name("CLIENT_KEY")),
            client_certificate=self._text(name("CLIENT_CERTIFICATE")),
            headers=self._headers(name("HEADERS")),
        )

    def _headers(self, name: str) -> dict[str, str]:
        pairs = self._pairs(name)
        headers = {key.lower(): value for key, value in pairs.items() if _HEADER.fullmatch(f"{key}={value}")}
        if len(headers) < len(pairs):
            self._warn(f"OTEL_{name} must have only what HTTP allows in a header; the other entries are ignored.")
        return headers

    def _pairs(self, name: str) -> dict[str, str]:
        """From `key=value,key=value`, where values are percent-encoded. A warning quotes none of it."""
        pairs = {}
        for entry in self._text(name).split(","):
            key, equals, value = entry.partition("=")
            if equals and key.strip():
                pairs[key.strip()] = unquote(value).strip()
            elif entry.strip():
                self._warn(f"OTEL_{name} must be a list such as key=value,key=value; the other entries are ignored.")
        return pairs

    def _text(self, name: str) -> str:
        return self._environ.get(f"OTEL_{name}", "").strip()

    def _choice(self, name: str, choices: tuple[str, ...]) -> str:
        text = self._text(name).lower() or choices[0]
        if text in choices:
            return text
        self._warn(f"OTEL_{name} must be one of {', '.join(choices)}, not {text[:40]!r}; using {choices[0]}.")
        return choices[0]

    def _number(self, name: str, default: float, low: float, high: float) -> float:
        with contextlib.suppress(ValueError):
            value = float(self._text(name) or default)
            if low <= value <= high:
                return value
        self._warn(f"OTEL_{name} must be a number from {low:.0f} to {high:.0f}; using {default:.0f}.")
        return default
