"""In a large job, singles out from the digests' counts the few ranks whose details can explain a stall."""

from __future__ import annotations

from dataclasses import dataclass

from distobs.diagnosis.analysis.divergence import first_divergence
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import Waiters, WaitGraph, waiting_for
from distobs.diagnosis.rules.stopped.group_creation import group_creation
from distobs.model.ranks import to_runs
from distobs.model.snapshot import SingledOut, Snapshot

MAX_SUSPECTS = 32
MAX_FOLLOWED_APART = 4
MAX_WITNESSES = 8  # of one operation
MAX_OPERATIONS = 8  # in which one suspect is awaited


@dataclass
class Focus:
    ranks: list[int]  # the suspects, and some ranks that wait for each of them
    singled_out: list[SingledOut]


def find_focus(digests: Snapshot) -> Focus | None:
    """None if the counts point at nobody, as in a deadlock or with a hung GPU, or at too many."""
    view = View(digests)
    by_channel, held = _waiters(view)
    waiters = Waiters()
    for (blockers, _), waiting in by_channel.items():
        waiters.setdefault(blockers, []).extend(waiting)
    awaited = set[int]().union(*waiters) - held
    unseen = awaited - view.ranks.keys()
    # A rank whose digest is merely older than the others' is behind too.
    least = view.stall_seconds(view.pace)
    still = {rank for rank in awaited - unseen if view.ranks[rank].idle >= least or view.ranks[rank].stopped_for}
    suspects = sorted(still or awaited - unseen)
    if len(suspects) > MAX_SUSPECTS or not awaited:
        return None
    sets = [{rank} for rank in suspects] + [unseen] * bool(unseen)
    ranks, narrowest_first = set(suspects), sorted(by_channel, key=lambda key: (len(key[0]), len(by_channel[key])))
    for culprits in sets:
        telling = [key for key in narrowest_first if not key[0].isdisjoint(culprits)]
        ranks.update(rank for key in telling[:MAX_OPERATIONS] for rank in by_channel[key][:MAX_WITNESSES])
    if len(suspects) > MAX_FOLLOWED_APART:
        sets[: len(suspects)] = [set(suspects)]
    singled_out = [SingledOut(to_runs(sorted(each)), to_runs(waiting_for(waiters, each))) for each in sets]
    return Focus(sorted(ranks), singled_out)


def _waiters(view: View) -> tuple[dict[tuple[frozenset[int], str], list[int]], set[int]]:
    """Who waits for whom on which channel, and all that wait.

    The host of a GPU is in no wait, but has issued what others have not.
    """
    graph, held = WaitGraph(view), set()
    waiters: dict[tuple[frozenset[int], str], list[int]] = {}
    for state in view.living:
        if state.stopped_for:
            continue
        if state.waiting:
            held.add(state.rank)
        latest = [state.waiting] if state.waiting else [(name, each.issued) for name, each in state.channels.items()]
        for name, seq in latest:
            blockers = graph.absent_from(state.rank, name, seq)
            if blockers and (state.waiting or graph.has_known(blockers)):
                held.add(state.rank)
                waiters.setdefault((blockers, name), []).append(state.rank)
    return waiters, held


def is_borne_out(focused: Snapshot) -> bool:
    """The details show that the suspects wait for nobody, and that the ranks agree on what they have issued."""
    view = View(focused)
    graph = WaitGraph(view)
    roots = graph.roots()
    suspects_are_roots = bool(roots) and not graph.hung_devices and (graph.singled_out & view.ranks.keys()) <= roots
    return suspects_are_roots and not first_divergence(view, graph) and not group_creation(view, graph)
