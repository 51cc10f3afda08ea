"""Asks many nodes at once under one deadline. Equal requests that overlap share one fan-out."""

from __future__ import annotations

import asyncio
import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distobs.aggregator.cluster.links import LinkError, RemoteLink
from distobs.aggregator.cluster.process_limits import share_frames
from distobs.aggregator.cluster.roster import Member, Roster
from distobs.export import request_spans
from distobs.export.prometheus import Exemplars
from distobs.host.log import log
from distobs.model import scale
from distobs.model.catalogue import FETCH_BUCKETS
from distobs.model.ranks import name_ranks
from distobs.model.secrets import mask_text
from distobs.model.snapshot import Frames
from distobs.model.spans import Attributes
from distobs.protocol.wire import Answer

MAX_ENDPOINT_LABELS = 20
MAX_NODE_SPANS = 32
# A node gets less time than the whole, so that it can still say which of its ranks were late.
_NODE_SHARE = 0.85
_SHARE_AMONG_MANY = 0.9  # the rest is for putting thousands of answers together
_LOOK_FOR_SILENCE_SECONDS = 0.5


@dataclass
class Fetched:
    results: list[Any] = field(default_factory=list)  # one for each node that answered
    failures: dict[int, Answer] = field(default_factory=dict)  # the ranks of those that did not
    failed_ranks: list[int] = field(default_factory=list)  # also those that failed on a node that answered


class Tally:
    """A histogram: the count of each bucket, and the sum."""

    def __init__(self, buckets: tuple[float, ...]) -> None:
        self._buckets, self.counts, self.total = buckets, [0.0] * (len(buckets) + 1), 0.0
        self.exemplars = Exemplars(buckets)

    def add(self, value: float) -> None:
        self.counts[bisect_left(self._buckets, value)] += 1
        self.total += value


class FanOut:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.durations: dict[str, Tally] = {}
        self.failures: Counter[tuple[str, str]] = Counter()
        self._running: dict[str, asyncio.Task[Fetched]] = {}

    async def fetch(self, method: str, ranks: list[int], timeout: float, **arguments: Any) -> Fetched:
        key = repr((method, ranks, timeout, arguments))
        endpoint = self._label(arguments.get("name", method))
        attributes: Attributes = {
            "distobs.endpoint": endpoint,
            "distobs.ranks": len(ranks),
            "distobs.shared": key in self._running,
        }
        with request_spans.child("fan-out", attributes) as span:
            if key not in self._running:
                self._running[key] = asyncio.create_task(self._fetch(method, ranks, timeout, arguments, endpoint))
                self._running[key].add_done_callback(lambda _: self._running.pop(key))
            fetched = await asyncio.shield(self._running[key])
            if fetched.failed_ranks:
                span.error = f"nothing came from {name_ranks(fetched.failed_ranks)}"
            if not span.attributes["distobs.shared"]:
                request_spans.on_export(partial(self.durations[endpoint].exemplars.add, span))
        return fetched

    def _label(self, endpoint: str) -> str:
        if endpoint not in self.durations and len(self.durations) >= MAX_ENDPOINT_LABELS:
            endpoint = "other"
        self.durations.setdefault(endpoint, Tally(FETCH_BUCKETS))
        return endpoint

    async def handler(
        self, name: str, ranks: list[int], timeout: float, query: str = "", body: bytes = b""
    ) -> dict[int, Answer]:
        fetched = await self.fetch("handler", ranks, timeout, name=name, query=query, body=body)
        answers = fetched.failures | {rank: answer for result in fetched.results for rank, answer in result.items()}
        return {rank: answers.get(rank) or Answer.failure("missing", "it has just been replaced") for rank in ranks}

    async def _fetch(
        self, method: str, ranks: list[int], timeout: float, arguments: dict[str, Any], endpoint: str
    ) -> Fetched:
        began = time.monotonic()
        fetched = await _Round(method, arguments, timeout).ask_all(self.roster, ranks)
        self.durations[endpoint].add(time.monotonic() - began)
        reasons = {rank: reason for rank, reason in _reasons(method, fetched) if reason not in ("", "absent")}
        self.failures.update((endpoint, reason) for reason in reasons.values())
        fetched.failed_ranks = list(reasons)
        return fetched


