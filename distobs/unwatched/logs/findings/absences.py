"""rank_stuck, rank_missing and job_stalled: ranks have waited in vain, and the log shows no fault of theirs."""

from __future__ import annotations

import re
from typing import NamedTuple

from distobs.diagnosis.rule import Cause
from distobs.diagnosis.rules.stopped import activities, job_stalled, rank_died, rank_missing, unexplained_death
from distobs.diagnosis.wording import at, own_frames, subject, verb, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import sentence
from distobs.unwatched.logs.clues import Blame, Topic
from distobs.unwatched.logs.findings.mismatches import everyone_elsewhere
from distobs.unwatched.logs.findings.scene import OF_VICTIMS, Scene, quoted
from distobs.unwatched.logs.findings.waits import LoggedWait, grouped, places, ranks_of, wait_table
from distobs.unwatched.logs.formats.exits import TORCHRUN_SUMMARY
from distobs.unwatched.logs.formats.watchdog import DEFAULT_GROUP

SEE_IT_LIVE = "Under `distobs run`, the next hang names its line."
_NOT_ARRIVED = f"Look at what it alone does before that operation: a checkpoint, an evaluation, its data. {SEE_IT_LIVE}"
_NO_LOG = "Give the logs of every node. If there is none, check that the node was launched and is still up."
_COMPARE = f"Give the logs of every node, if these are not all. NCCL_DEBUG=INFO logs more. {SEE_IT_LIVE}"
_BARRIER = re.compile(r"Ranks? (\d{1,6}(?:, \d{1,6})*) failed to pass monitoredBarrier", re.ASCII)
# Each rank of gloo's default group puts its address under its own number.
_GLOO_KEY = re.compile(r"keys: /default_pg/0/+(?:cpu|cuda)/+(?:0/)?(?:rank_)?(\d{1,6})\b", re.ASCII)
_UNIQUE_ID = re.compile(
    r"\[(\d{1,6})\] is setting up NCCL communicator and retrieving ncclUniqueId from \[0\]", re.ASCII
)
_PEER = re.compile(r"(?:peer|Read error|writev?|remote=|connect(?:ion)? to) ?\[?([\w.:-]{2,253}?)(?:\]:|<)\d", re.ASCII)
_LOOPBACK = ("127.", "::1", "localhost")
_MAX_GROUPS = 256
_MAX_MEMBERS = 4096
_GATHERS = ("all_gather_into_tensor", "all_gather", "reduce_scatter_tensor")


class _Absence(NamedTuple):
    ranks: list[int]
    what: str  # their row in the evidence
    is_proven: bool
    cause: Cause = activities.NOT_ARRIVED


def stall(scene: Scene, waits: list[LoggedWait]) -> Finding:
    """For waits of which at least one has timed out."""
    waiting = set(ranks_of(waits))
    absence = _named_by_peers(scene) or _behind(scene, waits) or _unresponsive(scene, waiting)
    world_size = world_size_of(scene, waits)
    others = set(range(world_size)) - waiting
    if not waiting:  # tracebacks from before the ranks had their prefixes
        failed = {each.rank for each in scene.exits if not scene.was_told_to_end(each)}
        others = others.difference(failed) if failed - {None} else set()
    silent = sorted(others & _covered(scene, others))
    if absence is None and silent:
        absence = _by_silence(scene, waits, silent)
    if absence:
        return _stuck(scene, waits, absence)
    if others:
        return _missing(waits, sorted(others))
    return everyone_elsewhere(waits) or _late(scene, waits) or _nobody(scene, waits, world_size)


def world_size_of(scene: Scene, waits: list[LoggedWait]) -> int:
    """At least this. A gather's sizes give that of its group."""
    alarmed = (each.rank for each in scene.statuses if each.rank is not None)
    highest = max([*ranks_of(waits), *alarmed], default=-1)
    return max(scene.who.world_size, highest + 1, *(_group_size(wait) for wait in waits), 0)


def _group_size(wait: LoggedWait) -> int:
    smaller, larger = sorted(wait.elements or (0, 0))
    is_whole = wait.op in _GATHERS and smaller and larger % smaller == 0 and larger // smaller < 10**6
    return larger // smaller if is_whole else 0


