"""A node as the aggregator sees it: its digest, and its answers to requests."""

from __future__ import annotations

import asyncio
import json
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from distobs.agent import dump_listing, handlers, recorders, sampling, stacks, tcp_store
from distobs.agent.accounts.ways import WorkerSampler, ways_of
from distobs.agent.metrics.collectors import Collectors
from distobs.agent.rank import state, stderr_file
from distobs.agent.rank.history_limits import detail_among
from distobs.agent.rank.rank import Rank
from distobs.agent.rank_tracker import RankTracker
from distobs.agent.telemetry import Telemetry
from distobs.export import request_spans
from distobs.export.otlp import exporter
from distobs.export.prometheus import Samples
from distobs.host import launchers, source_text
from distobs.model.frames.last_stacks import with_ending
from distobs.model.frames.stacks import StackGroup, group_stacks
from distobs.model.masking import secrets
from distobs.model.runs.ledger import RankWays
from distobs.model.snapshot import Frames, RankDetail, RankState, Stacks
from distobs.model.spans import MAX_TRACE_RANKS, RankSpans
from distobs.protocol import control, requests
from distobs.protocol.dump_listing import DumpListing
from distobs.protocol.requests import BusyRank, RankEnvironment, StderrTail
from distobs.protocol.wire import Answer, Digest, Piece, Profile

R = TypeVar("R")
Asked = TypeVar("Asked", Stacks, Answer)
Answerer = Callable[["Node", Any, list[Rank], float], Awaitable[R]]
_ANSWERERS: dict[type[requests.NodeRequest[Any]], Answerer[Any]] = {}


def _answers(kind: type[requests.NodeRequest[R]]) -> Callable[[Answerer[R]], Answerer[R]]:
    """Makes a method the answerer of that request. mypy checks that it returns what the request declares."""
    return lambda answerer: _ANSWERERS.setdefault(kind, answerer)


