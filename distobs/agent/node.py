"""A node as the aggregator sees it: its digest, and its answers to requests."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from distobs.agent import control, dump_listing, handlers, sampling, stacks, tcp_store
from distobs.agent.metrics.collectors import Collectors
from distobs.agent.rank import history, state
from distobs.agent.rank.history_limits import detail_among
from distobs.agent.rank.rank import Rank
from distobs.agent.rank_tracker import Census
from distobs.agent.telemetry import Telemetry
from distobs.agent.traces import timeline
from distobs.export import request_spans
from distobs.export.otlp import exporter
from distobs.export.prometheus import Samples
from distobs.host import source_text
from distobs.model import secrets
from distobs.model.snapshot import Frames, RankDetail, RankState, Stacks
from distobs.model.spans import MAX_TRACE_RANKS, RankSpans, StepIds
from distobs.protocol.wire import Answer, Digest, Piece, Profile

Environment = tuple[list[str], dict[str, str]]  # the command line and the variables, masked
Asked = TypeVar("Asked", Stacks, Answer)
RESULT_TYPES: dict[str, Any] = {
    "metrics": list[Piece],
    "details": list[tuple[RankState, RankDetail]],
    "states": list[RankState],
    "stacks": list[tuple[list[int], Stacks]],
    "handler": dict[int, Answer],
    "environment": dict[int, Environment],
    "samples": dict[int, list[Frames]],
    "flame": dict[int, Profile],
    "store": list[tuple[str, str]] | str | None,
    "spans": list[RankSpans],
    "busiest": list[tuple[float, int]],
    "slot": dict[int, Any],
    "control": dict[int, Answer],
    "dumps": dict[int, dump_listing.Listing],
}
_place_of = attrgetter("file", "line")


class Node(Census):
    def __init__(self, folder: Path, on_change: Callable[[], None], warn: Callable[[str], None]) -> None:
        super().__init__(folder, on_change, warn)
        self.name = folder.name.rpartition("-")[2]
        self.host = socket.gethostname()
        self.port = 0
        self.run_id = "unknown"
        self.connected = False
        self.telemetry = Telemetry(self.host, self.name)
        self._collectors = Collectors(self.host)
        self._profiling = asyncio.Lock()

    def _state(self, rank: Rank) -> RankState:
        return state.state(rank, self.host, self.name, self.room)

    def digest(self, run_id: str | None, with_evidence: bool = False) -> Digest:
        states = [self._state(rank) for rank in self.ranks.values()]
        job, run_id = self.fact("job_key") or "", run_id or self.fact("job")
        digest = Digest(
            self.name, self.host, self.port, self.epoch, self.world_size, states, job, run_id, self.cancelled
        )
        digest.slow_steps = self.telemetry.slow_steps(self.ranks.values())
        if with_evidence:
            digest.details = {number: detail_among(rank, self.world_size) for number, rank in self.ranks.items()}
            for number, detail in digest.details.items():
                detail.stacks = self.ranks[number].last_stacks() if self.ranks[number].gone else None
        return digest

    async def answer(self, method: str, numbers: list[int], arguments: dict[str, Any], timeout: float) -> Any:
        if method not in RESULT_TYPES:
            raise ValueError(f"this agent does not know the request {method!r}")
        ranks = [self.ranks[number] for number in numbers if number in self.ranks]
        return await getattr(self, f"_answer_{method}")(ranks, timeout, **arguments)

    async def _answer_metrics(self, ranks: list[Rank], timeout: float, openmetrics: bool, node: bool) -> list[Piece]:
        samples = self._own_samples() if node else Samples(self.run_id)
        await self._collectors.collect(ranks, samples.of, samples, self._agent if node else None, timeout)
        return samples.render(openmetrics)

    @property
    def _agent(self) -> str:
        return f"{self.host}:{self.port}"

    def _own_samples(self) -> Samples:
        samples = Samples(self.run_id)
        samples.add("aggregator_connected", self.connected, agent=self._agent)
        exporter.add_counters(samples, self._agent)
        return samples

    async def export_metrics(self) -> None:
        ranks = list(self.ranks.values())
        await self.telemetry.export_metrics(ranks, self._collectors, self._own_samples(), self.run_id, self._agent)

    async def _answer_spans(
        self, ranks: list[Rank], timeout: float, ids: list[Any], steps: list[int], unended: str | None, export: bool
    ) -> list[RankSpans]:
        return await self.telemetry.spans(ranks, StepIds(*ids), set(steps), unended, export)

    async def _answer_busiest(self, ranks: list[Rank], timeout: float, step: int) -> list[tuple[float, int]]:
        busy = [(seconds, rank.number) for rank in ranks if (seconds := timeline.busy_seconds(rank, step)) is not None]
        return sorted(busy)[-MAX_TRACE_RANKS:]

    async def _answer_states(self, ranks: list[Rank], timeout: float) -> list[RankState]:
        return [self._state(rank) for rank in ranks]

    async def _answer_details(
        self, ranks: list[Rank], timeout: float, with_stacks: bool, among: int = 0
    ) -> list[tuple[RankState, RankDetail]]:
        deadline = time.monotonic() + timeout
        taking = (stacks.take(rank, self._spy, timeout) for rank in ranks if with_stacks)
        asking = (history.refresh_incomplete(rank, timeout) for rank in ranks)
        taken, _ = await asyncio.gather(asyncio.gather(*taking), asyncio.gather(*asking))
        self.scan()
        results = await source_text.with_sources(
            lambda: [(self._state(rank), detail_among(rank, among or self.world_size)) for rank in ranks],
            deadline - time.monotonic(),
        )
        for rank, (_, detail), found in zip(ranks, results, taken, strict=False):
            detail.stacks = rank.last_stacks() if rank.gone else found
        return results

    async def _answer_stacks(self, ranks: list[Rank], timeout: float) -> list[tuple[list[int], Stacks]]:
        taken = await asyncio.gather(*(_traced(rank, stacks.take(rank, self._spy, timeout)) for rank in ranks))
        return group_stacks([([rank.number], found) for rank, found in zip(ranks, taken, strict=True)])

    async def _answer_handler(
        self, ranks: list[Rank], timeout: float, name: str, query: str, body: bytes = b""
    ) -> dict[int, Answer]:
        calls = (_traced(rank, handlers.call(rank, self._spy, name, query, timeout, body)) for rank in ranks)
        answers = await asyncio.gather(*calls)
        return {rank.number: answer for rank, answer in zip(ranks, answers, strict=True)}

    async def _answer_samples(self, ranks: list[Rank], timeout: float, count: int) -> dict[int, list[Frames]]:
        sampled = await asyncio.gather(*(stacks.sample(rank, self._spy, count, timeout) for rank in ranks))
        return {rank.number: found for rank, found in zip(ranks, sampled, strict=True)}

    async def _answer_flame(self, ranks: list[Rank], timeout: float, seconds: int) -> dict[int, Profile]:
        if self._profiling.locked():
            busy = Profile(failure=Answer.failure("busy", "its node is taking another profile"))
            return {rank.number: busy for rank in ranks}
        async with self._profiling:
            taken = await asyncio.gather(*(sampling.profile(rank, self._spy, seconds, timeout) for rank in ranks))
        return {rank.number: found for rank, found in zip(ranks, taken, strict=True)}

    async def _answer_slot(self, ranks: list[Rank], timeout: float, name: str) -> dict[int, Any]:
        return {rank.number: rank.file.slot(name) for rank in ranks}

    async def _answer_control(self, ranks: list[Rank], timeout: float, message: dict[str, Any]) -> dict[int, Answer]:
        answers = await asyncio.gather(*(control.deliver(rank, message, timeout) for rank in ranks))
        return {rank.number: answer for rank, answer in zip(ranks, answers, strict=True)}

    async def _answer_dumps(
        self, ranks: list[Rank], timeout: float, capture: str | None, containing: str
    ) -> dict[int, dump_listing.Listing]:
        listings = await asyncio.gather(*(dump_listing.listing(rank, capture, containing, timeout) for rank in ranks))
        return {rank.number: listing for rank, listing in zip(ranks, listings, strict=True)}

    async def _answer_store(self, ranks: list[Rank], timeout: float) -> list[tuple[str, str]] | str | None:
        """The keys, or why they cannot be had, or None if the job has no TCPStore."""
        address = self.fact("store") or ""
        known = [secret for rank in ranks for secret in rank.secrets]
        if not tcp_store.is_tcp(address):
            return None
        for rank in self.ranks.values():
            if reason := rank.lacks("store_keys"):
                return reason
        return await asyncio.wait_for(tcp_store.listing(address, known), timeout)

    async def _answer_environment(self, ranks: list[Rank], timeout: float) -> dict[int, Environment]:
        return {
            rank.number: (
                secrets.mask_command(rank.process.command, rank.secrets),
                secrets.mask_environment(rank.process.environ),
            )
            for rank in ranks
        }


async def _traced(rank: Rank, asking: Awaitable[Asked]) -> Asked:
    with request_spans.child(f"rank {rank.number}", {"distobs.rank": rank.number}) as span:
        result = await asking
        if isinstance(result, Stacks):
            span.error = result.error or None
        elif result.reason not in ("", "absent"):
            span.error = f"{result.reason}: {result.text[:200]}"
        return result


def group_stacks(groups: list[tuple[list[int], Stacks]]) -> list[tuple[list[int], Stacks]]:
    """Joins the ranks whose threads all stand at the same lines. The smallest group comes first."""
    joined: dict[object, tuple[list[int], Stacks]] = {}
    for ranks, found in groups:
        places = sorted((thread.role, *map(_place_of, thread.frames)) for thread in found.threads)
        joined.setdefault((found.error, *places), ([], found))[0].extend(ranks)
    return sorted(
        ((sorted(ranks), found) for ranks, found in joined.values()), key=lambda group: (len(group[0]), group[0])
    )