def _covered(scene: Scene, others: set[int]) -> set[int]:
    """The ranks whose lines would be in these logs. A node has several, so a lone gap is no missing log."""
    present = scene.who.present | {each.rank for each in scene.statuses if each.rank is not None}
    if scene.who.has_file_per_rank:
        return present
    absent = others - present
    return present | {rank for rank in absent if absent.isdisjoint((rank - 1, rank + 1))}


def _named_by_peers(scene: Scene) -> _Absence | None:
    heard = {each.rank for each in (*scene.errors, *scene.timeouts)}
    for raised in scene.with_blame(Blame.TIMED_OUT):
        message = raised.error.message
        if (named := _BARRIER.search(message)) and raised.rank in (0, None):
            ranks = [int(each) for each in named[1].split(",")]
            if "Connection closed" not in message:
                return _Absence(ranks, "did not reach monitored_barrier, as rank 0 reports", True)
        if key := _GLOO_KEY.search(message):
            return _Absence([int(key[1])], "never put its address in the store", True)
        asker = _UNIQUE_ID.search(message)
        if asker and raised.rank == int(asker[1]) and 0 not in heard:
            return _Absence([0], "never put NCCL's id in the store", True)
    for report in scene.said(Topic.DID_NOT_JOIN):
        if all(each.rank == each.group_rank for each in scene.timeouts):
            return _Absence([int(each) for each in report.detail.split(",")], "did not join, as torch reports", True)
    return None


def _behind(scene: Scene, waits: list[LoggedWait]) -> _Absence | None:
    """When one rank times out, the others print how far they have got."""
    waiting = set(ranks_of(waits))
    awaited: dict[str | None, int] = {}
    for wait in waits:
        if wait.group and wait.seq is not None and wait.has_timed_out and not wait.is_transfer:
            awaited[wait.group] = max(wait.seq, awaited.get(wait.group, 0))
    behind = {
        each.rank: each.enqueued
        for each in scene.statuses
        if each.rank is not None and each.rank not in waiting and each.enqueued < awaited.get(each.group, 0)
    }
    if not behind:
        return None
    furthest = max(behind.values())
    return _Absence(sorted(behind), f"had issued nothing after #{furthest}" if furthest else "had issued nothing", True)


def _unresponsive(scene: Scene, waiting: set[int]) -> _Absence | None:
    stuck = {each.rank for each in scene.said(Topic.STUCK_WATCHDOG) if each.rank is not None} - waiting
    if not stuck or len(stuck) == scene.who.world_size > 1:
        return None
    holding = sorted(stuck.intersection(each.rank for each in scene.said(Topic.GIL_HELD)))
    if holding:
        return _Absence(holding, "its watchdog got stuck, and could not get the GIL", True, activities.GIL_HELD)
    return _Absence(sorted(stuck), "its watchdog got stuck, as it does in a call of CUDA or NCCL that hangs", True)


def _by_silence(scene: Scene, waits: list[LoggedWait], silent: list[int]) -> _Absence:
    # The watchdog aborts a rank that waits, and a rank that has completed the operation did arrive.
    cleared = {each.rank for each in scene.exits if each.signal == "SIGABRT"}
    awaited = {wait.group: wait.seq for wait in waits if wait.has_timed_out and wait.seq is not None}
    arrived = {each.rank for each in scene.statuses if each.completed >= awaited.get(each.group, each.completed + 1)}
    silent = sorted(set(silent) - cleared - arrived) or silent
    if arrived.issuperset(silent):
        return _Absence(silent, "had completed an operation with that number, perhaps another one", False)
    if len(silent) > 1 and (members := sorted(_absent_members(waits).intersection(silent))):
        return _Absence(members, "reported no timeout; a member, if the group's ranks are evenly spaced", False)
    is_sure = len(silent) == 1 and not scene.is_deduplicated
    return _Absence(silent, "alone reported no timeout" if is_sure else "reported no timeout", is_sure)


def _absent_members(waits: list[LoggedWait]) -> set[int]:
    """A subgroup's members are not in the log. Two of them, with their numbers in it, give its stride."""
    absent: set[int] = set()
    in_subgroups = [wait for wait in waits if wait.group not in (None, DEFAULT_GROUP)]
    for group in grouped(in_subgroups, lambda wait: wait.group)[:_MAX_GROUPS]:
        known = sorted(
            {(each.group_rank, each.rank) for each in group if each.group_rank is not None and each.rank is not None}
        )
        if len(known) < 2 or known[0][0] == known[-1][0]:
            continue
        stride = (known[-1][1] - known[0][1]) // (known[-1][0] - known[0][0])
        first = known[0][1] - stride * known[0][0]
        size = min(_MAX_MEMBERS, max(known[-1][0] + 1, _group_size(group[0])))
        if all(rank == first + stride * number for number, rank in known):
            is_full = size == len(known) and not _group_size(group[0])
            members = {first + stride * number for number in range(size + 1 if is_full else size)}
            absent |= members.difference(ranks_of(group))
    return absent


