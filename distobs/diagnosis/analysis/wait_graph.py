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
from typing import NamedTuple

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.device_errors import device_error
from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.gpu.trouble import fatal_gpu_error
from distobs.model.channel_names import channel_name
from distobs.model.frames.origin import MACHINERY, WAITS_OF_DDP, origin
from distobs.model.ranks import from_runs
from distobs.model.snapshot import Call, Channel, Group

# Digests from different nodes differ in age, so a shorter wait may already be over.
LEAST_WAIT_SECONDS = 1.5
# After a timeout or a peer's failure, torch's watchdog sleeps for this long before it aborts the process.
_WATCHDOG_SLEEP_SECONDS = 60.0
Waiters = dict[frozenset[int], list[int]]  # the ranks that wait, by those that they wait for
_NOBODY = frozenset[int]()


@dataclass
class OperationWait:
    issued: Issued
    blockers: frozenset[int]  # empty if everyone has arrived
    certain: bool  # false if the rank might be free to go on


class _Partners(NamedTuple):
    """The ranks that must take part in an operation, and the channel on which they would."""

    ranks: list[int]
    channel: str


class WaitGraph:
    """The waits of the ranks whose details a view has. Like the view, it is made for one use, by one thread."""

    def __init__(self, view: View) -> None:
        self._view = view
        # All members of a group ask the same questions, so each answer is worked out once for the group.
        # These are dictionaries: a cache around a method would keep the snapshot until the garbage collector runs.
        self._absent: dict[Hashable, frozenset[int]] = {}
        self._sorted_counts: dict[Hashable, list[tuple[float, int]]] = {}
        self._detailed_partners: dict[Hashable, list[int]] = {}
        self._passing: dict[Hashable, frozenset[int]] = {}
        self._has_blind: dict[Hashable, bool] = {}
        self._unfinished: dict[int, list[Issued]] = {}
        self._union = cache(frozenset[int]().union)
        self.has_known = cache(lambda ranks: any(rank in view.ranks for rank in ranks))

        self.singled_out = {rank for each in view.snapshot.singled_out for rank in from_runs(each.ranks)}
        self.hung_devices: set[int] = set()  # ranks whose GPU does not get on, though it waits for nobody
        self.waits: dict[int, OperationWait] = {}
        self.waits_outside: dict[int, Issued] = {}  # in a group with processes that are no ranks of this job
        details = view.snapshot.details
        for rank in view.ranks:
            wait = self._wait_of(rank) if rank in details and self.is_held_up(rank) else None
            if wait and self._is_foreign(wait.issued):
                self.waits_outside[rank] = wait.issued
            # If all have arrived and the GIL is held, the wait is over, and the rank cannot return from it.
            elif wait and (wait.blockers or not view.is_gil_held(rank)):
                self.waits[rank] = wait
        if view.snapshot.details_are_scarce and any(state.rank not in details for state in view.living):
            self.hung_devices &= self.singled_out  # such a device may only be waiting for one whose details we lack

    def is_victim(self, rank: int) -> bool:
        """It ended in an operation: the back end raised, or aborted the process."""
        view = self._view
        state = view.ranks[rank]
        ending = state.ending
        if self.gave_up_on_gpu(rank):
            return True
        if ending is None or device_error(state) or fatal_gpu_error(state):
            return False
        if endings.from_peer(ending.error) or ending.watchdog_said:
            return True
        # An abort soon after its last operation was issued is no timeout.
        least = min(view.stall_seconds(view.pace), _WATCHDOG_SLEEP_SECONDS)
        unfinished = self.oldest_unfinished(rank) if state.was_aborted else []
        return bool(unfinished) and (view.from_dumps or max(state.idle, unfinished[0].op.age - ending.age) >= least)

    def gave_up_on_gpu(self, rank: int) -> bool:
        """Its kernel trapped, as one does that gives up on a peer, while another rank's GPU had long had no work."""
        view = self._view
        state = view.ranks[rank]
        if state.ending is None or "unspecified launch failure" not in device_error(state) or fatal_gpu_error(state):
            return False
        least = view.stall_seconds(view.pace)
        return state.idle >= least and any(
            other.gpu_has_no_work and not other.waiting and other.idle >= least
            for other in view.ranks.values()
            if other is not state
        )

    def _is_foreign(self, issued: Issued) -> bool:
        channel = self._view.channel(issued)
        group = self._view.ranks[issued.rank].groups.get(channel.group) if channel else None
        return group is not None and not group.members and not self._view.from_dumps

    def is_held_up(self, rank: int) -> bool:
        """It stands still, or did when it was ended, so it may be waiting."""
        state = self._view.ranks[rank]
        if state.ending is None:
            return state.idle >= min(LEAST_WAIT_SECONDS, self._view.stall_seconds(None)) and not state.stopped_for
        if not state.ending.gone and state.ending.error is None:
            return False
        killed = endings.was_asked_to_end(state.ending) or state.ending.signal == "SIGKILL"
        return self.is_victim(rank) or (killed and not state.stopped_for and state.idle >= LEAST_WAIT_SECONDS)

    def _wait_of(self, rank: int) -> OperationWait | None:
        view = self._view
        if unfinished := self.oldest_unfinished(rank):
            return self._device_wait(rank, unfinished)
        waiting = view.ranks[rank].waiting
        issued = view.stream(rank, waiting[0]).get(waiting[1]) if waiting else None
        if issued:
            is_late = issued.op.on_device and self._is_in_launch(issued) and not self.absent(issued)
            if is_late and self._partners_that(self._has_launched, issued):
                return None
            return OperationWait(issued, self.absent(issued), certain=True)
        # The probe does not see it wait, but it may be waiting for an operation that it issued without blocking.
        history = [issued for issued in view.history(rank) if not issued.op.background]
        if not history or history[-1].op.on_device or view.ranks[rank].between_calls:
            return None
        if self.is_victim(rank):
            history = [issued for issued in history if not issued.call.handling] or history
        certain = self.is_victim(rank) or self._blocked_in_torch(rank, history[-1])
        if not certain and not self.seems_to_wait(rank):
            return None
        unmatched = [issued for issued in history if self._absent_known(issued)]
        # A send or receive that was only posted does not hold the rank up, unless nothing else does.
        issued = min(unmatched, key=lambda issued: issued.call.is_transfer, default=history[-1])
        if not unmatched and not certain and not self._awaits_a_lost_node(issued):
            return None
        is_unambiguous = len({each.call.channel for each in unmatched}) <= 1
        return OperationWait(issued, self.absent(issued), certain and is_unambiguous)

    def _blocked_in_torch(self, rank: int, last: Issued) -> bool:
        """It waits, in a way that shows only in its phase and stack, for the last operation or an earlier one."""
        state = self._view.ranks[rank]
        stack = self._view.stack(rank)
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
        """It waits for a rank of a lost node. That rank's counts are unknown, so the line itself must say `wait`."""
        return "wait(" in self._view.current_line(issued.rank) and bool(self.absent(issued) & self._view.lost_ranks)

    def seems_to_wait(self, rank: int) -> bool:
        """By its stack alone."""
        stack = self._view.stack(rank)
        if not stack:
            return False
        if not self._view.sees(rank) and stack[0].file.endswith(WAITS_OF_DDP):
            return True
        return "wait(" in stack[0].text or "/torch/futures/" in stack[0].file or "/torch/distributed/" in stack[0].file

    def oldest_unfinished(self, rank: int) -> list[Issued]:
        """The oldest incomplete device operation, with the rest of its batch, which is an unordered set."""
        if rank not in self._unfinished:
            self._unfinished[rank] = self._find_unfinished(rank)
        return self._unfinished[rank]

    def _find_unfinished(self, rank: int) -> list[Issued]:
        batch: list[Issued] = []
        for issued in self._view.history(rank):
            if not issued.op.on_device or issued.op.background:
                continue
            if batch and not _in_one_batch(batch[0], issued):
                break
            if batch or self._incomplete(issued):
                batch.append(issued)
        return batch

    def _completions_known(self, issued: Issued) -> bool:
        """Torch's flight recorder has said which operations of this group have completed."""
        channel = self._view.channel(issued)
        counts = self._view.snapshot.details[issued.rank].incomplete
        return channel is not None and counts is not None and channel.group in counts

    def _incomplete(self, issued: Issued) -> bool:
        if not self._completions_known(issued):
            return issued.op.reached is False or self._absent_known(issued) or bool(self._late(issued))
        channel = issued.call.channel
        counts = self._view.snapshot.details[issued.rank].incomplete or {}
        return issued.op.seq > self._view.count(issued.rank, channel) - counts.get(channel, 0)

    def _device_wait(self, rank: int, batch: list[Issued]) -> OperationWait | None:
        """What a device waits for in its oldest unfinished batch. If that is nobody, it is noted as hung."""
        issued = batch[0]
        if issued.op.reached is False:
            self.hung_devices.add(rank)
            return None
        for each in batch:
            if absent := self.absent(each):
                blockers = self._union(absent, self._late(each), *map(self.absent, batch))
                return OperationWait(each, blockers, certain=True)
        if self._is_foreign(issued):
            return OperationWait(issued, _NOBODY, certain=True)
        # Everyone has issued it. Those whose device is still at something else are what it waits for.
        behind = self._union(*(self._partners_that(self._is_queued, each) for each in batch))
        if not behind and self._partners_that(self._has_launched, issued):
            behind = self._partners_that(self._is_in_launch, issued)
            if rank in behind:
                return None
        if not behind and self._others_are_past(issued):
            self.hung_devices.add(rank)
            return None
        return OperationWait(issued, behind, certain=True)

    def _is_queued(self, issued: Issued) -> bool:
        if issued.op.reached is not None:
            return not issued.op.reached
        return self._incomplete(issued) and issued not in self.oldest_unfinished(issued.rank)

    def _is_in_launch(self, issued: Issued) -> bool:
        """Its host is still inside the call, and has given its GPU nothing. NCCL makes its connections there."""
        state = self._view.ranks[issued.rank]
        return state.gpu_has_no_work and state.waiting == (issued.call.channel, issued.op.seq)

    def _has_launched(self, issued: Issued) -> bool:
        return self._view.ranks[issued.rank].waiting != (issued.call.channel, issued.op.seq)

    def has_blind_partner(self, issued: Issued) -> bool:
        """Whether a rank that must take part records no operations, or none that can be compared."""
        key = (issued.call.channel, issued.rank if issued.call.is_transfer else None)
        if key not in self._has_blind:
            state = self._view.ranks[issued.rank]
            channel = state.channels.get(issued.call.channel)
            group = state.groups.get(channel.group) if channel else None
            ranks, name = self._partners(issued.rank, issued.call.channel)
            counts = [self._issued_by(rank, name, channel, group) for rank in ranks] if channel and group else []
            self._has_blind[key] = math.inf in counts
        return self._has_blind[key]

    def is_in_transit(self, issued: Issued) -> bool:
        """Every member is known to have issued it and, on a GPU, to have got as far as it."""
        if not issued.op.on_device or self._view.from_dumps:
            return not self.has_blind_partner(issued)
        partners = self._partners(issued.rank, issued.call.channel).ranks
        return issued.op.reached is True and len(self._partners_that(_is_reached, issued)) == len(partners)

    def _late(self, issued: Issued) -> frozenset[int]:
        """The partners whose device has not got as far as this operation."""
        return self._partners_that(_is_unreached, issued)

    def _others_are_past(self, issued: Issued) -> bool:
        own = {issued.rank}
        past = self._partners_that(self._is_past, issued)
        short = self._partners_that(self._may_be_short, issued)
        return not past <= own and short <= own

    def _is_past(self, issued: Issued) -> bool:
        return self._completions_known(issued) and not self._incomplete(issued)

    def _may_be_short(self, issued: Issued) -> bool:
        return not self._is_past(issued)

    def _partners_that(self, test: Callable[[Issued], bool], issued: Issued) -> frozenset[int]:
        """The ranks whose part of this operation passes the test, its own rank included."""
        ranks, channel = self._partners(issued.rank, issued.call.channel)
        group_key = (channel, *ranks[:2])
        key = (test.__name__, group_key, issued.op.seq)  # by name, since a bound method would keep the snapshot too
        if key not in self._passing:
            if group_key not in self._detailed_partners:
                self._detailed_partners[group_key] = [rank for rank in ranks if rank in self._view.snapshot.details]
            parts = (self._view.stream(rank, channel).get(issued.op.seq) for rank in self._detailed_partners[group_key])
            self._passing[key] = frozenset(part.rank for part in parts if part is not None and test(part))
        return self._passing[key]

    def _partners(self, rank: int, name: str) -> _Partners:
        channel = self._view.ranks[rank].channels.get(name)
        if channel is None or (channel.kind in ("send", "recv") and channel.peer is None):
            return _Partners([], "")
        if channel.peer is None:
            return _Partners(self._view.members(rank, channel.group), name)
        other_way = "recv" if channel.kind == "send" else "send"
        return _Partners([channel.peer], channel_name(channel.group, other_way, rank, channel.tag))

    def absent(self, issued: Issued) -> frozenset[int]:
        return self.absent_from(issued.rank, issued.call.channel, issued.op.seq)

    def absent_from(self, issuer: int, name: str, seq: int) -> frozenset[int]:
        """The partners that have not issued their part of that operation, or of which nothing is known."""
        view = self._view
        state = view.ranks[issuer]
        channel = state.channels.get(name)
        group = state.groups.get(channel.group) if channel else None
        if channel is None or group is None or (state.blind and not view.sees(issuer)):
            return _NOBODY
        if channel.kind in ("send", "recv"):
            partners, their_channel = self._partners(issuer, name)
            behind = partners and self._issued_by(partners[0], their_channel, channel, group) < seq
            return frozenset(partners) if behind else _NOBODY
        group_key = (name, group.prior, *group.members)
        absent = self._absent.get((group_key, seq))
        if absent is None:
            if group_key not in self._sorted_counts:
                members = view.members(issuer, channel.group)
                counts = sorted((self._issued_by(rank, name, channel, group), rank) for rank in members)
                self._sorted_counts[group_key] = counts
            counts = self._sorted_counts[group_key]
            absent = frozenset(rank for _, rank in counts[: bisect_left(counts, (seq,))])
            self._absent[group_key, seq] = absent
        return absent

    def _issued_by(self, partner: int, name: str, channel: Channel, group: Group) -> float:
        """Its count on that channel: below any if the rank is unknown, and above any if it cannot be compared."""
        view = self._view
        state = view.ranks.get(partner)
        if state is None:
            return -math.inf
        theirs = state.groups.get(channel.group)
        if not view.sees(partner) or (theirs and theirs.prior != group.prior and channel.kind == "collective"):
            return math.inf
        # A receive from any rank may have taken this send.
        loose = view.count(partner, channel_name(channel.group, "recv")) if channel.kind == "send" else 0
        return view.count(partner, name) + loose

    def _absent_known(self, issued: Issued) -> bool:
        """A rank that reports has yet to issue its part."""
        return self.has_known(self.absent(issued))

    def roots(self) -> set[int]:
        """Ranks that are waited for, and that wait for nobody."""
        awaited = set().union(*{wait.blockers for wait in self.waits.values()})
        ranks = self._view.ranks
        snapshot = self._view.snapshot
        if self.singled_out:
            awaited &= self.singled_out
        elif snapshot.details_are_scarce:  # a rank whose details are late may well be waiting too
            awaited = {rank for rank in awaited if rank in snapshot.details or rank not in ranks or ranks[rank].ending}
        return awaited - self.waits.keys()

    def awaited_by(self, ranks: Iterable[int]) -> list[Issued]:
        """What those ranks wait in, as far as their details have been fetched."""
        return [self.waits[rank].issued for rank in ranks if rank in self.waits]

    def waiting_for(self, ranks: Iterable[int]) -> list[int]:
        """The ranks that wait for those, directly or through others."""
        waiters = Waiters()
        targets = set(ranks)
        for rank, wait in self.waits.items():
            waiters.setdefault(wait.blockers, []).append(rank)
        for each in self._view.snapshot.singled_out:
            culprits = frozenset(from_runs(each.ranks))
            if culprits <= targets:
                waiters.setdefault(culprits, []).extend(from_runs(each.waiting))
        return waiting_for(waiters, targets)

    def has_hung(self, ranks: list[int]) -> bool:
        """A rank has waited too long for one of these, and nobody that it waits for has done anything in that time.

        A rank that steps, runs its model or draws batches is at work, however long others have to wait for it.
        """
        limit = self._view.thresholds.hang_after
        at_work = {state.rank for state in self._view.living if state.idle < limit}
        overdue = {wait.blockers for rank, wait in self.waits.items() if self._view.ranks[rank].idle >= limit}
        return any(not blockers.isdisjoint(ranks) and blockers.isdisjoint(at_work) for blockers in overdue)

    def cycles(self) -> list[list[int]]:
        """Sets of ranks that can never go on, as each waits in the end for each other one (strong components)."""
        edges = {rank: wait.blockers for rank, wait in self.waits.items() if wait.certain}
        components = [sorted(part) for part in _strong_components(edges) if len(part) > 1]
        held_by_roots = set(self.waiting_for(self.roots())) if components else set()
        in_cycles = {rank for part in components for rank in part}
        cycles = []
        for part in components:
            outside = set().union(*{edges[rank] for rank in part}) - set(part)
            downstream = not in_cycles.isdisjoint(outside)
            # Streams of one device run side by side, so there a cycle is proof only if nothing else explains it.
            unproven = any(self.waits[rank].issued.op.on_device for rank in part) and part[0] in held_by_roots
            if not downstream and not unproven:
                cycles.append(part)
        return cycles


