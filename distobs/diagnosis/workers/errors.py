"""An exception that has left a worker's call ends no process. Once it holds the job up, it counts as if it had."""

from __future__ import annotations

from msgspec.structs import replace

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.unseen_waits import UnseenWaits
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.model.snapshot import Ending, Error, RankState, Snapshot


def error_of(state: RankState) -> Error | None:
    """The exception of a worker that is idle, or was when it was ended, and has not failed by it yet."""
    is_at_rest = state.between_calls or (state.ending is not None and not endings.failed(state.ending))
    return state.worker.error if state.worker and is_at_rest else None


def with_errors_as_endings(snapshot: Snapshot) -> Snapshot:
    raised = {rank: error for rank, state in snapshot.ranks.items() if (error := error_of(state))}
    if not raised:
        return snapshot
    # The back end's own error shows that a wait has been in vain, and leaves the group of no use.
    errors = [*raised.values(), *(state.ending.error for state in snapshot.ranks.values() if state.ending)]
    counted = set(raised) if any(map(endings.from_peer, errors)) else _awaited(View(snapshot), set(raised))
    failed = {rank: _as_failed(snapshot.ranks[rank], raised[rank]) for rank in counted}
    return replace(snapshot, ranks=snapshot.ranks | failed)


def _awaited(view: View, raised: set[int]) -> set[int]:
    """Those that others have waited for, for longer than a driver takes to call them again."""
    graph = WaitGraph(view)
    least = view.stall_seconds(None)
    # Its peers may have begun to wait a little before it raised, and must not be told meanwhile that it is idle.
    ranks = {rank for rank in raised if view.ranks[rank].idle >= least / 2 or not view.ranks[rank].alive}
    if UnseenWaits(view, graph).seconds >= least:
        return ranks
    return {rank for rank in ranks if view.longest_idle(graph.waiting_for([rank])) >= least}


def _as_failed(state: RankState, error: Error) -> RankState:
    age = state.idle + (state.ending.age if state.ending else 0.0)
    return replace(state, ending=Ending(gone=not state.alive, code=1, error=error, age=age))


def only_calls_have_failed(snapshot: Snapshot) -> bool:
    """Workers were ended after an exception had left a call, and no rank was waiting for them or has failed since."""
    states = snapshot.ranks.values()
    ended = [state.ending for state in states if state.ending]
    if not all(state.ending or state.between_calls for state in states) or any(each.mid_call for each in ended):
        return False
    failed = list(filter(endings.failed, ended))
    return bool(failed) and all(
        each.dismissed_by and each.error and not endings.from_peer(each.error) for each in failed
    )


def as_caught(snapshot: Snapshot) -> Snapshot:
    """Those workers as ones that were merely idle at their end."""
    caught = {
        rank: replace(state, ending=replace(state.ending, code=0, error=None))
        for rank, state in snapshot.ranks.items()
        if state.ending and endings.failed(state.ending)
    }
    return replace(snapshot, ranks=snapshot.ranks | caught)
