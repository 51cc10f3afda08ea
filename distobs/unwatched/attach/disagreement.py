"""Findings for ranks that wait in different places, or that have passed where others wait. No I/O."""

from __future__ import annotations

from distobs.diagnosis.analysis.view import odd_ones
from distobs.diagnosis.rules.stopped.collective_mismatch import ADVICE as MISMATCH_ADVICE
from distobs.diagnosis.rules.stopped.deadlock import ADVICE as DEADLOCK_ADVICE
from distobs.diagnosis.rules.stopped.mismatch_causes import is_outside_loop
from distobs.diagnosis.wording import own_frames, subject, verb
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames
from distobs.model.text import sentence
from distobs.unwatched.attach.rank_behaviour import Conduct
from distobs.unwatched.attach.rank_comparison import Scene


def _parting(own: Frames, other: Frames) -> tuple[Frames, Frames]:
    """Each stack, outermost first, from where the two differ."""
    mine, theirs = own_frames(own)[::-1], own_frames(other)[::-1]
    shared = next(
        (n for n, (a, b) in enumerate(zip(mine, theirs, strict=False)) if a != b), min(len(mine), len(theirs))
    )
    return mine[shared:], theirs[shared:]


def guard(own: Conduct, other: Conduct) -> str:
    """A condition on the rank that only the first is under."""
    mine, theirs = _parting(own.frames, other.frames)
    return next((f.guard for f in mine if f.guard and f.guard not in (each.guard for each in theirs)), "")


def has_passed(own: Conduct, other: Conduct) -> bool:
    """It is further on in the same function, and no loop can bring it back."""
    mine, theirs = _parting(own.frames, other.frames)
    if not mine or not theirs or (mine[0].file, mine[0].function) != (theirs[0].file, theirs[0].function):
        return False
    around = own_frames(own.frames)[len(mine) :]
    if mine[0].loops is None or theirs[0].loops is None or any(frame.loops != () for frame in around):
        return False
    other_branch = bool(mine[0].guard and theirs[0].guard)
    return mine[0].line > theirs[0].line and set(mine[0].loops).isdisjoint(theirs[0].loops) and not other_branch


def transfer_cycle(scene: Scene) -> Finding | None:
    waits = {rank: scene.ranks[rank] for rank in scene.waiting}
    peers = {rank: each.arguments.peer for rank, each in waits.items() if each.wait and each.wait.kind == "transfer"}

    def is_in_cycle(start: int) -> bool:
        rank = peers[start]
        for _ in peers:
            if rank is None or rank == start:
                break
            rank = peers.get(rank)
        return rank == start

    def is_answered(rank: int) -> bool:
        own, other = waits[rank], waits[peers[rank] or 0]
        return peers[other.rank] == rank and own.wait != other.wait and own.arguments.tag == other.arguments.tag

    cycle = [rank for rank in peers if is_in_cycle(rank) and not is_answered(rank)]
    if not cycle:
        return None
    calls = ", ".join(f"rank {rank} in {scene.call(rank)}" for rank in cycle[:4]) + (", ..." if cycle[4:] else "")
    summary = f"{subject(cycle, 'waits for itself', 'wait for each other')}: {calls}."
    tags = {waits[rank].arguments.tag for rank in cycle} - {None}
    remark = f"Their tags differ: {', '.join(sorted(map(str, tags))[:8])}." if len(tags) > 1 else ""
    return scene.finding("deadlock", "send_recv", cycle, summary, DEADLOCK_ADVICE["send_recv"], remark, proven=True)