def waiting_for(waiters: Waiters, targets: set[int]) -> list[int]:
    left = dict(waiters)
    reached = set(targets)
    newest = targets
    while newest:
        held = [blockers for blockers in left if not blockers.isdisjoint(newest)]
        newest = {rank for blockers in held for rank in left.pop(blockers)}
        reached |= newest
    return sorted(reached - targets)


def _in_one_batch(first: Issued, later: Issued) -> bool:
    same_place = first.call.frames == later.call.frames and first.position == later.position
    return same_place and _may_be_batched(first.call) and _may_be_batched(later.call)


def _may_be_batched(call: Call) -> bool:
    """The flight recorder's JSON has neither the function nor its lines."""
    return call.api == "batch_isend_irecv" or (call.is_transfer and not call.api and not call.frames)


def _is_reached(issued: Issued) -> bool:
    return issued.op.reached is True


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
    seen: set[object] = set()
    order = [done for vertex in forward if vertex not in seen for done in _depth_first(forward, vertex, seen)]
    seen = set()
    parts = [_depth_first(backward, vertex, seen) for vertex in reversed(order) if vertex not in seen]
    return [[vertex for vertex in part if isinstance(vertex, int)] for part in parts]


def _depth_first(graph: dict[object, list[object]], start: object, seen: set[object]) -> list[object]:
    """The unseen vertices that `start` leads to, in the order in which the search leaves them. Adds them to `seen`."""
    order = []
    path = [(start, iter(graph[start]))]
    seen.add(start)
    while path:
        current, targets = path[-1]
        following = next((vertex for vertex in targets if vertex not in seen), None)
        if following is None:
            order.append(current)
            path.pop()
        else:
            seen.add(following)
            path.append((following, iter(graph[following])))
    return order
