"""rank_stuck or job_stalled: the job's work is done, and a rank does not end. Nobody waits for it but the launcher."""

from __future__ import annotations

from distobs.diagnosis.analysis.at_work import is_writing
from distobs.diagnosis.analysis.idle_servers import may_train, receives_work
from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.rule import Cause, Facts, Rule
from distobs.diagnosis.rules.stopped import activities, job_stalled
from distobs.diagnosis.rules.stopped.activities import BLOCKED, BUSY, COMPILE, STOPPED, activity_of, advice_for
from distobs.diagnosis.wording import Site, at, own_frames, subject, table, verb, where
from distobs.model.findings import Finding
from distobs.model.frames.origin import library_path
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState
from distobs.model.text import duration

# Loggers take their time to upload at exit. A wait for a lock is the likeliest never to end.
BLOCKED_SECONDS = 20.0
OTHER_SECONDS = 30.0
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")  # of a thread that still runs the script
_LEAVING = ("_exit_function", "destroy_process_group")
_THREADS_SHOWN = 3
_IN_A_HANDLER = "Put a timeout on whatever it waits for at exit. Until it ends, the job keeps its machines."
_FOR_THREADS = "Python waits at exit for every non-daemon thread. Stop such threads, or give them daemon=True."
_IN_NATIVE_CODE = "Its Python code has ended. /pyspy_dump?native=1 or gdb shows which library blocks the exit."


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    alive = [state for state in view.ranks.values() if state.alive]
    ages = [state.ending.age for state in view.ranks.values() if state.ending and not state.alive]
    sees_all = len(view.ranks) == view.snapshot.world_size and not view.from_dumps
    if not alive or not sees_all or view.failed or facts.graph.waits or facts.unseen.on_device:
        return []
    # A server's threads may carry on after its main one has returned.
    if not all(_is_done(view, state, bool(ages)) for state in alive) or not (ages or any(map(may_train, alive))):
        return []
    seconds = min([*ages, *(state.ending.age if state.ending else state.idle for state in alive)])
    ranks = [state.rank for state in alive]
    doing = {rank: activity_of(view, facts.graph, rank) for rank in ranks}
    if any(doing[rank] in (BUSY, COMPILE, STOPPED) or is_writing(view, rank) for rank in ranks):
        return []
    first = alive[0]
    is_exiting = _is_exiting(view, first)
    sites = _sites(view, first.rank)
    sleeps = any("sleep(" in frames[0].text for _, frames in sites if frames)
    least = BLOCKED_SECONDS if is_exiting and doing[first.rank] is BLOCKED and not sleeps else OTHER_SECONDS
    if seconds < view.patience(least):
        return []
    left = sorted(view.ranks.keys() - set(ranks))
    cause: Cause = doing[first.rank] if left else job_stalled.SHARED.get(doing[first.rank], job_stalled.UNKNOWN)
    parts = group_by(ranks, lambda rank: at(view.stack(rank)))
    rows = [(name_ranks(part), doing[part[0]].name or "unknown", _place(view, part[0])) for part in parts]
    rows += [("its thread", "has not ended", at(frames)) for _, frames in sites[:-1]]
    what = "been unable to exit" if is_exiting else f"been {doing[first.rank].doing}"
    others = f"; {verb(left, 'has', 'have')} finished" if left else ""
    finding = cause.finding(
        critical=is_exiting and seconds >= view.thresholds.hang_after,
        ranks=ranks,
        summary=f"{subject(ranks, 'has', 'have')} {what} for {duration(seconds)}{others}.",
        evidence=table(rows),
        where=where(*sites),
        lost_share=1.0,
        seconds=seconds,
    )
    if not is_exiting:
        finding.advice = advice_for(view, first.rank, doing[first.rank])
    elif first.ending:
        finding.advice = _IN_NATIVE_CODE
    else:
        finding.advice = _FOR_THREADS if _joins_threads(view, first.rank) else _IN_A_HANDLER
    return [finding]


def _is_done(view: View, state: RankState, others_have_left: bool) -> bool:
    if _is_exiting(view, state):
        return True
    if state.between_calls:
        return False
    is_last = state.membership == "left" or job_stalled.outlasts_its_peers(view)
    return others_have_left and is_last and bool(view.stack(state.rank)) and not receives_work(view.stack(state.rank))


def _is_exiting(view: View, state: RankState) -> bool:
    """An exit handler's stack has no frame of the script under it."""
    if state.ending:
        return state.ending.orderly
    stack = view.stack(state.rank)
    is_leaving = _joins_threads(view, state.rank) or any(frame.function in _LEAVING for frame in stack)
    if state.worker:  # its calls may run on threads that Python has not started
        return is_leaving
    return is_leaving or (bool(stack) and not any(frame.function in _OUTERMOST for frame in stack))


def _joins_threads(view: View, rank: int) -> bool:
    return any(
        (library_path(frame.file), frame.function) == ("threading.py", "_shutdown") for frame in view.stack(rank)
    )


def _place(view: View, rank: int) -> str:
    return "waiting for its threads" if _joins_threads(view, rank) else at(view.stack(rank))


def _sites(view: View, rank: int) -> list[Site]:
    """The training thread's stack, after those of the threads that it may wait for."""
    threads = view.threads(rank, "other") if _joins_threads(view, rank) else []
    stacks = list(dict.fromkeys(thread.frames for thread in threads if own_frames(thread.frames)))
    return [(rank, frames) for frames in (*stacks[:_THREADS_SHOWN], view.stack(rank))]


RULE = Rule(activities.KIND, _find, order=65)