def _stands_out(scene: Scene, groups: list[list[int]]) -> list[int]:
    """The ranks that differ, if that makes them the culprits."""
    firsts = [scene.ranks[group[0]] for group in groups]
    odd = odd_ones(groups)
    if list(map(len, groups)) == [1, 1]:  # of two ranks, the one that took a branch of its own
        guarded = [own.rank for own, other in (firsts, firsts[::-1]) if guard(own, other)]
        odd = guarded if len(guarded) == 1 else odd
    typical = next((each for each in firsts if each.rank not in odd), None)
    # Ranks in a transfer or a subgroup may hold each other up, and the one that differs may only wait for them.
    if typical is None or typical.may_be_in_subgroup:
        return []
    return [] if any(_may_be_innocent(each, typical, len(odd) == 1) for each in firsts if each.rank in odd) else odd


def _may_be_innocent(odd: Conduct, typical: Conduct, alone: bool) -> bool:
    if odd.wait is None:
        return False
    if odd.wait.kind == "setup" and odd.wait == typical.wait:
        # Calls that create groups pair up by their count, so who gets past which line is chance.
        return own_frames(odd.frames) != own_frames(typical.frames)
    branched = bool(guard(odd, typical))
    apart = is_outside_loop(odd.frames, typical.frames) or is_outside_loop(typical.frames, odd.frames)
    if odd.wait.kind == "device" or (odd.on_device and odd.wait.kind == "backward"):
        # The host runs ahead of the GPU, so where it stops says little: one rank may log a value that others do not.
        return branched or not apart
    # Its partner in a transfer or a subgroup may be the one that strayed.
    return odd.wait.kind == "transfer" or (odd.may_be_in_subgroup and not (branched and alone) and not apart)


def _cause(scene: Scene, odd: Conduct, typical: Conduct) -> tuple[str | None, str]:
    """And what the stacks leave open."""
    names = {each.wait.name for each in (odd, typical) if each.wait and each.wait.kind == "setup"}
    if names - {"init_process_group"}:
        return "group_creation", ""
    if (condition := guard(odd, typical)) and odd.wait:
        return "extra_collective", f"The call is under `{condition}`."
    for outer, inner in ((odd, typical), (typical, odd)):
        if is_outside_loop(outer.frames, inner.frames) and has_passed(outer, inner):
            frame = next((frame for frame in _parting(inner.frames, outer.frames)[0] if frame.loops), None)
            jumps = scene.observation.jumps.get(f"{frame.file}:{frame.loops[0]}") if frame and frame.loops else None
            cause = (
                "uneven_inputs" if jumps == [] else "left_loop_early" if jumps == ["leave"] and outer is odd else None
            )
            return cause, (
                f"Rank {outer.rank} has left the loop that rank {inner.rank} is in. Stacks hold no history: "
                "it may have had fewer batches, skipped a step, or broken out."
            )
    if typical.wait is None:
        return (
            "extra_collective",
            "The others have passed this line, so an earlier call may have been paired with theirs.",
        )
    return None, "Stacks hold no history, so the first operation that differed may lie earlier."


def mismatch_of(scene: Scene, groups: list[list[int]]) -> Finding | None:
    odd = _stands_out(scene, groups)
    if not odd:
        return None
    typical = next(group for group in groups if group[0] not in odd)
    cause, remark = _cause(scene, scene.ranks[odd[0]], scene.ranks[typical[0]])

    def doing(ranks: list[int]) -> str:
        wait = scene.ranks[ranks[0]].wait
        return verb(ranks, "is", "are") + (f" in {scene.call(ranks[0])}" if wait else " further on")

    first = next(group for group in groups if odd[0] in group)
    more = f" {subject(rest, 'differs', 'differ')} too." if (rest := sorted(set(odd) - set(first))) else ""
    summary = f"{sentence(doing(first))} at {scene.line(odd[0])}, but {doing(typical)}.{more}"
    partial = (
        f"This compares only {name_ranks(scene.read)}; the rest of the job may side with either."
        if scene.unknown
        else ""
    )
    all_blocked = len(scene.waiting) == scene.observation.world_size
    proven = all_blocked and not any(each.on_device for each in scene.ranks.values())
    return scene.finding(
        "collective_mismatch", cause, odd, summary, MISMATCH_ADVICE[cause], remark, partial, proven=proven
    )
