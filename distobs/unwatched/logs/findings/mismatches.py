"""collective_mismatch and deadlock: the ranks were in operations that do not fit each other."""

from __future__ import annotations

import re
from collections import defaultdict

from distobs.diagnosis.rule import Cause
from distobs.diagnosis.rules.stopped import collective_mismatch, deadlock
from distobs.diagnosis.wording import subject, table, where
from distobs.model.findings import NO_RANK, Finding
from distobs.model.ranks import name_ranks
from distobs.unwatched.logs.clues import Blame, Raised
from distobs.unwatched.logs.findings.scene import Scene, quoted
from distobs.unwatched.logs.findings.waits import LoggedWait, grouped, minority, places, ranks_of, wait_table
from distobs.unwatched.logs.formats.watchdog import DEFAULT_GROUP

_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\((.*?)(?:, TensorDevice|\))", re.A
)
_PARAMETERS = re.compile(r"[Rr]ank (\d{1,6}) has (?:inconsistent )?(\d+ params)", re.ASCII)
_BYTES = re.compile(
    r"(?:op\.nbytes\.|local size|receiv\w+) (\d{1,20}) (?:vs|remote size|bytes instead of) (\d{1,20})", re.ASCII
)
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
_SAME_MODEL = "Build the same model on every rank before DDP wraps it."


def reported_mismatch(scene: Scene, waits: list[LoggedWait]) -> Finding | None:
    """One that the back end, DDP or TORCH_DISTRIBUTED_DEBUG=DETAIL has noticed."""
    reports = scene.with_blame(Blame.MISMATCH)
    if not reports:
        return None
    if sizes := _BYTES.search(reports[0].error.message):
        return _wrong_size(scene, reports, waits, sizes)
    issued: dict[int, str] = {}
    for report in reports:
        sides = _FINGERPRINT.findall(report.error.message) or _PARAMETERS.findall(report.error.message)
        # In a subgroup, the message has the ranks' numbers within it.
        if sides and report.rank not in (None, int(sides[0][0])):
            sides = [(report.rank, sides[0][1])]
        issued |= {int(rank): what for rank, what in sides}
    by_what: dict[str, list[int]] = defaultdict(list)
    for rank, what in issued.items():
        by_what[what].append(rank)
    culprits = minority(list(by_what.values()))
    is_model = "DDP expects" in reports[0].error.message
    what = "models" if is_model else "operations"
    reports.sort(key=lambda each: each.rank not in culprits)
    finding = _cause_of_fingerprints(list(by_what)).finding(
        critical=True,
        ranks=culprits,
        waiting_ranks=sorted(issued.keys() - set(culprits)),
        summary=_disagreement(culprits, len(issued), f"The ranks' {what} differ", "from the others"),
        evidence=table((name_ranks(ranks), quoted(each)) for each, ranks in by_what.items())
        or [quoted(reports[0].error.message)],
        where=where(*((NO_RANK if each.rank is None else each.rank, each.error.frames) for each in reports[:2])),
        lost_share=1.0,
    )
    finding.advice = _SAME_MODEL if is_model else finding.advice
    return finding


def _cause_of_fingerprints(fingerprints: list[str]) -> Cause:
    def differ(pattern: str) -> bool:
        return len({str(re.findall(pattern, each)) for each in fingerprints}) > 1

    if differ(r"OpType=\w+") or differ(r"SequenceNumber=\d+"):
        return collective_mismatch.UNKNOWN
    if differ(r"TensorShape=\[.*\]"):
        return collective_mismatch.SHAPE
    return collective_mismatch.DTYPE if differ(r"TensorDtypes=.*") else collective_mismatch.UNKNOWN


def _disagreement(culprits: list[int], compared: int, what: str, tail: str) -> str:
    if not culprits or len(culprits) >= compared:
        among = f" among {name_ranks(culprits)}" if culprits else ""
        return f"{what}{among}; the log does not show which is at fault."
    return f"{what}: {subject(culprits, 'stands', 'stand').lower()} apart {tail}."