def _held(waits: list[LoggedWait]) -> str:
    """As `ranks 0-1 timed out in all_reduce #7`."""
    timed_out = [wait for wait in waits if wait.has_timed_out] or waits
    commonest = grouped(timed_out, lambda wait: wait.name)[-1]
    ranks = ranks_of(commonest)
    what = "timed out" if commonest[0].has_timed_out else "lost a peer"
    return f"{name_ranks(ranks) if ranks else 'the others'} {what} in {commonest[0].name}"


def _stuck(scene: Scene, waits: list[LoggedWait], absence: _Absence) -> Finding:
    ranks = absence.ranks
    culprits = set(ranks)
    seen = [(each.rank, each.frames) for each in scene.stacks]
    seen += [(each.rank, each.error.frames) for each in scene.with_blame(Blame.INTERRUPTED)]
    stacks = [(rank, frames) for rank, frames in seen if rank is not None and rank in culprits and own_frames(frames)]
    others = [wait for wait in waits if wait.rank not in culprits]
    evidence = wait_table(others, [(name_ranks(ranks), absence.what, at(stacks[0][1]) if stacks else "")])
    if not others:
        summary = f"{subject(ranks)} hung: {absence.what}."
    elif absence.is_proven:
        summary = f"{subject(ranks)} never arrived; {_held(others)}."
    else:
        summary = f"{sentence(_held(others))}; {verb(ranks, 'is the suspect', 'are the suspects')}."
        evidence.append(
            "A rank that is ended before its own timeout runs out is silent too, so not all may be at fault."
        )
    if len(ranks) > len(ranks_of(others)) > 0:
        evidence.append(
            f"It looks the same if {name_ranks(ranks_of(others))} issued an operation that no other rank does."
        )
    if not stacks:
        evidence.append(f"The log does not show where {verb(ranks, 'was', 'were')}, or why.")
    finding = absence.cause.finding(
        critical=True,
        ranks=ranks,
        waiting_ranks=ranks_of(others),
        summary=summary,
        evidence=evidence,
        where=[*where(*stacks[:1])[:4], *places(others)[:4]],
        lost_share=1.0,
        seconds=max((wait.seconds for wait in waits), default=0.0),
    )
    finding.advice = (
        _NOT_ARRIVED if others else f"Look for a call of CUDA or NCCL that hangs, and at its GPU. {SEE_IT_LIVE}"
    )
    return finding


def _missing(waits: list[LoggedWait], ranks: list[int]) -> Finding:
    summary = f"{sentence(_held(waits))}; the log has no line of {name_ranks(ranks)}."
    evidence = ["Either their log is not among these, or they stopped without a word. Each of them is a suspect."]
    return _about(rank_missing.NO_DUMP, ranks, waits, summary, evidence, _NO_LOG)


def _late(scene: Scene, waits: list[LoggedWait]) -> Finding | None:
    """A rank that comes after the others have given up finds them gone. Those that waited with them do so too."""
    late = ranks_of(wait for wait in waits if not wait.has_timed_out and wait.seq is None)
    if len(late) != 1 or len(ranks_of(waits)) < 3:
        return None
    finding = _stuck(scene, waits, _Absence(late, "did not time out, and found its peers gone", False))
    finding.evidence = [
        *wait_table(waits),
        "It alone did not time out: it may have come after the others had given up.",
    ]
    return finding