class _Round:
    """One request to many nodes, with one timer for all: a timer for each would cost as much as the asking."""

    def __init__(self, method: str, arguments: dict[str, Any], timeout: float) -> None:
        self._method, self._arguments, self._timeout = method, arguments, timeout
        self._fetched, self._overdue = Fetched(), False
        self._frames: dict[Frames, Frames] = {}
        self._silent = itertools.count()

    async def ask_all(self, roster: Roster, ranks: list[int]) -> Fetched:
        many = scale.is_large(len(ranks))
        deadline = time.monotonic() + self._timeout * (_SHARE_AMONG_MANY if many else 1)
        asked: dict[str, tuple[Member, list[int]]] = {}
        for rank in ranks:
            if member := roster.holder(rank):
                (asked.get(node := member.digest.node) or asked.setdefault(node, (member, [])))[1].append(rank)
            else:
                self._fetched.failures[rank] = Answer.failure("missing", "it has not reported to this agent")
        tasks = [asyncio.create_task(self._ask_in_span(place, *each)) for place, each in enumerate(asked.values())]
        answered = asyncio.gather(*tasks)
        try:
            while True:
                left = max(0.0, deadline - time.monotonic())
                await asyncio.wait([answered], timeout=min(left, _LOOK_FOR_SILENCE_SECONDS) if many else left)
                if answered.done() or time.monotonic() >= deadline:
                    break
                # Among so many, some node is always falling silent, and must not make each request take its whole time.
                for member in roster.falling_silent() if many else ():
                    if isinstance(member.link, RemoteLink):
                        member.link.stop_waiting()
            self._overdue = True
        finally:
            for task in tasks if not answered.done() else ():
                task.cancel()
        await answered
        return self._fetched

    async def _ask_in_span(self, place: int, member: Member, own: list[int]) -> None:
        # Silent nodes are the ones to see in a trace, wherever they stand in a large job.
        if place < MAX_NODE_SPANS or (not member.is_fresh and next(self._silent) < MAX_NODE_SPANS):
            attributes: Attributes = {"server.address": member.digest.host, "distobs.ranks": len(own)}
            with request_spans.child("node", attributes, "client") as span:
                span.error = await self._ask(member, own)
        else:
            request_spans.leave_trace()
            await self._ask(member, own)

    async def _ask(self, member: Member, own: list[int]) -> str | None:
        """Returns what went wrong."""
        try:
            if not member.is_fresh and member.link.address:
                reason = "dead" if member.has_ended else "unreachable"
                raise LinkError(reason, f"its node {member.digest.host} does not report")
            self._keep(member, await member.link.ask(self._method, own, self._arguments, self._timeout * _NODE_SHARE))
            return None
        except (asyncio.CancelledError, asyncio.TimeoutError) as error:
            if isinstance(error, asyncio.CancelledError) and not self._overdue:
                raise
            failure = Answer.failure("timeout", f"its node gave no answer within {self._timeout:.1f} s")
        except LinkError as error:
            failure = Answer.failure(error.reason, str(error))
        except Exception as error:
            log.warning("the request %s has failed", self._method, exc_info=error)
            failure = Answer.failure("error", mask_text(f"{type(error).__name__}: {error}"))
        self._fetched.failures |= dict.fromkeys(own, failure)
        return f"{failure.reason}: {failure.text}"

    def _keep(self, member: Member, result: Any) -> None:
        """Each answer is made small before the next is decoded, or all would be held at their full size."""
        if self._method == "states":
            return member.refresh(result)
        if self._method == "details" and member.link.address:
            share_frames((detail for _, detail in result), self._frames)
        self._fetched.results.append(result)


def _reasons(method: str, fetched: Fetched) -> Iterator[tuple[int, str]]:
    for answers in (fetched.failures, *(fetched.results if method in ("handler", "control") else ())):
        yield from ((rank, answer.reason) for rank, answer in answers.items())
    for result in fetched.results if method == "flame" else ():
        yield from ((rank, profile.failure.reason) for rank, profile in result.items() if profile.failure)
    for result in fetched.results if method == "stacks" else ():
        for ranks, found in result:
            if found.error:
                yield from ((rank, "dead" if found.source == "crash" else "error") for rank in ranks)
