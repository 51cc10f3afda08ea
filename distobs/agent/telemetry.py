"""A node's share of the OTLP export: its ranks' spans and metrics, each under its own resource."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial

from distobs.agent.metrics.collectors import Collectors
from distobs.agent.rank.rank import Rank
from distobs.agent.traces import timeline
from distobs.export.otlp import exporter
from distobs.export.prometheus import Samples
from distobs.model.spans import Attributes, RankSpans, StepIds, epoch_offset, resource
from distobs.protocol import layout

SLOW_STEPS_REPORTED = 8


class Telemetry:
    """Remembers the node's latest slow steps, and hands its spans and metrics to the exporter."""

    def __init__(self, host: str, name: str) -> None:
        self._host = host
        self._name = name
        self._started = time.time_ns()
        self._offset = epoch_offset()  # taken once: a start time that moved would read as a reset
        self._slow: deque[tuple[str, int]] = deque(maxlen=SLOW_STEPS_REPORTED)  # the rank's file, and the step
        self._looked_until: dict[str, int] = {}

    def node_resource(self, run_id: str) -> Attributes:
        return resource(run_id, f"agent-{self._name}", host_name=self._host)

    def _rank_resource(self, run_id: str, rank: Rank) -> Attributes:
        number = rank.number
        return resource(
            run_id, f"rank-{number}", host_name=self._host, process_pid=rank.process.pid, distobs_rank=number
        )

    def slow_steps(self, ranks: Iterable[Rank]) -> list[int]:
        """The latest few slow steps. Of those since the last call, only the slowest counts."""
        if not exporter.sends("traces"):
            return []
        found = []
        earlier = self._looked_until
        self._looked_until = {}
        for rank in ranks:
            name = rank.path.name
            self._looked_until[name] = int(rank.cells[layout.STEPS]) if rank.pace.typical else 0
            found += [(end.value, name, end.step) for end in timeline.slow_steps(rank, earlier.get(name, 0))]
        if found:
            _, name, step = max(found)
            self._slow.append((name, step))
        return [step for name, step in self._slow if name in self._looked_until]

    async def spans(
        self, ranks: Iterable[Rank], ids: StepIds, steps: Collection[int], unended: str | None, export: bool
    ) -> list[RankSpans]:
        """What is exported is not returned, but for each step's own span, from which the root is made."""
        results = []
        for rank in ranks:
            own = self._rank_resource(ids.run_id, rank)
            found = timeline.step_spans(rank, ids, steps, unended)
            if export:
                found = {
                    step: spans[:1]
                    for step, spans in found.items()
                    if exporter.spans(own, spans, None if spans[0].error else partial(rank.exemplars.add, spans[0]))
                }
            results.append(RankSpans(rank.number, own, found))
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