def _nobody(scene: Scene, waits: list[LoggedWait], world_size: int) -> Finding:
    ranks = ranks_of(waits)
    if not waits:
        stuck = scene.said(Topic.STUCK_WATCHDOG)
        ranks = sorted({each.rank for each in stuck if each.rank is not None})
        summary = f"The {stuck[0].text} on {name_ranks(ranks) if ranks else 'some rank'}, and no rank stands out."
        return _about(job_stalled.UNEXPLAINED, ranks, waits, summary, [], _COMPARE)
    is_one_operation = len({(wait.op, wait.group, wait.seq, wait.line) for wait in waits}) == 1
    is_everyone = scene.who.is_world_size_stated or world_size in map(_group_size, waits)
    if is_one_operation and is_everyone and waits[0].seq is not None and not waits[0].is_transfer:
        summary = f"Every rank issued {waits[0].name}, and it timed out on all of them."
        evidence = ["A rank whose GPU hung before that operation looks the same."]
        return _about(job_stalled.TRANSPORT, ranks, waits, summary, evidence, job_stalled.TRANSPORT.advice)
    evidence = [] if is_everyone else ["The log does not give the world size: a rank that it lacks may be the cause."]
    texts = [each.error.message for each in scene.with_blame(Blame.TIMED_OUT) if not scene.timeouts]
    evidence += [f"The first error: {quoted(text)}" for text in texts[:1]]
    return _about(
        job_stalled.UNEXPLAINED, ranks, waits, f"{sentence(_held(waits))}, and no rank stands out.", evidence, _COMPARE
    )


def _about(
    cause: Cause, ranks: list[int], waits: list[LoggedWait], summary: str, evidence: list[str], advice: str
) -> Finding:
    finding = cause.finding(
        critical=True,
        ranks=ranks,
        waiting_ranks=sorted(set(ranks_of(waits)).difference(ranks)),
        summary=summary,
        evidence=[*wait_table(waits), *evidence],
        where=places(waits),
        lost_share=1.0,
        seconds=max((wait.seconds for wait in waits), default=0.0),
    )
    finding.advice = advice
    return finding


def lost_peer(scene: Scene, waits: list[LoggedWait]) -> Finding:
    """For waits of which none has timed out: some rank went away, and left no error."""
    others = set(range(world_size_of(scene, waits))).difference(ranks_of(waits))
    was_alive = {each.rank for each in scene.exits}  # until its launcher ended it, or it failed as a victim
    gone = others - was_alive if ranks_of(waits) else set()
    suspects = sorted(gone & _covered(scene, gone) or gone)
    message = next((each.error.message for each in scene.with_blame(*OF_VICTIMS)), "")
    evidence = [f"The first error: {quoted(message)}"]
    addressed = (_PEER.search(each.error.message) for each in scene.with_blame(Blame.LOST_PEER))
    peers = list({found[1] for found in addressed if found and not found[1].startswith(_LOOPBACK)})
    held = _held(waits)
    if len(suspects) == 1 and _has_left_its_launcher(scene, suspects[0]):
        summary = f"{subject(suspects)} ended without an error; {held}."
        evidence.append("torchrun lists no failure of it, so it exited with status 0.")
        return _about(rank_died.EXITED, suspects, waits, summary, evidence, rank_died.EXITED.advice)
    if suspects:
        summary = f"{sentence(held)}; {verb(suspects, 'is the suspect', 'are the suspects')}, with no error in the log."
        advice = "Look at the log of that node and its launcher, and at dmesg: a rank that is killed prints nothing."
        finding = _about(rank_died.UNKNOWN, suspects, waits, summary, evidence, advice)
    else:
        summary = f"{sentence(held)}; the log does not show which rank went away, or why."
        evidence.append(
            "These ranks are victims. A rank that exits with status 0, or on another node, leaves no line here."
        )
        finding = _about(rank_died.UNKNOWN, [], waits, summary, evidence, unexplained_death.LOST_PEER.advice)
    if len(peers) == 1 and not scene.who.hosts_of(suspects):
        finding.hosts = peers
    return finding


def lone_silent_rank(scene: Scene, waits: list[LoggedWait]) -> list[int]:
    """The one rank that is no victim, if there is just one."""
    others = set(range(world_size_of(scene, waits))).difference(ranks_of(waits))
    return list(others) if len(others) == 1 and ranks_of(waits) else []


def _has_left_its_launcher(scene: Scene, rank: int) -> bool:
    """Whether a summary lists every worker that was signalled, and a higher rank of its node, but not this one."""
    listed = [each for each in scene.exits if each.told_by == TORCHRUN_SUMMARY]
    signalled = {each.speaker.pid for each in scene.said(Topic.SIGNALLED)}
    is_on_node = any(
        each.rank is not None and 0 < each.rank - rank <= (each.speaker.local_rank or 0) for each in listed
    )
    is_on_node |= bool(listed) and len({each.host for each in listed}) == 1 and rank in scene.who.present
    return is_on_node and signalled <= {each.speaker.pid for each in listed}
