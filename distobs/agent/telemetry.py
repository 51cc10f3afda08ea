"""A node's share of the OTLP export: its ranks' spans and metrics, each under its own resource."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterable
from functools import partial

from distobs.agent.metrics.collectors import Collectors
from distobs.agent.rank.rank import Rank
from distobs.agent.traces import steps, timeline
from distobs.agent.traces.slow_steps import SlowStepKeeper
from distobs.export import trace_size
from distobs.export.otlp import exporter
from distobs.export.prometheus import Samples
from distobs.export.trace_size import SpanBudget
from distobs.model.scale import policy_for
from distobs.model.spans import Attributes, RankSpans, Span, StepIds, epoch_offset, has_ended, resource
from distobs.protocol.requests import StepSpans
from distobs.protocol.wire import Digest


def _export(rank: Rank, own: Attributes, spans: list[Span]) -> bool:
    return exporter.spans(own, spans, partial(rank.exemplars.add, spans[0]) if has_ended(spans) else None)


class Telemetry:
    """Owns the node's slowest steps, and hands its spans and metrics to the exporter."""

    def __init__(self, host: str, name: str) -> None:
        self._host = host
        self._name = name
        self._started = time.time_ns()
        self._offset = epoch_offset()  # taken once: a start time that moved would read as a reset
        self._slow = SlowStepKeeper()

    def node_resource(self, run_id: str) -> Attributes:
        return resource(run_id, f"agent-{self._name}", host_name=self._host)

    def _rank_resource(self, run_id: str, rank: Rank) -> Attributes:
        number = rank.number
        return resource(
            run_id, f"rank-{number}", host_name=self._host, process_pid=rank.process.pid, distobs_rank=number
        )

    def add_slow_steps(self, digest: Digest, ranks: Collection[Rank]) -> None:
        self._slow.look(ranks, digest.generation)
        # Each is repeated, since a large job does not send every digest.
        peaks = self._slow.latest(3 * policy_for(digest.world_size).report_seconds + 2)
        if peaks:
            digest.peaks = peaks
        if exporter.sends("traces"):
            digest.slow_steps = list(self._slow.traced)

    def busy_seconds(self, rank: Rank, number: int) -> float | None:
        """How much of that step the rank did not spend waiting for peers."""
        for step in self._slow.kept(rank, [number]):
            waits = (each.attributes.get("distobs.wait.seconds", 0.0) for each in step.intervals)
            return step.end - step.start - sum(map(float, waits))
        return steps.busy_seconds(rank, number)

    async def spans(self, ranks: Iterable[Rank], request: StepSpans, world_size: int) -> list[RankSpans]:
        """What is exported is not returned, but for each step's own span, from which the root is made."""
        ids = StepIds(*request.ids)
        wanted = set(request.steps)
        settings = exporter.settings
        most = request.most_bytes or trace_size.even_share(world_size)
        results = []
        for rank in ranks:
            own = self._rank_resource(ids.run_id, rank)
            budget = SpanBudget(most, trace_size.resource_bytes(settings, own), settings.batch_size, request.whole)
            kept = self._slow.kept(rank, wanted)
            found = timeline.step_spans(rank, ids, wanted, request.unended, request.blames, budget, kept)
            size = budget.fixed + max((sum(map(budget.size, spans)) for spans in found.values()), default=0)
            if request.export:
                found = {step: spans[:1] for step, spans in found.items() if _export(rank, own, spans)}
            results.append(RankSpans(rank.number, own, found, size))
            await asyncio.sleep(0)
        return results

    async def export_metrics(
        self, ranks: list[Rank], collectors: Collectors, own: Samples, run_id: str, agent: str
    ) -> None:
        """`own` has the node's series. A rank's go to that rank's resource."""
        by_rank = {rank.number: Samples(run_id, own.with_extras).of(rank.number) for rank in ranks}
        await collectors.collect(ranks, by_rank.__getitem__, own, agent, timeout=0.6)
        for rank in ranks:
            started = int(rank.identity["started_at"] * 1e9) + self._offset
            exporter.metrics(self._rank_resource(run_id, rank), by_rank[rank.number], started)
        exporter.metrics(self.node_resource(run_id), own, self._started)