def _wrong_size(scene: Scene, reports: list[Raised], waits: list[LoggedWait], sizes: re.Match[str]) -> Finding:
    aborted = {each.rank for each in reports} | {each.rank for each in scene.exits if each.signal == "SIGABRT"}
    receivers = sorted(rank for rank in aborted if rank is not None)
    suspects = sorted({*receivers, *ranks_of(waits), *scene.who.present})
    receiver = name_ranks(receivers) if receivers else "a rank"
    return collective_mismatch.SHAPE.finding(
        critical=True,
        ranks=suspects,
        summary=f"The ranks' tensors differ in size: {receiver} met {sizes[1]} bytes where {sizes[2]} were due.",
        evidence=[
            *wait_table(waits),
            "The rank that notices may be innocent, so all of these ranks are suspects. "
            "Another dtype or operation looks the same; TORCH_DISTRIBUTED_DEBUG=DETAIL tells them apart.",
        ],
        where=places(waits),
        lost_share=1.0,
    )


def conflict(waits: list[LoggedWait]) -> Finding | None:
    """NCCL's watchdogs have timed out on different operations with one number."""
    numbered = [
        wait for wait in waits if wait.group and wait.op and wait.group_rank is not None and wait.seq is not None
    ]
    for peers in grouped([wait for wait in numbered if not wait.is_transfer], lambda wait: (wait.group, wait.seq)):
        if len({wait.group_rank for wait in peers}) < len(peers):  # the halves of a split group can share its name
            continue
        if len(sides := grouped(peers, lambda wait: wait.op)) > 1:
            what = f"The ranks issued different operations as #{peers[0].seq}"
            return _mismatch(collective_mismatch.UNKNOWN, sides, waits, what)
        sized = [wait for wait in peers if wait.elements and wait.op in _EQUAL_SIZES]
        if len(sides := grouped(sized, lambda wait: wait.elements)) > 1:
            return _mismatch(collective_mismatch.SHAPE, sides, waits, f"The tensors of {peers[0].name} differ in size")
    return None


def _mismatch(cause: Cause, sides: list[list[LoggedWait]], waits: list[LoggedWait], what: str) -> Finding:
    culprits = minority([ranks_of(side) for side in sides])
    others = sorted(set(ranks_of(waits)).difference(culprits))
    return cause.finding(
        critical=True,
        ranks=culprits,
        waiting_ranks=others,
        summary=_disagreement(culprits, sum(map(len, sides)), what, "from the others"),
        evidence=wait_table(waits),
        where=places(waits),
        lost_share=1.0,
        seconds=max(wait.seconds for wait in waits),
    )


def everyone_elsewhere(waits: list[LoggedWait]) -> Finding | None:
    """No rank is absent, and yet they did not wait in one operation."""
    named = [wait for wait in waits if wait.rank is not None and wait.op]
    if len(named) < 2:
        return None
    transfers = [wait for wait in named if wait.is_transfer]
    kinds = {wait.op.lstrip("i") for wait in transfers}
    if kinds in ({"send"}, {"recv"}) and len(transfers) > 1 and len(named) == len(ranks_of(waits)):
        other = "recv" if kinds == {"send"} else "send"
        summary = f"{subject(ranks_of(transfers))} waited in {min(kinds)}, and no rank was in {other}."
        return _deadlock(deadlock.SEND_RECV, ranks_of(transfers), named, summary)
    collectives = [wait for wait in named if not wait.is_transfer]
    groups = grouped([wait for wait in collectives if wait.group], lambda wait: wait.group)
    if len(groups) > 1:
        if all(map(_lacks_a_member, groups)) and len(collectives) == len(named):
            summary = f"{subject(ranks_of(named))} waited for each other in different groups."
            return _deadlock(deadlock.GROUP_ORDER, ranks_of(named), named, summary)
        return None
    if len(sides := grouped(collectives, lambda wait: wait.op)) > 1:
        return _mismatch(collective_mismatch.UNKNOWN, sides, waits, "The ranks waited in different operations")
    if len(sides := grouped([wait for wait in collectives if wait.has_timed_out], lambda wait: wait.seq)) > 1:
        return _mismatch(collective_mismatch.UNKNOWN, sides, waits, "The ranks had got unequally far in one group")
    return None


def _lacks_a_member(group: list[LoggedWait]) -> bool:
    numbers = {wait.group_rank for wait in group}
    return group[0].group == DEFAULT_GROUP or len(group) == 1 or numbers != set(range(len(group)))


def _deadlock(cause: Cause, ranks: list[int], waits: list[LoggedWait], summary: str) -> Finding:
    return cause.finding(
        critical=True,
        ranks=ranks,
        waiting_ranks=sorted(set(ranks_of(waits)).difference(ranks)),
        summary=summary,
        evidence=wait_table(waits),
        where=places(waits),
        lost_share=1.0,
        seconds=max(wait.seconds for wait in waits),
    )
