"""From an observation to a verdict. No I/O."""

from __future__ import annotations

from distobs.diagnosis.analysis.activity import ADVICE, DOING
from distobs.diagnosis.analysis.view import odd_ones
from distobs.diagnosis.wording import own_frames, subject, verb
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.unwatched.attach.disagreement import has_passed, mismatch_of, transfer_cycle
from distobs.unwatched.attach.rank_comparison import RankComparison

STOPPED_SECONDS = 1.0  # a profiler stops a process for less
STALL_PATIENCE = 2.0  # where no rank differs, a long step looks the same, so that takes this many times as long
_ADVICE = ADVICE | {
    "gil_held": "Look at the native code that this line calls; `py-spy dump --native --pid PID` shows its stack.",
    None: "Look at each of these lines, and at what it waits for.",
}
_HUNG_GPU = "A rank whose GPU hangs looks like those that wait for it: check nvidia-smi and dmesg."
_LOOK_DEEPER = (
    "Read torch's flight-recorder dumps with `distobs doctor DIR`, or start the job under `distobs run`: "
    "both know which operations each rank issued."
)


def find(job: RankComparison) -> Finding | None:
    stopped = [rank for rank, each in job.ranks.items() if each.stopped_for >= STOPPED_SECONDS]
    if stopped:
        # This is proof, so the ranks that wait for it need not have waited long.
        sooner = RankComparison(job.observation, STOPPED_SECONDS)
        return None if is_suspended(job) else _stuck(sooner, stopped, "stopped")
    if not job.waiting:
        return _all_idle(job)
    if cycle := transfer_cycle(job):
        return cycle
    free = [rank for rank in job.read if rank not in job.waiting]
    if any(job.ranks[rank].wait and job.ranks[rank].still_for > 0 for rank in free):
        return None  # it has only just begun to wait, and may yet turn out to be a victim
    return _some_wait(job, free) if free else _all_wait(job)


def is_suspended(job: RankComparison) -> bool:
    return len(job.ranks) == job.observation.world_size and all(each.stopped_for for each in job.ranks.values())


def is_moving(job: RankComparison) -> bool:
    """Every rank has moved lately, and some got further."""
    lately = all(each.still_for < job.patience / 4 and not each.stopped_for for each in job.ranks.values())
    return lately and any(each.advanced for each in job.ranks.values())


def _some_wait(job: RankComparison, free: list[int]) -> Finding:
    groups = job.sides(job.waiting)
    waiter = job.ranks[groups[0][0]]
    if len(groups) == 1 and not waiter.may_be_in_subgroup and all(has_passed(job.ranks[r], waiter) for r in free):
        # They will not come back to this operation, so being slow is not their fault.
        if len(free) >= len(job.waiting):
            return mismatch_of(job, [free, job.waiting]) or _undecided(job)
        is_guarded = any(frame.guard for frame in waiter.frames)
        found = None if is_guarded else mismatch_of(job, [job.waiting, free])
        if found:
            return found
    causes = {job.ranks[rank].cause for rank in free}
    return _stuck(job, free, causes.pop() if len(causes) == 1 else None)


def _stuck(job: RankComparison, ranks: list[int], cause: str | None) -> Finding:
    waiting = [rank for rank in job.waiting if rank not in ranks]
    held = f"; {verb(waiting, 'waits', 'wait')} in {job.call(waiting[0])}" if waiting else ""
    at_one_line = len(job.sides(ranks)) == 1 and own_frames(job.ranks[ranks[0]].frames)
    line = f" at {job.line(ranks[0])}" if at_one_line else ""
    summary = f"{subject(ranks, 'is', 'are')} {DOING[cause] if cause else 'doing something else'}{line}{held}."
    advice = _ADVICE[cause].replace("PID", str(job.ranks[ranks[0]].pid))
    unseen = f"They may be waiting for {name_ranks(job.unknown)} too." if job.unknown and waiting else ""
    return job.finding("rank_stuck", cause, ranks, summary, advice, unseen, proven=cause == "stopped")


def _all_wait(job: RankComparison) -> Finding | None:
    groups = job.sides(job.waiting)
    if gone := job.observation.gone:
        summary = f"{subject(gone, 'has', 'have')} no process; {verb(job.waiting, 'waits', 'wait')}"
        advice = "Look in the launcher's log for how it ended, or why it never started."
        return job.finding("rank_missing", None, gone, f"{summary} in {job.call(groups[0][0])}.", advice)
    found = mismatch_of(job, groups) if len(groups) > 1 else None
    return _undecided(job) if not found and _has_long_been_still(job) else found


def _has_long_been_still(job: RankComparison) -> bool:
    return all(job.ranks[rank].still_for >= STALL_PATIENCE * job.patience for rank in job.read)


def _undecided(job: RankComparison) -> Finding:
    """Every rank is a suspect."""
    groups = job.sides(job.read)
    if len(groups) == 1:
        first = groups[0][0]
        summary = f"{subject(job.read, 'waits', 'all wait')} in {job.call(first)} at {job.line(first)}"
        remark = "One line can hide different steps, shapes or groups, or a fault in the network."
    else:
        summary = f"The ranks have stopped in {len(groups)} different places"
        odd = odd_ones(groups)
        differs = f"{subject(odd, 'differs', 'differ')}, but may only be waiting for the rest. "
        remark = (differs if len(odd) < len(job.read) else "") + "Stacks do not show who waits for whom."
    if job.unknown:
        summary += f"; the cause may be on {name_ranks(job.unknown)}, which cannot be seen from here."
    else:
        summary += "; the stacks single out no rank."
    if len(groups) == 1 or job.on_device or job.unknown:
        kind = "job_stalled"
    else:
        transfers = any(each.wait and each.wait.kind == "transfer" for each in job.ranks.values())
        kind = "deadlock" if transfers else "collective_mismatch"
    suspects = list(range(job.observation.world_size))
    return job.finding(kind, None, suspects, summary, _LOOK_DEEPER, remark, _HUNG_GPU if job.on_device else "")


def _all_idle(job: RankComparison) -> Finding | None:
    """Nobody waits for another rank, and nobody works."""
    ranks = [job.ranks[rank] for rank in job.read]
    if not ranks or not _has_long_been_still(job) or any(each.uses_cpu or each.cause == "busy" for each in ranks):
        return None
    causes = {each.cause for each in ranks}
    cause = causes.pop() if len(causes) == 1 and causes <= {"input", "io", "blocked"} else None
    line = f" at {job.line(ranks[0].rank)}" if len(job.sides(job.read)) == 1 else ""
    summary = f"{subject(job.read, 'is', 'are all')} {DOING[cause]}{line}."
    suspects = [*job.read, *job.unknown]
    return job.finding("job_stalled", cause, suspects, summary, _ADVICE[cause], "A very long step looks the same.")
