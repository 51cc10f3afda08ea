"""deadlock: a cycle of waits. Where one rank has closed the cycle by leaving its routine, that is a mismatch."""

from __future__ import annotations

from collections.abc import Hashable

from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import Issued, View, group_by, minority
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped.collective_mismatch import SKIPPED_COLLECTIVE, cause_in_loop, mismatch
from distobs.diagnosis.wording import during_step, in_step, op_rows, subject, table, where
from distobs.model.findings import Finding

KIND = Kind("deadlock", "deadlock", Category.STOPPED, order=30)
SEND_RECV = Cause(
    KIND, "send_recv", "Let one side receive first, or post both directions with batch_isend_irecv before waiting."
)
GROUP_ORDER = Cause(KIND, "group_order", "Issue the operations of different groups in the same order on every rank.")
UNKNOWN = Cause(KIND, None, "Look at what each of these lines waits for.")  # where only stacks are known
MAX_SHOWN_PATH = 8
CycleOps = dict[int, Issued]  # the ranks of one cycle, in order, and the operation that each waits in


def _find(facts: Facts) -> list[Finding]:
    graph = facts.graph
    findings = []
    for cycle in graph.cycles():
        ops = {rank: graph.waits[rank].issued for rank in cycle}
        found = _one_jumped_ahead(facts.view, graph, ops) or _some_left_the_loop(facts.view, graph, ops)
        findings.append(found or _deadlock(facts.view, graph, ops))
    faults = {(finding.cause, *map(str, finding.where)) for finding in findings}
    if len(findings) < 2 or len(faults) > 1:
        return findings
    # The same lines in several sets of ranks are one fault.
    first = findings[0]
    first.evidence.append(f"The same happens in {len(findings) - 1} more sets of ranks.")
    first.ranks = sorted({rank for finding in findings for rank in finding.ranks})
    first.waiting_ranks = graph.waiting_for(first.ranks)
    return [first]


def _deadlock(view: View, graph: WaitGraph, ops: CycleOps) -> Finding:
    in_transfers = [rank for rank, issued in ops.items() if issued.call.is_transfer]
    if in_transfers:
        cause = SEND_RECV
        # Others who merely share a collective with one end of a pair are victims.
        peers = {peer for rank in in_transfers for peer in graph.waits[rank].blockers}
        culprits = sorted({*in_transfers, *peers} & ops.keys())
        summary = f"{subject(culprits)} wait for each other in send and recv"
    else:
        cause = GROUP_ORDER
        parts = group_by(ops, lambda rank: (ops[rank].call.channel, ops[rank].op.seq))
        culprits = minority(parts) if len(parts) == 2 else list(ops)
        if len(culprits) < len(ops):
            uses = subject(culprits, "uses", "use")
            summary = f"{uses} two groups in another order than its peers, so they deadlock"
        else:
            summary = f"{subject(culprits)} wait for each other in different groups"
    path = _shortest_way_back(graph, set(ops), culprits[0])
    shown = path if len(path) <= MAX_SHOWN_PATH else [*path[:MAX_SHOWN_PATH], "...", path[-1]]
    waiting = sorted({*ops, *graph.waiting_for(ops)} - set(culprits))
    step = during_step(view, culprits[0])
    rows = op_rows(view, graph.awaited_by(culprits)) + op_rows(view, graph.awaited_by(waiting))
    return cause.finding(
        critical=True,
        ranks=culprits,
        waiting_ranks=waiting,
        step=step,
        summary=f"{summary}{in_step(step)}.",
        evidence=[*table(rows), f"Who waits for whom: {' -> '.join(map(str, shown))}"],
        where=where(*((rank, ops[rank].call.frames) for rank in dict.fromkeys([*path[:4], *culprits[:4]]))),
        lost_share=1.0,
        seconds=min(view.ranks[rank].idle for rank in ops),
    )


def _one_jumped_ahead(view: View, graph: WaitGraph, ops: CycleOps) -> Finding | None:
    """The mismatch of a rank that has skipped its usual collective in one group, and waits in another."""
    for waiter, awaited in ops.items():
        if awaited.call.is_transfer:
            continue
        blockers = graph.waits[waiter].blockers
        if jumpers := [rank for rank in ops if rank in blockers and _has_skipped(view, rank, awaited)]:
            suspect = ops[jumpers[0]]
            cause = cause_in_loop(view, suspect, awaited) or SKIPPED_COLLECTIVE
            return mismatch(view, graph, Divergence(ops, suspect, awaited, jumpers), cause)
    return None


def _has_skipped(view: View, rank: int, awaited: Issued) -> bool:
    """It has gone past the place where it issued that operation in the step before."""

    def issued_in(step: int) -> list[tuple[Hashable, str]]:
        return [(each.site, each.call.channel) for each in view.history(rank) if each.op.step == step]

    usual = issued_in(awaited.op.step - 1)
    actual = issued_in(awaited.op.step)
    missed = (awaited.site, awaited.call.channel)
    if actual.count(missed) >= usual.count(missed):
        return False
    place = usual.index(missed)
    # From the same line to another group is a change of order, not a skip.
    only_later = [(site, channel) for site, channel in usual[place + 1 :] if site != awaited.site]
    has_passed = any(each in only_later and each not in usual[:place] for each in actual)
    return has_passed or bool(issued_in(awaited.op.step + 1))


def _some_left_the_loop(view: View, graph: WaitGraph, ops: CycleOps) -> Finding | None:
    """The mismatch of ranks that have, for instance, run out of data and gone on to a barrier of another group."""
    parts = sorted(group_by(ops, lambda rank: ops[rank].site), key=lambda part: (len(part), ops[part[0]].position))
    if len(parts) != 2 or any(issued.call.is_transfer for issued in ops.values()):
        return None
    for culprits, others in (parts, parts[::-1]):
        divergence = Divergence(ops, ops[culprits[0]], ops[others[0]], culprits)
        if cause := cause_in_loop(view, divergence.suspect, divergence.reference):
            return mismatch(view, graph, divergence, cause)
    return None


def _shortest_way_back(graph: WaitGraph, cycle: set[int], start: int) -> list[int]:
    """The ranks on a shortest chain of waits from `start` to itself."""
    paths = {start: [start]}
    queue = [start]
    for rank in queue:
        if start in graph.waits[rank].blockers:
            return [*paths[rank], start]
        for blocker in sorted((graph.waits[rank].blockers & cycle) - paths.keys()):
            paths[blocker] = [*paths[rank], blocker]
            queue.append(blocker)
    return [start]


RULE = Rule(KIND, _find)
