"""This process's OTLP export. It loads nothing, and starts no thread, unless an endpoint is set."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from distobs.export.finding_logs import LogEntry
from distobs.export.otlp_settings import Destination, OtlpSettings
from distobs.export.outbox import Outbox, Receipt, Send
from distobs.export.points import DataPoint, ended, points
from distobs.export.prometheus import Samples
from distobs.model.masking.secrets import mask_text
from distobs.model.spans import Attributes, Span

MAX_REMEMBERED_RESOURCES = 256  # a node's ranks, its agent and the job; `distobs serve` has one job after another
_loading = threading.Lock()


def _connect(signal: str, destination: Destination, resource: Mapping[str, str]) -> Send:
    with _loading:
        from distobs.export.otlp_messages import encode
        from distobs.export.otlp_transport import deliver, over_grpc, over_http

        post = over_grpc(signal, destination) if destination.grpc else over_http(signal, destination)
    return lambda batch: deliver(post, encode(signal, resource, batch), destination.timeout)


class Exporter:
    """Owns the OTLP settings, and an outbox for each signal that has an endpoint. Call it on the event loop."""

    def __init__(self) -> None:
        self.settings = OtlpSettings({}, print)
        self._outboxes: dict[str, Outbox] = {}
        self._gauges: dict[object, list[DataPoint]] = {}  # those last queued, by the resource's instance

    def start(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> None:
        self.settings = OtlpSettings(environ, warn)
        loop = asyncio.get_running_loop()
        warned: set[str] = set()

        def on_failure(signal: str, reason: str) -> None:
            if signal not in warned:
                warned.add(signal)
                where = self.settings.destinations[signal].endpoint
                why = mask_text(reason)[:400].rstrip(".")
                message = f"OTLP {signal} are being dropped: {why}. They go to {where}. Training goes on."
                loop.call_soon_threadsafe(warn, mask_text(message))

        for signal, destination in self.settings.destinations.items():
            connect = partial(_connect, signal, destination, self.settings.resource)
            failure = partial(on_failure, signal)
            self._outboxes[signal] = Outbox(connect, failure, self.settings.queue_size, self.settings.batch_size)

    def sends(self, signal: str) -> bool:
        return signal in self._outboxes and not (signal == "traces" and self.settings.sampler == "always_off")

    def spans(self, resource: Attributes, spans: Sequence[Span], receipt: Receipt | None = None) -> bool:
        """Queues them, unless the queue is full. `receipt` is called, on another thread, once the first is accepted."""
        return self.sends("traces") and self._outboxes["traces"].put([(resource, span) for span in spans], receipt)

    def roots(self, resource: Attributes, spans: Sequence[Span]) -> None:
        """Queues a trace's outermost spans even if the queue is full: their children may be what has filled it."""
        self._outboxes["traces"].put([(resource, span) for span in spans], overdraw=True)

    def metrics(self, resource: Attributes, samples: Samples, start: int) -> None:
        """Queues all series of one resource, and the ends of the gauges that it had last time and has no more."""
        now = time.time_ns()
        # A scrape gets this label from its target. Dashboards and alerts tell two runs of one name apart by it.
        namespace = self.settings.resource.get("k8s.namespace.name")
        current = list(points(samples, start, now, {"namespace": namespace} if namespace else {}))
        instance = resource["service.instance.id"]
        gauges = [point for point in current if point.kind == "gauge"]
        earlier = self._gauges.pop(instance, [])
        is_queued = self._outboxes["metrics"].put([(resource, each) for each in current + ended(earlier, gauges, now)])
        self._gauges[instance] = gauges if is_queued else earlier
        if len(self._gauges) > MAX_REMEMBERED_RESOURCES:
            del self._gauges[next(iter(self._gauges))]

    def log(self, resource: Attributes, entry: LogEntry) -> None:
        if self.sends("logs"):
            self._outboxes["logs"].put([(resource, entry)])

    def add_counters(self, samples: Samples, agent: str) -> None:
        for signal, outbox in self._outboxes.items():
            samples.add("otlp_exported_total", outbox.exported, agent=agent, signal=signal)
            samples.add("otlp_queued", outbox.pending, agent=agent, signal=signal)
            for reason, count in outbox.dropped.items():
                samples.add("otlp_dropped_total", count, agent=agent, signal=signal, reason=reason)

    async def flush(self, deadline: float) -> int:
        """Waits until that time of `monotonic` at most. Returns how much is still unsent."""
        while True:
            pending = sum(outbox.pending for outbox in self._outboxes.values())
            if not pending or time.monotonic() >= deadline:
                return pending
            await asyncio.sleep(0.02)


exporter = Exporter()
