"""Asks many nodes at once under one deadline. Equal requests that overlap share one fan-out."""

from __future__ import annotations

import asyncio
import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from distobs.aggregator.cluster.links import LinkError
from distobs.aggregator.cluster.roster import Member, Roster
from distobs.export import request_spans
from distobs.export.prometheus import Exemplars
from distobs.host.log import log
from distobs.model.catalogue import FETCH_BUCKETS, FETCH_ENDPOINTS, USUAL_FETCH_ENDPOINTS
from distobs.model.masking.secrets import mask_text
from distobs.model.ranks import name_ranks
from distobs.model.scale import policy_for
from distobs.model.spans import Attributes
from distobs.protocol.requests import CallHandler, NodeRequest
from distobs.protocol.wire import Answer

MAX_ENDPOINT_LABELS = 20  # from then on, a handler that is not among FETCH_ENDPOINTS counts as `other`
MAX_NODE_SPANS = 32
# A node gets less time than the whole, so that it can still say which of its ranks were late.
_NODE_SHARE = 0.85
R = TypeVar("R")
Shrink = Callable[[Member, R], R]


@dataclass
class Gathered(Generic[R]):
    """What a fan-out brought. Callers that shared it get the same object, and must not change it."""

    result: R  # all nodes' replies as one
    failures: dict[int, Answer]  # why each rank gave nothing, be it through its own fault or its node's
    counted: list[int] = field(default_factory=list)  # those of them that the metrics count as failed


class BucketCounts:
    """A histogram: the count of each bucket, and the sum."""

    def __init__(self, buckets: tuple[float, ...]) -> None:
        self._buckets = buckets
        self.counts = [0.0] * (len(buckets) + 1)
        self.total = 0.0
        self.exemplars = Exemplars(buckets)

    def add(self, value: float) -> None:
        self.counts[bisect_left(self._buckets, value)] += 1
        self.total += value


class FanOut:
    """Asks one job's nodes, on the event loop. Owns the requests in flight, and their durations and failures."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.durations = {endpoint: BucketCounts(FETCH_BUCKETS) for endpoint in USUAL_FETCH_ENDPOINTS}
        self.failures: Counter[tuple[str, str]] = Counter()  # by endpoint and reason
        self._running: dict[str, asyncio.Task[Gathered[Any]]] = {}

    async def ask(
        self, request: NodeRequest[R], ranks: list[int], timeout: float, shrink: Shrink[R] | None = None
    ) -> Gathered[R]:
        """`shrink` gets each reply before the next is decoded, for replies too large to be held all at once."""
        key = repr((request, ranks, timeout))
        endpoint = self._label(request.endpoint)
        is_shared = key in self._running
        attributes: Attributes = {"distobs.endpoint": endpoint, "distobs.ranks": len(ranks)}
        with request_spans.child("fan-out", attributes | {"distobs.shared": is_shared}) as span:
            if not is_shared:
                self._running[key] = asyncio.create_task(self._gather(request, ranks, timeout, shrink, endpoint))
                self._running[key].add_done_callback(lambda _: self._running.pop(key))
            gathered = await asyncio.shield(self._running[key])
            if gathered.counted:
                span.error = f"nothing came from {name_ranks(gathered.counted)}"
            if not is_shared:
                request_spans.on_export(partial(self.durations[endpoint].exemplars.add, span))
        return gathered

    async def handler(
        self, name: str, ranks: list[int], timeout: float, query: str = "", body: bytes = b""
    ) -> dict[int, Answer]:
        """Each rank's answer or failure, in the order of `ranks`."""
        gathered = await self.ask(CallHandler(name, query, body), ranks, timeout)
        return {rank: gathered.result.get(rank) or gathered.failures[rank] for rank in ranks}

    def _label(self, endpoint: str) -> str:
        is_known = endpoint in self.durations or endpoint in FETCH_ENDPOINTS
        if not is_known and len(self.durations) >= MAX_ENDPOINT_LABELS:
            endpoint = "other"
        self.durations.setdefault(endpoint, BucketCounts(FETCH_BUCKETS))
        return endpoint

    async def _gather(
        self, request: NodeRequest[R], ranks: list[int], timeout: float, shrink: Shrink[R] | None, endpoint: str
    ) -> Gathered[R]:
        began = time.monotonic()
        asking = _Asking(request, timeout, shrink)
        await asking.ask_all(self.roster, ranks)
        self.durations[endpoint].add(time.monotonic() - began)
        result = request.merge(asking.replies)
        failures = asking.failures | request.take_failures(result)
        counted = [rank for rank, failure in failures.items() if failure.reason not in ("", "absent")]
        self.failures.update((endpoint, failures[rank].reason) for rank in counted)
        for rank in request.left_out(result, ranks) - failures.keys():
            failures[rank] = Answer.failure("missing", "it has just been replaced")
        return Gathered(result, failures, counted)


class _Asking(Generic[R]):
    """One request to many nodes, with one timer for all: a timer for each would cost as much as the asking."""

    def __init__(self, request: NodeRequest[R], timeout: float, shrink: Shrink[R] | None) -> None:
        self.replies: list[R] = []
        self.failures: dict[int, Answer] = {}  # the ranks of the nodes that gave no reply
        self._request = request
        self._timeout = timeout
        self._shrink = shrink
        self._is_overdue = False
        self._silent = itertools.count()

    async def ask_all(self, roster: Roster, ranks: list[int]) -> None:
        policy = policy_for(len(ranks))
        deadline = time.monotonic() + self._timeout * policy.asking_share
        asked: dict[Member, list[int]] = {}
        for rank in ranks:
            member = roster.holder(rank)
            if member is None:
                self.failures[rank] = Answer.failure("missing", "it has not reported to this agent")
            elif member in asked:
                asked[member].append(rank)
            else:
                asked[member] = [rank]
        tasks = [asyncio.create_task(self._ask_in_span(place, *each)) for place, each in enumerate(asked.items())]
        answered = asyncio.gather(*tasks)
        try:
            while True:
                left = max(0.0, deadline - time.monotonic())
                await asyncio.wait([answered], timeout=min(left, policy.silence_check_seconds))
                if answered.done() or left <= policy.silence_check_seconds or time.monotonic() >= deadline:
                    break
                for member in roster.falling_silent():
                    member.link.stop_waiting()
            self._is_overdue = True
        finally:
            if not answered.done():
                for task in tasks:
                    task.cancel()
        await answered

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
            if member.is_out_of_sight:
                reason = "dead" if member.has_ended else "unreachable"
                raise LinkError(reason, f"its node {member.digest.host} does not report")
            reply = await member.link.ask(self._request, own, self._timeout * _NODE_SHARE)
            self.replies.append(self._shrink(member, reply) if self._shrink else reply)
            return None
        except (asyncio.CancelledError, asyncio.TimeoutError) as error:
            if isinstance(error, asyncio.CancelledError) and not self._is_overdue:
                raise
            failure = Answer.failure("timeout", f"its node gave no answer within {self._timeout:.1f} s")
        except LinkError as error:
            failure = Answer.failure(error.reason, str(error))
        except Exception as error:
            log.warning("the request %s has failed", self._request.method, exc_info=error)
            failure = Answer.failure("error", mask_text(f"{type(error).__name__}: {error}"))
        self.failures |= dict.fromkeys(own, failure)
        return f"{failure.reason}: {failure.text}"
