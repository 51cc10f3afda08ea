"""A rank that is done with the loop, or with the job, while its peers wait for it in an operation."""

from __future__ import annotations

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import Issued, View, is_habit
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped import rank_died
from distobs.diagnosis.rules.stopped.collective_mismatch import ADVICE
from distobs.diagnosis.rules.stopped.mismatch_causes import is_outside_loop, swallowed_error
from distobs.diagnosis.wording import at, name_op, op_rows, step_of, subject, table, verb, where
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState
from distobs.model.text import plural


def early_leavers(view: View, graph: WaitGraph) -> list[Finding]:
    known = sorted(rank for rank in graph.roots() if rank in view.ranks)
    gone = [rank for rank in known if _has_finished(view, rank)]
    leavers = gone or [rank for rank in known if _is_past_the_loop(view, graph, rank)]
    if not leavers:
        return []
    state, waiting = view.ranks[leavers[0]], graph.waiting_for(leavers)
    awaited = next(wait.issued for wait in graph.waits.values() if state.rank in wait.blockers)
    cause, what = _cause(view, state, awaited)
    frames = (state.ending.exit_frames if state.ending else ()) or view.stack(state.rank)
    doing = "has exited" if state.ending else "has left its process group" if gone else "is past the loop"
    own_row = (name_ranks(leavers), doing, at(frames) if frames else "")
    evidence = table([own_row, *op_rows(view, graph.awaited_by(waiting))])
    waited = view.ranks[awaited.rank].idle
    sites = [(state.rank, frames), (awaited.rank, awaited.call.frames)]
    if error := swallowed_error(view, state.rank, awaited.rank):
        evidence.append(f"Rank {state.rank} carried on in step {error.step + 1} after {error}.")
        sites.insert(0, (state.rank, error.frames))
    gave_up = any(map(graph.is_victim, waiting))
    return [
        Finding(
            kind="rank_died" if cause == "exited" else "collective_mismatch",
            cause=cause,
            severity=CRITICAL if gone or gave_up or graph.has_hung(leavers) else WARNING,
            ranks=leavers,
            waiting_ranks=waiting,
            step=step_of(awaited),
            summary=f"{subject(leavers)} {what}; {verb(waiting, 'waits', 'wait')} in {name_op(awaited)}.",
            evidence=evidence,
            advice=(rank_died.ADVICE if cause == "exited" else ADVICE)[cause],
            where=where(*sites),
            lost_share=1.0,
            seconds=waited,
        )
    ]


def _cause(view: View, state: RankState, awaited: Issued) -> tuple[str, str]:
    ran_out, peer = state.epochs > awaited.op.epochs, awaited.op
    if ran_out and state.batch < peer.batch:
        return "uneven_inputs", f"ran out of data after {plural(state.batch, 'batch', 'batches')}"
    if (ran_out and state.steps <= peer.step) or swallowed_error(view, state.rank, awaited.rank):
        return "skipped_step", "skipped a step, and so finished early"
    if state.ending and (state.ending.called_exit or not (state.steps or view.is_habit(awaited))):
        return "exited", "exited with status 0"
    if state.steps > peer.step or not view.is_habit(awaited):
        return "skipped_collective", "finished without an operation that its peers issued"
    return "left_loop_early", f"left the loop after {plural(state.steps, 'step')}"


def _has_finished(view: View, rank: int) -> bool:
    state = view.ranks[rank]
    if state.ending is not None:
        return not state.ending.detached and not endings.failed(state.ending)
    # It may join again with its peers, but only once they too have left, which they cannot.
    return state.membership == "left" and state.idle >= view.stall_seconds(None)


def _is_past_the_loop(view: View, graph: WaitGraph, rank: int) -> bool:
    direct = [wait.issued for wait in graph.waits.values() if rank in wait.blockers]
    if view.ranks[rank].ending or min(view.ranks[each.rank].idle for each in direct) < view.stall_seconds(view.pace):
        return False
    was_its_habit = is_habit(direct[0], view.stream(rank, direct[0].call.channel))
    return was_its_habit and is_outside_loop(view.stack(rank), direct[0].call.frames, for_good=True)
