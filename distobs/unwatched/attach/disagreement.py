"""Findings for ranks that wait in different places, or that have passed where others wait. No I/O."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from distobs.diagnosis.analysis.source_lines import is_outside_loop
from distobs.diagnosis.analysis.view import minority
from distobs.diagnosis.rule import Cause
from distobs.diagnosis.rules.stopped.collective_mismatch import (
    EXTRA_COLLECTIVE,
    LEFT_LOOP_EARLY,
    UNEVEN_INPUTS,
    UNKNOWN,
)
from distobs.diagnosis.rules.stopped.deadlock import SEND_RECV
from distobs.diagnosis.rules.stopped.group_creation import GROUP_CREATION
from distobs.diagnosis.wording import own_frames, subject, verb
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames
from distobs.model.text import first_few, sentence
from distobs.unwatched.attach.rank_behaviour import RankBehaviour
from distobs.unwatched.attach.rank_comparison import RankComparison


class _Explanation(NamedTuple):
    cause: Cause
    remark: str = ""  # what the stacks leave open


def _unshared(own: RankBehaviour, other: RankBehaviour) -> Frames:
    """The first one's own frames, outermost first, from where the two stacks differ."""
    mine = own_frames(own.frames)[::-1]
    theirs = own_frames(other.frames)[::-1]
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(mine, theirs, strict=False))
    return mine[len(list(shared)) :]


def guard(own: RankBehaviour, other: RankBehaviour) -> str:
    """A condition on the rank that only the first is under."""
    theirs = {frame.guard for frame in _unshared(other, own)}
    return next((frame.guard for frame in _unshared(own, other) if frame.guard and frame.guard not in theirs), "")


def has_passed(own: RankBehaviour, other: RankBehaviour) -> bool:
    """It is further on in the same function, and no loop can bring it back."""
    mine = _unshared(own, other)
    theirs = _unshared(other, own)
    if not mine or not theirs or (mine[0].file, mine[0].function) != (theirs[0].file, theirs[0].function):
        return False
    around = own_frames(own.frames)[len(mine) :]
    if mine[0].loops is None or theirs[0].loops is None or any(frame.loops != () for frame in around):
        return False
    other_branch = bool(mine[0].guard and theirs[0].guard)
    return mine[0].line > theirs[0].line and set(mine[0].loops).isdisjoint(theirs[0].loops) and not other_branch


def transfer_cycle(job: RankComparison) -> Finding | None:
    waits = {rank: job.ranks[rank] for rank in job.waiting}
    peers = {rank: each.arguments.peer for rank, each in waits.items() if each.wait and each.wait.kind == "transfer"}

    def is_in_cycle(start: int) -> bool:
        rank = peers[start]
        for _ in peers:
            if rank is None or rank == start:
                break
            rank = peers.get(rank)
        return rank == start

    def is_answered(rank: int) -> bool:
        own = waits[rank]
        other = waits[peers[rank] or 0]
        return peers[other.rank] == rank and own.wait != other.wait and own.arguments.tag == other.arguments.tag

    cycle = [rank for rank in peers if is_in_cycle(rank) and not is_answered(rank)]
    if not cycle:
        return None
    calls = first_few([f"rank {rank} in {job.call(rank)}" for rank in cycle], 4)
    summary = f"{subject(cycle, 'waits for itself', 'wait for each other')}: {calls}."
    tags = {waits[rank].arguments.tag for rank in cycle} - {None}
    remark = f"Their tags differ: {', '.join(sorted(map(str, tags))[:8])}." if len(tags) > 1 else ""
    return job.finding(SEND_RECV, cycle, summary, remark, proven=True)


def _stands_out(job: RankComparison, groups: list[list[int]]) -> list[int]:
    """The ranks that differ, if that makes them the culprits."""
    firsts = [job.ranks[group[0]] for group in groups]
    odd = minority(groups)
    if [len(group) for group in groups] == [1, 1]:  # of two ranks, the one that took a branch of its own
        guarded = [own.rank for own, other in (firsts, firsts[::-1]) if guard(own, other)]
        odd = guarded if len(guarded) == 1 else odd
    typical = next((each for each in firsts if each.rank not in odd), None)
    # Ranks in a transfer or a subgroup may hold each other up, and the one that differs may only wait for them.
    if typical is None or typical.may_be_in_subgroup:
        return []
    return [] if any(_may_be_innocent(each, typical, len(odd) == 1) for each in firsts if each.rank in odd) else odd


def _may_be_innocent(odd: RankBehaviour, typical: RankBehaviour, alone: bool) -> bool:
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


def _explain(job: RankComparison, odd: RankBehaviour, typical: RankBehaviour) -> _Explanation:
    names = {each.wait.name for each in (odd, typical) if each.wait and each.wait.kind == "setup"}
    if names - {"init_process_group"}:
        return _Explanation(GROUP_CREATION)
    condition = guard(odd, typical)
    if condition and odd.wait:
        return _Explanation(EXTRA_COLLECTIVE, f"The call is under `{condition}`.")
    for outer, inner in ((odd, typical), (typical, odd)):
        if is_outside_loop(outer.frames, inner.frames) and has_passed(outer, inner):
            loop = next((f"{frame.file}:{frame.loops[0]}" for frame in _unshared(inner, outer) if frame.loops), "")
            jumps = job.observation.jumps.get(loop)
            remark = (
                f"Rank {outer.rank} has left the loop that rank {inner.rank} is in. Stacks hold no history: "
                "it may have had fewer batches, skipped a step, or broken out."
            )
            if jumps == []:
                return _Explanation(UNEVEN_INPUTS, remark)
            return _Explanation(LEFT_LOOP_EARLY if jumps == ["leave"] and outer is odd else UNKNOWN, remark)
    if typical.wait is None:
        remark = "The others have passed this line, so an earlier call may have been paired with theirs."
        return _Explanation(EXTRA_COLLECTIVE, remark)
    return _Explanation(UNKNOWN, "Stacks hold no history, so the first operation that differed may lie earlier.")


def mismatch_of(job: RankComparison, groups: list[list[int]]) -> Finding | None:
    odd = _stands_out(job, groups)
    if not odd:
        return None
    typical = next(group for group in groups if group[0] not in odd)
    cause, remark = _explain(job, job.ranks[odd[0]], job.ranks[typical[0]])

    def doing(ranks: list[int]) -> str:
        wait = job.ranks[ranks[0]].wait
        return verb(ranks, "is", "are") + (f" in {job.call(ranks[0])}" if wait else " further on")

    first = next(group for group in groups if odd[0] in group)
    rest = sorted(set(odd) - set(first))
    more = f" {subject(rest, 'differs', 'differ')} too." if rest else ""
    summary = f"{sentence(doing(first))} at {job.line(odd[0])}, but {doing(typical)}.{more}"
    partial = f"This compares only {name_ranks(job.read)}; the rest of the job may side with either."
    remarks = [remark, partial] if job.unknown else [remark]
    proven = len(job.waiting) == job.observation.world_size and not job.on_device
    return job.finding(cause, odd, summary, *remarks, proven=proven)
