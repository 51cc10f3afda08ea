"""Who waits for whom, across all groups and pairs.

On the CPU a rank waits for the operation that it is blocked in. On a device the host runs ahead, so a
rank waits for its oldest incomplete operation, whatever its stack shows.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import Issued, View
from distobs.model import scale
from distobs.model.origin import MACHINERY, origin
from distobs.model.ranks import from_runs
from distobs.model.snapshot import Channel, Group

# Digests from different nodes differ in age, so a shorter wait may already be over.
LEAST_WAIT_SECONDS = 1.5
Waiters = dict[frozenset[int], list[int]]  # the ranks that wait, by those that they wait for
_NOBODY = frozenset[int]()


@dataclass
class Wait:
    issued: Issued
    blockers: frozenset[int]  # empty if everyone has arrived
    certain: bool  # false if the rank might be free to go on


class WaitGraph:
    def __init__(self, view: View) -> None:
        self._view = view
        self._absent: dict[Hashable, frozenset[int]] = {}
        self._standings: dict[Hashable, list[tuple[float, int]]] = {}
        self._detailed: dict[Hashable, list[int]] = {}
        self._passing: dict[Hashable, frozenset[int]] = {}
        self._union = cache(frozenset[int]().union)
        # A cache around a method would make a cycle, and keep the whole snapshot until the garbage collector runs.
        self._fronts: dict[int, list[Issued]] = {}
        self.hung_devices: set[int] = set()
        self.has_known = cache(lambda ranks: any(rank in view.ranks for rank in ranks))
        self.singled_out = {rank for each in view.snapshot.singled_out for rank in from_runs(each.ranks)}
        detailed = (rank for rank in view.ranks if rank in view.snapshot.details)
        waits = {rank: wait for rank in detailed if self._is_held_up(rank) and (wait := self._wait_of(rank))}
        # If all have arrived and the GIL is held, the wait is over, and the rank cannot return from it.
        self.waits = {rank: wait for rank, wait in waits.items() if wait.blockers or not view.is_gil_held(rank)}
        if scale.is_large(len(view.ranks)) and any(state.rank not in view.snapshot.details for state in view.living):
            self.hung_devices &= self.singled_out  # such a device may only be waiting for one whose details we lack

    def is_victim(self, rank: int) -> bool:
        """It ended in an operation: the back end raised, or aborted the process."""
        ending = self._view.ranks[rank].ending
        if ending is None:
            return False
        return endings.from_peer(ending.error) or (ending.signal == "SIGABRT" and bool(self.front(rank)))

    def _is_held_up(self, rank: int) -> bool:
        state = self._view.ranks[rank]
        if state.ending is not None and not state.ending.gone and state.ending.error is None:
            return False
        if state.ending is not None:
            killed = endings.was_asked_to_end(state.ending) or state.ending.signal == "SIGKILL"
            return self.is_victim(rank) or (killed and not state.stopped_for and state.idle >= LEAST_WAIT_SECONDS)
        return state.idle >= min(LEAST_WAIT_SECONDS, self._view.stall_seconds(None)) and not state.stopped_for

    def _wait_of(self, rank: int) -> Wait | None:
        view = self._view
        state, history = view.ranks[rank], [issued for issued in view.history(rank) if not issued.op.background]
        if front := self.front(rank):
            return self._device_wait(rank, front)
        if state.waiting and (issued := view.stream(rank, state.waiting[0]).get(state.waiting[1])):
            return Wait(issued, self.absent(issued), certain=True)
        if not history or history[-1].op.on_device:
            return None
        if self.is_victim(rank):
            history = [issued for issued in history if not issued.call.handling] or history
        certain = self.is_victim(rank) or self._blocked_in_torch(rank, history[-1])
        if not certain and not self._seems_to_wait(rank):
            return None
        unmatched = [issued for issued in history if self._absent_known(issued)]
        # A send or receive that was only posted does not hold the rank up, unless nothing else does.
        issued = min(unmatched, key=lambda issued: issued.call.op in ("send", "recv"), default=history[-1])
        if not unmatched and not certain and not self._awaits_a_lost_node(issued):
            return None
        return Wait(issued, self.absent(issued), certain and len({each.call.channel for each in unmatched}) <= 1)

    def _blocked_in_torch(self, rank: int, last: Issued) -> bool:
        state, stack = self._view.ranks[rank], self._view.stack(rank)
        if state.phase == "wait":
            return True
        if state.phase == "backward":
            # DDP waits at the end of backward, in C++; a hook of the user's on top of the stack is no such wait.
            in_ddp = not stack or origin(stack[0].file) == MACHINERY
        else:
            # Its reducer also waits before a forward pass, as when the ranks agree on new buckets in their second step.
            in_ddp = bool(stack) and stack[0].file.endswith("/torch/nn/parallel/distributed.py")
        detail = self._view.snapshot.details[rank]
        computing = detail.stacks is not None and (detail.stacks.cpu or 0) > 0.5
        return in_ddp and not computing and last.op.step == state.steps and last.op.batch == state.batch

    def _awaits_a_lost_node(self, issued: Issued) -> bool:
        """A lost node's counts are unknown, so only a line that waits in so many words shows it."""
        lost = (rank for node in self._view.snapshot.lost for rank in node.ranks)
        waits = any("wait(" in frame.text for frame in self._view.stack(issued.rank)[:1])
        return waits and not self.absent(issued).isdisjoint(lost)

    def _seems_to_wait(self, rank: int) -> bool:
        stack = self._view.stack(rank)
        top = stack[0] if stack else None
        return top is not None and (
            "wait(" in top.text or "/torch/futures/" in top.file or "/torch/distributed/" in top.file
        )

    def front(self, rank: int) -> list[Issued]:
        """The oldest incomplete device operation, with the rest of its batch, which is an unordered set."""
        if rank not in self._fronts:
            self._fronts[rank] = self._find_front(rank)
        return self._fronts[rank]

    def _find_front(self, rank: int) -> list[Issued]:
        history = [issued for issued in self._view.history(rank) if issued.op.on_device and not issued.op.background]
        first = next((place for place, issued in enumerate(history) if self._incomplete(issued)), None)
        if first is None:
            return []
        front = history[first : first + 1]
        for issued in history[first + 1 :]:
            batched = _may_be_batched(issued) and _may_be_batched(front[0])
            if not batched or (issued.call.frames, issued.position) != (front[0].call.frames, front[0].position):
                break
            front.append(issued)
        return front

    def _completions_known(self, issued: Issued) -> bool:
        channel, counts = self._view.channel(issued), self._view.snapshot.details[issued.rank].incomplete
        return channel is not None and channel.group in (counts or ())

    def _incomplete(self, issued: Issued) -> bool:
        if not self._completions_known(issued):
            return issued.op.reached is False or self._absent_known(issued) or self._others_lag(issued)
        channel, counts = issued.call.channel, self._view.snapshot.details[issued.rank].incomplete or {}
        return issued.op.seq > self._view.count(issued.rank, channel) - counts.get(channel, 0)

    def _device_wait(self, rank: int, front: list[Issued]) -> Wait | None:
        issued = front[0]
        if issued.op.reached is False:
            self.hung_devices.add(rank)
            return None
        for each in front:
            if absent := self.absent(each):
                return Wait(each, self._union(absent, self._late(each), *map(self.absent, front)), certain=True)
        # Everyone has issued it. Those whose device is still at something else are what it waits for.
        behind = self._union(*(self._partners_that(self._is_queued, each) for each in front))
        if not behind and self._others_are_past(issued):
            self.hung_devices.add(rank)
            return None
        return Wait(issued, behind, certain=True)

    def _is_queued(self, issued: Issued) -> bool:
        if issued.op.reached is not None:
            return not issued.op.reached
        return self._incomplete(issued) and issued not in self.front(issued.rank)

    def _others_lag(self, issued: Issued) -> bool:
        return bool(self._late(issued))

    def _late(self, issued: Issued) -> frozenset[int]:
        """The partners whose device has not got as far as this operation."""
        return self._partners_that(_is_unreached, issued)

    def _others_are_past(self, issued: Issued) -> bool:
        own = {issued.rank}
        past, short = (self._partners_that(test, issued) for test in (self._is_past, self._may_be_short))
        return not past <= own and short <= own

    def _is_past(self, issued: Issued) -> bool:
        return self._completions_known(issued) and not self._incomplete(issued)

    def _may_be_short(self, issued: Issued) -> bool:
        return not self._is_past(issued)

    def _partners_that(self, test: Callable[[Issued], bool], issued: Issued) -> frozenset[int]:
        """Those whose part passes the test, this rank's included. Worked out once for a group, not per member."""
        ranks, channel = self._partners(issued.rank, issued.call.channel)
        lane = (channel, *ranks[:2])
        # By name, since a bound method as a key would make a cycle too.
        if (key := (test.__name__, lane, issued.op.seq)) not in self._passing:
            if lane not in self._detailed:
                self._detailed[lane] = [rank for rank in ranks if rank in self._view.snapshot.details]
            parts = (self._view.stream(rank, channel).get(issued.op.seq) for rank in self._detailed[lane])
            self._passing[key] = frozenset(part.rank for part in parts if part is not None and test(part))
        return self._passing[key]

    def _partners(self, rank: int, name: str) -> tuple[list[int], str]:
        """The ranks that must take part, and the channel on which they would."""
        channel = self._view.ranks[rank].channels.get(name)
        if channel is None or (channel.kind in ("send", "recv") and channel.peer is None):
            return [], ""
        if channel.peer is None:
            return self._view.members(rank, channel.group), name
        other_way = "recv" if channel.kind == "send" else "send"
        return [channel.peer], f"{channel.group} {other_way} {rank} {channel.tag}"

    def absent(self, issued: Issued) -> frozenset[int]:
        return self.absent_from(issued.rank, issued.call.channel, issued.op.seq)

    def absent_from(self, issuer: int, name: str, seq: int) -> frozenset[int]:
        """The partners that have not issued their part of that operation, or of which nothing is known."""
        view, state = self._view, self._view.ranks[issuer]
        channel = state.channels.get(name)
        group = state.groups.get(channel.group) if channel else None
        if channel is None or group is None or (state.blind and not view.sees(issuer)):
            return _NOBODY
        if channel.kind in ("send", "recv"):
            partners, their_channel = self._partners(issuer, name)
            behind = partners and self._issued_by(partners[0], their_channel, channel, group) < seq
            return frozenset(partners) if behind else _NOBODY
        lane = (name, group.prior, *group.members)
        if (known := self._absent.get((lane, seq))) is None:
            if lane not in self._standings:
                members = view.members(issuer, channel.group)
                self._standings[lane] = sorted((self._issued_by(rank, name, channel, group), rank) for rank in members)
            standings = self._standings[lane]
            known = self._absent[lane, seq] = frozenset(rank for _, rank in standings[: bisect_left(standings, (seq,))])
        return known

    def _issued_by(self, partner: int, name: str, channel: Channel, group: Group) -> float:
        """Its count on that channel: below any if the rank is unknown, and above any if it cannot be compared."""
        view = self._view
        if (state := view.ranks.get(partner)) is None:
            return -math.inf
        theirs = state.groups.get(channel.group)
        if not view.sees(partner) or (theirs and theirs.prior != group.prior and channel.kind == "collective"):
            return math.inf
        # A receive from any rank may have taken this send.
        loose = view.count(partner, f"{channel.group} recv") if channel.kind == "send" else 0
        return view.count(partner, name) + loose

    def _absent_known(self, issued: Issued) -> bool:
        return self.has_known(self.absent(issued))

    def roots(self) -> set[int]:
        """Ranks that are waited for, and that wait for nobody."""
        awaited = set().union(*{wait.blockers for wait in self.waits.values()})
        ranks, details = self._view.ranks, self._view.snapshot.details
        if self.singled_out:
            awaited &= self.singled_out
        elif scale.is_large(len(ranks)):  # some of thousands of nodes are late with their details, and may well wait
            awaited = {rank for rank in awaited if rank in details or rank not in ranks or ranks[rank].ending}
        return awaited - self.waits.keys()

    def awaited_by(self, ranks: Iterable[int]) -> list[Issued]:
        """What those ranks wait in, as far as their details have been fetched."""
        return [self.waits[rank].issued for rank in ranks if rank in self.waits]

    def waiting_for(self, ranks: Iterable[int]) -> list[int]:
        """Directly or through others."""
        waiters, targets = Waiters(), set(ranks)
        for rank, wait in self.waits.items():
            waiters.setdefault(wait.blockers, []).append(rank)
        for each in self._view.snapshot.singled_out:
            if targets.issuperset(culprits := frozenset(from_runs(each.ranks))):
                waiters.setdefault(culprits, []).extend(from_runs(each.waiting))
        return waiting_for(waiters, targets)

    def has_hung(self, ranks: list[int]) -> bool:
        """A rank has waited too long for one of these, and nobody that it waits for has done anything in that time.

        A rank that steps, runs its model or draws batches is at work, however long others have to wait for it.
        """
        states, limit = self._view.ranks, self._view.thresholds.hang_after
        at_work = {state.rank for state in self._view.living if state.idle < limit}
        overdue = {wait.blockers for rank, wait in self.waits.items() if states[rank].idle >= limit}
        return any(not blockers.isdisjoint(ranks) and blockers.isdisjoint(at_work) for blockers in overdue)

    def knots(self) -> list[list[int]]:
        """Sets of ranks that can never go on, because each waits, in the end, for each other one."""
        edges = {rank: wait.blockers for rank, wait in self.waits.items() if wait.certain}
        components = [sorted(part) for part in _strong_components(edges) if len(part) > 1]
        held_by_roots = set(self.waiting_for(self.roots())) if components else set()
        in_cycles = {rank for part in components for rank in part}
        knots = []
        for part in components:
            outside = set().union(*{edges[rank] for rank in part}) - set(part)
            downstream = not in_cycles.isdisjoint(outside)
            # Streams of one device run side by side, so there a cycle is proof only if nothing else explains it.
            unproven = any(self.waits[rank].issued.op.on_device for rank in part) and part[0] in held_by_roots
            if not downstream and not unproven:
                knots.append(part)
        return knots


