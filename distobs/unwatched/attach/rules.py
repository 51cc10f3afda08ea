"""From an observation to a verdict. No I/O."""

from __future__ import annotations

from distobs.diagnosis.analysis.activity import ADVICE, DOING
from distobs.diagnosis.analysis.view import odd_ones
from distobs.diagnosis.wording import own_frames, subject, verb
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.unwatched.attach.disagreement import has_passed, mismatch_of, transfer_cycle
from distobs.unwatched.attach.rank_comparison import Scene

STOPPED_SECONDS = 1.0  # a profiler stops a process for less
STALL_PATIENCE = 2.0  # where no rank differs, a long step looks the same, so that takes this many times as long
_ADVICE = ADVICE | {
    "gil_held": "Look at the native code that this line calls; `py-spy dump --native --pid PID` shows its stack.",
    None: "Look at each of these lines, and at what it waits for.",
}
_LOOK_DEEPER = (
    "Read torch's flight-recorder dumps with `distobs doctor DIR`, or start the job under `distobs run`: "
    "both know which operations each rank issued."
)


def find(scene: Scene) -> Finding | None:
    stopped = [rank for rank, each in scene.ranks.items() if each.stopped_for >= STOPPED_SECONDS]
    if stopped:
        # This is proof, so the ranks that wait for it need not have waited long.
        return None if is_suspended(scene) else _stuck(Scene(scene.observation, STOPPED_SECONDS), stopped, "stopped")
    if not scene.waiting:
        return _all_idle(scene)
    if cycle := transfer_cycle(scene):
        return cycle
    free = [rank for rank in scene.read if rank not in scene.waiting]
    if any(scene.ranks[rank].wait and scene.ranks[rank].still_for > 0 for rank in free):
        return None  # it has only just begun to wait, and may yet turn out to be a victim
    return _some_wait(scene, free) if free else _all_wait(scene)


def is_suspended(scene: Scene) -> bool:
    return sum(bool(each.stopped_for) for each in scene.ranks.values()) == scene.observation.world_size


def is_moving(scene: Scene) -> bool:
    """Every rank has moved lately, and some got further."""
    lately = all(each.still_for < scene.patience / 4 and not each.stopped_for for each in scene.ranks.values())
    return lately and any(each.advanced for each in scene.ranks.values())


def _some_wait(scene: Scene, free: list[int]) -> Finding:
    groups = scene.sides(scene.waiting)
    waiter = scene.ranks[groups[0][0]]
    if len(groups) == 1 and not waiter.may_be_in_subgroup and all(has_passed(scene.ranks[r], waiter) for r in free):
        # They will not come back to this operation, so being slow is not their fault.
        if len(free) >= len(scene.waiting):
            return mismatch_of(scene, [free, scene.waiting]) or _undecided(scene)
        if not any(frame.guard for frame in waiter.frames) and (found := mismatch_of(scene, [scene.waiting, free])):
            return found
    causes = {scene.ranks[rank].cause for rank in free}
    return _stuck(scene, free, causes.pop() if len(causes) == 1 else None)


def _stuck(scene: Scene, ranks: list[int], cause: str | None) -> Finding:
    waiting = [rank for rank in scene.waiting if rank not in ranks]
    held = f"; {verb(waiting, 'waits', 'wait')} in {scene.call(waiting[0])}" if waiting else ""
    line = (
        f" at {scene.line(ranks[0])}"
        if len(scene.sides(ranks)) == 1 and own_frames(scene.ranks[ranks[0]].frames)
        else ""
    )
    summary = f"{subject(ranks, 'is', 'are')} {DOING[cause] if cause else 'doing something else'}{line}{held}."
    advice = _ADVICE[cause].replace("PID", str(scene.ranks[ranks[0]].pid))
    unseen = f"They may be waiting for {name_ranks(scene.unknown)} too." if scene.unknown and waiting else ""
    return scene.finding("rank_stuck", cause, ranks, summary, advice, unseen, proven=cause == "stopped")


def _all_wait(scene: Scene) -> Finding | None:
    groups, gone = scene.sides(scene.waiting), scene.observation.gone
    if gone:
        summary = f"{subject(gone, 'has', 'have')} no process; {verb(scene.waiting, 'waits', 'wait')}"
        advice = "Look in the launcher's log for how it ended, or why it never started."
        return scene.finding("rank_missing", None, gone, f"{summary} in {scene.call(groups[0][0])}.", advice)
    if len(groups) > 1 and (found := mismatch_of(scene, groups)):
        return found
    return _undecided(scene) if _has_long_been_still(scene) else None


def _has_long_been_still(scene: Scene) -> bool:
    return all(scene.ranks[rank].still_for >= STALL_PATIENCE * scene.patience for rank in scene.read)


def _undecided(scene: Scene) -> Finding:
    """Every rank is a suspect."""
    groups, suspects = scene.sides(scene.read), list(range(scene.observation.world_size))
    first, odd = groups[0][0], odd_ones(groups)
    if len(groups) == 1:
        summary = f"{subject(scene.read, 'waits', 'all wait')} in {scene.call(first)} at {scene.line(first)}"
        remark = "One line can hide different steps, shapes or groups, or a fault in the network."
    else:
        summary = f"The ranks have stopped in {len(groups)} different places"
        differs = f"{subject(odd, 'differs', 'differ')}, but may only be waiting for the rest. "
        remark = (differs if len(odd) < len(scene.read) else "") + "Stacks do not show who waits for whom."
    on_device = any(each.on_device for each in scene.ranks.values())
    device = (
        "A rank whose GPU hangs looks like those that wait for it: check nvidia-smi and dmesg." if on_device else ""
    )
    if scene.unknown:
        summary += f"; the cause may be on {name_ranks(scene.unknown)}, which cannot be seen from here."
    else:
        summary += "; the stacks single out no rank."
    mismatched = len(groups) > 1 and not on_device and not scene.unknown
    transfers = any(each.wait and each.wait.kind == "transfer" for each in scene.ranks.values())
    kind = "job_stalled" if not mismatched else "deadlock" if transfers else "collective_mismatch"
    return scene.finding(kind, None, suspects, summary, _LOOK_DEEPER, remark, device)


def _all_idle(scene: Scene) -> Finding | None:
    """Nobody waits for another rank, and nobody works."""
    ranks = [scene.ranks[rank] for rank in scene.read]
    if not ranks or not _has_long_been_still(scene) or any(each.uses_cpu or each.cause == "busy" for each in ranks):
        return None
    causes = {each.cause for each in ranks}
    cause = causes.pop() if len(causes) == 1 and causes <= {"input", "io", "blocked"} else None
    line = f" at {scene.line(ranks[0].rank)}" if len(scene.sides(scene.read)) == 1 else ""
    summary = f"{subject(scene.read, 'is', 'are all')} {DOING[cause]}{line}."
    suspects = [*scene.read, *scene.unknown]
    return scene.finding("job_stalled", cause, suspects, summary, _ADVICE[cause], "A very long step looks the same.")
