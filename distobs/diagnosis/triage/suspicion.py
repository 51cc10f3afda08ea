"""Decides from the digests alone whether the rules need the ranks' details."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import LEAST_WAIT_SECONDS
from distobs.diagnosis.workers.errors import error_of
from distobs.model.channel_names import BALANCE_MODULUS
from distobs.model.snapshot import Snapshot


@dataclass(frozen=True)
class Suspicion:
    """While it stays equal, details that were fetched for it still describe the job."""

    stalled: Hashable = ()  # the ranks that stand still, and where
    ended: Hashable = ()  # the ranks that have failed
    uneven: Hashable = ()  # the channels on which ranks disagree
    needs_stacks: bool = False

    def __bool__(self) -> bool:
        return bool(self.stalled or self.ended or self.uneven)


def suspicion(snapshot: Snapshot) -> Suspicion:
    view = View(snapshot)
    # Proof of a hang needs no patience, but ranks of a slow job wait for seconds in every step.
    least = min(max(LEAST_WAIT_SECONDS, (view.pace or 0) / 2), view.stall_seconds(view.pace))
    if snapshot.details_are_scarce:  # too costly to fetch in every slow step
        least = view.stall_seconds(view.pace)
    errors = {state.rank: error for state in view.living if (error := error_of(state))}
    if errors:  # a wait for such a rank is in vain, however long a step takes
        least = min(least, LEAST_WAIT_SECONDS)
    is_at_rest = all(state.between_calls and not state.gpu_has_work for state in view.living)
    stalled = tuple(
        (
            state.rank,
            state.steps,
            state.phase,
            sum(channel.issued for channel in state.channels.values()),
            bool(state.stopped_for),
            state.gpu_has_work,
            state.worker,
        )
        for state in view.living
        if state.stopped_for
        or (
            not is_at_rest
            and state.idle >= least
            and (state.channels or state.steps or state.batch or state.phase != "other")
        )
    )
    ended = tuple((state.rank, state.alive) for state in view.failed)
    ended += tuple((rank, True) for rank, error in errors.items() if endings.from_peer(error))
    needs_stacks = bool(ended) or (bool(stalled) and not _is_resting(view))
    return Suspicion(stalled, ended, _uneven(view), needs_stacks)


def _is_resting(view: View) -> bool:
    """A server between requests: every rank is outside the model, its GPU is done, and its counts are equal."""
    counts: dict[str, int] = {}
    yet_to_issue: dict[str, int] = {}  # members that have issued nothing on a channel do not list it
    for state in view.ranks.values():
        if state.step_mode != "forward" or state.phase != "other" or state.waiting or state.stopped_for:
            return False
        if state.gpu_has_work:
            return False
        for name, channel in state.channels.items():
            if channel.peer is not None or counts.setdefault(name, channel.issued) != channel.issued:
                return False
            if channel.kind == "collective":
                yet_to_issue[name] = yet_to_issue.get(name, len(view.members(state.rank, channel.group))) - 1
    return all(count <= 0 for count in yet_to_issue.values())


def _uneven(view: View) -> Hashable:
    """Groups in which ranks disagree on the same operations, or on how many there were up to the same step."""
    # The step, if it is a sampled one, the channel, and its count and checksum. Most ranks say the same as others.
    # These are plain tuples, since this runs for every rank of a large job.
    said: set[tuple[int | None, tuple[str, tuple[int, int]]]] = set()
    for rank in filter(view.sees, view.ranks):
        state = view.ranks[rank]
        for name, channel in state.channels.items():
            if channel.kind == "collective":
                said.add((None, (name, (channel.issued, channel.checksum))))
        said.update([(mark.step, count) for mark in state.marks for count in mark.counts.items()])
    checksums: dict[tuple[str, int], int] = {}
    counts: dict[tuple[str, int], int] = {}
    uneven = set()
    for step, (name, (issued, checksum)) in said:
        if checksums.setdefault((name, issued), checksum) != checksum:
            uneven.add(name)
        if step is not None and counts.setdefault((name, step), issued) != issued:
            uneven.add(name)
    return tuple(sorted(uneven | _unbalanced(view)))


def _unbalanced(view: View) -> set[str]:
    """Channels on which, up to a sampled step, the ranks have sent each other more or less than they expected."""
    balances: dict[tuple[str, int, Hashable], list[int]] = {}
    sizes: dict[Hashable, int] = {}
    for state in view.ranks.values():
        for mark in state.marks:
            for name, balance in mark.balances.items():
                if group := state.groups.get(name):
                    members = tuple(group.members)
                    balances.setdefault((name, mark.step, members), []).append(balance)
                    sizes[members] = len(view.members(state.rank, name))
    whole = ((name, each) for (name, _, members), each in balances.items() if len(each) == sizes[members])
    return {name for name, each in whole if sum(each) % BALANCE_MODULUS}