class Node(RankTracker):
    """This node's ranks, with the collectors and the telemetry that read them. Used on the agent's event loop."""

    def __init__(self, folder: Path, on_change: Callable[[], None], warn: Callable[[str], None]) -> None:
        super().__init__(folder, on_change, warn)
        self.name = folder.name.rpartition("-")[2]
        self.host = socket.gethostname()
        self.port = 0
        self.run_id = "unknown"
        self.connected = False
        self.with_extra_metrics = True
        self.telemetry = Telemetry(self.host, self.name)
        self._collectors = Collectors(self.host)
        self._profiling = asyncio.Lock()
        self._workers = WorkerSampler(self._spy)

    def _state(self, rank: Rank) -> RankState:
        return state.state(rank, self.host, self.name, self.free_memory)

    def digest(self, run_id: str | None, with_evidence: bool = False) -> Digest:
        states = [self._state(rank) for rank in self.ranks.values()]
        job = self.fact("job_key") or ""
        run_id = run_id or self.fact("job")
        digest = Digest(
            self.name, self.host, self.port, self.generation, self.world_size, states, job, run_id, self.cancelled
        )
        self.telemetry.add_slow_steps(digest, self.ranks.values())
        if with_evidence:
            digest.details = {number: detail_among(rank, self.world_size) for number, rank in self.ranks.items()}
            for number, detail in digest.details.items():
                detail.stacks = self.ranks[number].last_stacks() if self.ranks[number].gone else None
        return digest

    @property
    def _agent(self) -> str:
        return f"{self.host}:{self.port}"

    def _own_samples(self) -> Samples:
        samples = Samples(self.run_id, self.with_extra_metrics)
        samples.add("aggregator_connected", self.connected, agent=self._agent)
        exporter.add_counters(samples, self._agent)
        return samples

    async def export_metrics(self) -> None:
        ranks = list(self.ranks.values())
        await self.telemetry.export_metrics(ranks, self._collectors, self._own_samples(), self.run_id, self._agent)

    async def reply_to(self, request: requests.NodeRequest[R], numbers: list[int], timeout: float) -> R:
        ranks = [self.ranks[number] for number in numbers if number in self.ranks]
        answerer: Answerer[R] = _ANSWERERS[type(request)]
        return await answerer(self, request, ranks, timeout)

    @_answers(requests.Metrics)
    async def _metrics(self, request: requests.Metrics, ranks: list[Rank], timeout: float) -> list[Piece]:
        samples = self._own_samples() if request.node else Samples(self.run_id, self.with_extra_metrics)
        await self._collectors.collect(ranks, samples.of, samples, self._agent if request.node else None, timeout)
        return samples.render(request.openmetrics)

    @_answers(requests.StepSpans)
    async def _spans(self, request: requests.StepSpans, ranks: list[Rank], timeout: float) -> list[RankSpans]:
        return await self.telemetry.spans(ranks, request, self.world_size)

    @_answers(requests.Busiest)
    async def _busiest(self, request: requests.Busiest, ranks: list[Rank], timeout: float) -> list[BusyRank]:
        spent = {rank.number: self.telemetry.busy_seconds(rank, request.step) for rank in ranks}
        busy = [BusyRank(seconds, number) for number, seconds in spent.items() if seconds is not None]
        return sorted(busy)[-MAX_TRACE_RANKS:]

    @_answers(requests.States)
    async def _states(self, request: requests.States, ranks: list[Rank], timeout: float) -> list[RankState]:
        return [self._state(rank) for rank in ranks]

    @_answers(requests.Details)
    async def _details(
        self, request: requests.Details, ranks: list[Rank], timeout: float
    ) -> list[tuple[RankState, RankDetail]]:
        deadline = time.monotonic() + timeout
        taking = (stacks.take(rank, self._spy, timeout) for rank in ranks if request.with_stacks)
        asking = (recorders.refresh_incomplete(rank, timeout) for rank in ranks)
        # A dead rank's last Xid may come a moment after its death.
        taken, _, _ = await asyncio.gather(asyncio.gather(*taking), asyncio.gather(*asking), self.gpus.settle())
        for rank, found in zip(ranks, taken, strict=False):
            rank.recorded.note_stacks(found)
        self.scan()
        results = await source_text.with_sources(
            lambda: [(self._state(rank), detail_among(rank, request.among or self.world_size)) for rank in ranks],
            deadline - time.monotonic(),
        )
        for rank, (_, detail), found in zip(ranks, results, taken, strict=False):
            detail.stacks = rank.last_stacks() if rank.gone else found
        return results

    @_answers(requests.ReadRecorders)
    async def _recorders(self, request: requests.ReadRecorders, ranks: list[Rank], timeout: float) -> dict[int, bool]:
        return await _each(ranks, lambda rank: recorders.read_history(rank, timeout))

    @_answers(requests.TakeStacks)
    async def _stacks(self, request: requests.TakeStacks, ranks: list[Rank], timeout: float) -> list[StackGroup]:
        taken = await _each(ranks, lambda rank: _traced(rank, stacks.take(rank, self._spy, timeout)))
        return group_stacks(
            {rank.number: with_ending(taken[rank.number], rank.ending(), rank.process.pid) for rank in ranks}
        )

    @_answers(requests.CallHandler)
    async def _handler(self, request: requests.CallHandler, ranks: list[Rank], timeout: float) -> dict[int, Answer]:
        def call(rank: Rank) -> Awaitable[Answer]:
            return _traced(rank, handlers.call(rank, self._spy, request.name, request.query, timeout, request.body))

        return await _each(ranks, call)

    @_answers(requests.SampleStacks)
    async def _samples(
        self, request: requests.SampleStacks, ranks: list[Rank], timeout: float
    ) -> dict[int, list[Frames]]:
        return await _each(ranks, lambda rank: stacks.sample(rank, self._spy, request.count, timeout))

    @_answers(requests.Flame)
    async def _flame(self, request: requests.Flame, ranks: list[Rank], timeout: float) -> dict[int, Profile]:
        if self._profiling.locked():
            busy = Profile(failure=Answer.failure("busy", "its node is taking another profile"))
            return {rank.number: busy for rank in ranks}
        async with self._profiling:
            return await _each(ranks, lambda rank: sampling.profile(rank, self._spy, request.seconds, timeout))

    @_answers(requests.ReadSlot)
    async def _slot(self, request: requests.ReadSlot, ranks: list[Rank], timeout: float) -> dict[int, object]:
        return {rank.number: rank.file.unchecked_slot(request.name) for rank in ranks}

    @_answers(requests.SendControl)
    async def _control(self, request: requests.SendControl, ranks: list[Rank], timeout: float) -> dict[int, Answer]:
        body = json.dumps(request.message).encode()
        return await _each(ranks, lambda rank: rank.call(control.HANDLER, "", timeout, body))

    @_answers(requests.ListDumps)
    async def _dumps(self, request: requests.ListDumps, ranks: list[Rank], timeout: float) -> dict[int, DumpListing]:
        return await _each(ranks, lambda rank: dump_listing.listing(rank, request.capture, request.containing, timeout))

    @_answers(requests.ListStore)
    async def _store(self, request: requests.ListStore, ranks: list[Rank], timeout: float) -> requests.StoreKeys:
        address = self.fact("store") or ""
        known = [secret for rank in ranks for secret in rank.secrets]
        if not tcp_store.is_tcp(address):
            return None
        for rank in self.ranks.values():
            if reason := rank.lacks("store_keys"):
                return reason
        try:
            return await asyncio.wait_for(tcp_store.listing(address, known), timeout)
        except asyncio.TimeoutError:
            trouble = f"the store at {address} has not listed its keys within {timeout:.1f} s"
        except tcp_store.StoreError as error:
            trouble = str(error)
        environs = (rank.process.environ for rank in self.ranks.values())
        hosted = {launchers.store_address(each) for each in environs if launchers.launcher_hosts_store(each)}
        if address.rpartition(":")[2] in {each.rpartition(":")[2] for each in hosted}:
            trouble += f". {requests.TORCHRUN_HOSTS_STORE}"
        raise requests.SilentStoreError(secrets.mask_text(trouble, known))

    @_answers(requests.ReadEnvironment)
    async def _environment(
        self, request: requests.ReadEnvironment, ranks: list[Rank], timeout: float
    ) -> dict[int, RankEnvironment]:
        return {
            rank.number: RankEnvironment(
                secrets.mask_command(rank.process.command, rank.secrets), secrets.mask_environment(rank.process.environ)
            )
            for rank in ranks
        }

    @_answers(requests.ReadWays)
    async def _ways(self, request: requests.ReadWays, ranks: list[Rank], timeout: float) -> dict[int, RankWays]:
        self._workers.sample_some(ranks)
        return await source_text.with_sources(lambda: {rank.number: ways_of(rank) for rank in ranks}, timeout / 2)

    @_answers(requests.ReadStderr)
    async def _stderr(self, request: requests.ReadStderr, ranks: list[Rank], timeout: float) -> list[StderrTail]:
        # Ranks that were not asked may write to the same file.
        known = [secret for rank in self.ranks.values() for secret in rank.secrets]
        places = {rank.number: rank.stderr_file.place(is_alive=not rank.gone) for rank in ranks}
        return await stderr_file.tails(places, known, timeout)


if _unanswered := [kind.__name__ for kind in requests.REQUESTS.values() if kind not in _ANSWERERS]:
    raise TypeError(f"Node has no method marked @_answers for {', '.join(_unanswered)}")


async def _each(ranks: list[Rank], ask: Callable[[Rank], Awaitable[R]]) -> dict[int, R]:
    """Asks all ranks at once."""
    results = await asyncio.gather(*map(ask, ranks))
    return {rank.number: result for rank, result in zip(ranks, results, strict=True)}


async def _traced(rank: Rank, asking: Awaitable[Asked]) -> Asked:
    with request_spans.child(f"rank {rank.number}", {"distobs.rank": rank.number}) as span:
        result = await asking
        if isinstance(result, Stacks):
            span.error = result.error or None
        elif result.reason not in ("", "absent"):
            span.error = f"{result.reason}: {result.text[:200]}"
        return result
