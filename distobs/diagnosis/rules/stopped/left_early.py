"""collective_mismatch or rank_died: a rank is done with the loop, or with the job, while its peers wait for it."""

from __future__ import annotations

from typing import NamedTuple

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.source_lines import is_outside_loop
from distobs.diagnosis.analysis.unseen_waits import UnseenWaits
from distobs.diagnosis.analysis.view import Issued, View, is_routine
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Cause, Facts, Rule
from distobs.diagnosis.rules.stopped import collective_mismatch, rank_died
from distobs.diagnosis.rules.stopped.collective_mismatch import swallowed_error
from distobs.diagnosis.rules.stopped.rank_stuck import WORKING_SECONDS
from distobs.diagnosis.wording import at, during_step, name_op, op_rows, step_of, subject, table, verb, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState
from distobs.model.text import plural


class _Exit(NamedTuple):
    cause: Cause
    what: str  # follows "Rank 2 "


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    known = sorted(rank for rank in graph.roots() if rank in view.ranks)
    finished = [rank for rank in known if _has_finished(view, rank)]
    culprits = finished or [rank for rank in known if _is_past_the_loop(view, graph, rank)]
    if not culprits:
        return _left_behind(view, facts.unseen)
    state = view.ranks[culprits[0]]
    waiting = graph.waiting_for(culprits)
    awaited = next(wait.issued for wait in graph.waits.values() if state.rank in wait.blockers)
    cause, what = _explain(view, state, awaited)
    frames = view.stack(state.rank)
    if state.ending:
        doing = "has exited"
        frames = state.ending.exit_frames or frames
    else:
        doing = "has left its process group" if finished else "is past the loop"
    own_row = (name_ranks(culprits), doing, at(frames) if frames else "")
    evidence = table([own_row, *op_rows(view, graph.awaited_by(waiting))])
    sites = [(state.rank, frames), (awaited.rank, awaited.call.frames)]
    if error := swallowed_error(view, state.rank, awaited.rank):
        evidence.append(f"Rank {state.rank} carried on in step {error.step + 1} after {error}.")
        sites.insert(0, (state.rank, error.frames))
    finding = cause.finding(
        critical=bool(finished) or any(map(graph.is_victim, waiting)) or graph.has_hung(culprits),
        ranks=culprits,
        waiting_ranks=waiting,
        step=step_of(awaited),
        summary=f"{subject(culprits)} {what}; {verb(waiting, 'waits', 'wait')} in {name_op(awaited)}.",
        evidence=evidence,
        where=where(*sites),
        lost_share=1.0,
        seconds=view.ranks[awaited.rank].idle,
    )
    return [finding]


def _left_behind(view: View, unseen: UnseenWaits) -> list[Finding]:
    """GPUs stand still in a step that a finished rank never took. No recorded operation says that they need it."""
    if not unseen.finished or not unseen.measured or unseen.suspects:
        return []
    waiting = sorted(unseen.measured)
    waiter = view.ranks[waiting[0]]
    in_a_step = waiter.phase in ("forward", "backward")
    culprits = sorted(rank for rank in unseen.finished if view.ranks[rank].steps < waiter.steps + int(in_a_step))
    if not culprits or unseen.seconds < max(WORKING_SECONDS, view.stall_seconds(view.pace)):
        return []
    state = view.ranks[culprits[0]]
    frames = (state.ending.exit_frames if state.ending else ()) or view.stack(state.rank)
    rows = [
        (name_ranks(culprits), "has finished", at(frames) if frames else ""),
        (name_ranks(waiting), "waits for its GPU", at(view.stack(waiter.rank))),
    ]
    has_exited = state.ending is not None and state.ending.called_exit
    finding = (rank_died.EXITED if has_exited else collective_mismatch.LEFT_LOOP_EARLY).finding(
        critical=unseen.seconds >= view.thresholds.hang_after,
        ranks=culprits,
        waiting_ranks=waiting,
        step=during_step(view, waiter.rank),
        summary=f"{subject(culprits)} finished after {plural(state.steps, 'step')}; {verb(waiting, 'waits', 'wait')}.",
        evidence=[*table(rows), "No recorded operation shows which rank the others wait for."],
        where=where((state.rank, frames), (waiter.rank, view.stack(waiter.rank))),
        lost_share=1.0,
        seconds=unseen.seconds,
    )
    return [finding]


def _explain(view: View, state: RankState, awaited: Issued) -> _Exit:
    if state.ending and state.ending.dismissed_by:
        cause = rank_died.KILLED if state.ending.dismissed_by.startswith("SIG") else rank_died.DISMISSED
        return _Exit(cause, f"ended between two calls, with {state.ending.dismissed_by}")
    ran_out = state.epochs > awaited.op.epochs
    # The flight recorder's operations do not know their batch.
    their_batch = view.ranks[awaited.rank].batch if view.ranks[awaited.rank].from_recorder else awaited.op.batch
    if ran_out and state.batch < their_batch:
        batches = plural(state.batch, "batch", "batches")
        return _Exit(collective_mismatch.UNEVEN_INPUTS, f"ran out of data after {batches}")
    if (ran_out and state.steps <= awaited.op.step) or swallowed_error(view, state.rank, awaited.rank):
        return _Exit(collective_mismatch.SKIPPED_STEP, "skipped a step, and so finished early")
    if state.ending and (state.ending.called_exit or not (state.steps or view.is_routine(awaited))):
        return _Exit(rank_died.EXITED, "exited with status 0")
    if state.steps > awaited.op.step or not view.is_routine(awaited):
        return _Exit(collective_mismatch.SKIPPED_COLLECTIVE, "finished without an operation that its peers issued")
    return _Exit(collective_mismatch.LEFT_LOOP_EARLY, f"left the loop after {plural(state.steps, 'step')}")


def _has_finished(view: View, rank: int) -> bool:
    state = view.ranks[rank]
    if state.ending is not None:
        return not state.ending.detached and not endings.failed(state.ending)
    # It may join again with its peers, but only once they too have left, which they cannot.
    return state.membership == "left" and state.idle >= view.stall_seconds(None)


def _is_past_the_loop(view: View, graph: WaitGraph, rank: int) -> bool:
    direct = [wait.issued for wait in graph.waits.values() if rank in wait.blockers]
    if view.ranks[rank].between_calls:  # it stands outside every loop, and may yet be called
        return False
    if view.ranks[rank].ending or min(view.ranks[each.rank].idle for each in direct) < view.stall_seconds(view.pace):
        return False
    was_its_routine = is_routine(direct[0], view.stream(rank, direct[0].call.channel))
    return was_its_routine and is_outside_loop(view.stack(rank), direct[0].call.frames, for_good=True)


# Before rank_stuck, which would take such a rank for a slow one.
RULE = Rule(collective_mismatch.KIND, _find, order=35)