def waiting_for(waiters: Waiters, targets: set[int]) -> list[int]:
    left, reached, newest = dict(waiters), set(targets), targets
    while newest:
        newest = {rank for blockers in list(left) if not blockers.isdisjoint(newest) for rank in left.pop(blockers)}
        reached |= newest
    return sorted(reached - targets)


def _may_be_batched(issued: Issued) -> bool:
    """A probe that has gone light records neither the function nor its lines."""
    call = issued.call
    return call.api == "batch_isend_irecv" or (call.op in ("send", "recv") and not call.api and not call.frames)


def _is_unreached(issued: Issued) -> bool:
    return issued.op.reached is False


def _strong_components(edges: dict[int, frozenset[int]]) -> list[list[int]]:
    """Kosaraju's algorithm, without recursion. Ranks that share a set of blockers share one vertex for it."""
    forward: dict[object, list[object]] = {rank: [blockers] for rank, blockers in edges.items()}
    forward |= {blockers: [rank for rank in blockers if rank in edges] for blockers in set(edges.values())}
    backward: dict[object, list[object]] = {vertex: [] for vertex in forward}
    for vertex, targets in forward.items():
        for target in targets:
            backward[target].append(vertex)

    def finish_order(start: object, graph: dict[object, list[object]], seen: set[object]) -> list[object]:
        order, path = [], [(start, iter(graph[start]))]
        seen.add(start)
        while path:
            following = next((vertex for vertex in path[-1][1] if vertex not in seen), None)
            if following is None:
                order.append(path.pop()[0])
            else:
                seen.add(following)
                path.append((following, iter(graph[following])))
        return order

    seen: set[object] = set()
    order = [done for vertex in forward if vertex not in seen for done in finish_order(vertex, forward, seen)]
    seen = set()
    parts = [finish_order(vertex, backward, seen) for vertex in reversed(order) if vertex not in seen]
    return [[vertex for vertex in part if isinstance(vertex, int)] for part in parts]
