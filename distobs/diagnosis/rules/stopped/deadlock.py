"""deadlock: a cycle of waits."""

from __future__ import annotations

from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import Issued, View, odd_ones, sides
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.collective_mismatch import mismatch
from distobs.diagnosis.rules.stopped.mismatch_causes import cause_in_loop
from distobs.diagnosis.wording import during_step, in_step, op_rows, subject, table, where
from distobs.model.findings import CRITICAL, Finding

MAX_SHOWN_CYCLE = 8
ADVICE = {
    "send_recv": "Let one side receive first, or post both directions with batch_isend_irecv before waiting.",
    "group_order": "Issue the operations of different groups in the same order on every rank.",
}


def deadlocks(view: View, graph: WaitGraph) -> list[Finding]:
    findings = [_explain(view, graph, knot) for knot in graph.knots()]
    if (
        len(findings) > 1
        and len({(finding.cause, tuple(str(place) for place in finding.where)) for finding in findings}) == 1
    ):
        # The same lines in several sets of ranks are one fault.
        culprits = sorted({rank for finding in findings for rank in finding.ranks})
        first = findings[0]
        first.evidence.append(f"The same happens in {len(findings) - 1} more sets of ranks.")
        first.ranks, first.waiting_ranks = culprits, graph.waiting_for(culprits)
        return [first]
    return findings


def _explain(view: View, graph: WaitGraph, knot: list[int]) -> Finding:
    ops = {rank: graph.waits[rank].issued for rank in knot}
    pairwise = [rank for rank in knot if ops[rank].call.op in ("send", "recv")]
    if divergence := _one_jumped_ahead(view, knot, graph) or (not pairwise and _one_side_strayed(view, knot, graph)):
        return mismatch(view, graph, *divergence)
    parts = sides(knot, lambda rank: (ops[rank].call.channel, ops[rank].op.seq))
    if pairwise:
        # Others who merely share a collective with one end of a pair are victims.
        culprits = sorted({*pairwise, *(peer for rank in pairwise for peer in graph.waits[rank].blockers)} & set(knot))
    else:
        culprits = odd_ones(parts) if len(parts) == 2 else knot
    cycle = _cycle(graph, knot, culprits[0])
    shown = " -> ".join(
        map(str, cycle if len(cycle) <= MAX_SHOWN_CYCLE else [*cycle[:MAX_SHOWN_CYCLE], "...", cycle[-1]])
    )
    waiting = sorted({*knot, *graph.waiting_for(knot)} - set(culprits))
    cause, step = "send_recv" if pairwise else "group_order", during_step(view, culprits[0])
    if len(culprits) < len(knot) and not pairwise:
        summary = f"{subject(culprits, 'uses', 'use')} two groups in another order than its peers, so they deadlock"
    else:
        summary = f"{subject(culprits)} wait for each other {'in send and recv' if pairwise else 'in different groups'}"
    rows = op_rows(view, (ops[rank] for rank in culprits)) + op_rows(
        view, (graph.waits[rank].issued for rank in waiting)
    )
    return Finding(
        kind="deadlock",
        cause=cause,
        severity=CRITICAL,
        ranks=culprits,
        waiting_ranks=waiting,
        step=step,
        summary=f"{summary}{in_step(step)}.",
        evidence=[*table(rows), f"Who waits for whom: {shown}"],
        advice=ADVICE[cause],
        where=where(*((rank, ops[rank].call.frames) for rank in dict.fromkeys([*cycle[:4], *culprits[:4]]))),
        lost_share=1.0,
        seconds=min(view.ranks[rank].idle for rank in knot),
    )


def _one_jumped_ahead(view: View, knot: list[int], graph: WaitGraph) -> tuple[Divergence, str] | None:
    """A rank that skips its usual collective in one group, and waits in another, also closes a cycle."""
    for waiter in knot:
        awaited = graph.waits[waiter].issued
        jumpers = [rank for rank in knot if rank in graph.waits[waiter].blockers and _has_skipped(view, rank, awaited)]
        if jumpers and awaited.call.op not in ("send", "recv"):
            ops = {rank: graph.waits[rank].issued for rank in knot}
            divergence = Divergence(ops, ops[jumpers[0]], awaited, jumpers)
            return divergence, cause_in_loop(view, divergence.odd, awaited) or "skipped_collective"
    return None


def _has_skipped(view: View, rank: int, awaited: Issued) -> bool:
    """It has gone past the place where it issued that operation in the step before."""
    steps = [[each for each in view.history(rank) if each.op.step == awaited.op.step + offset] for offset in (-1, 0, 1)]
    usual, actual = ([(each.site, each.call.channel) for each in step] for step in steps[:2])
    missed = (awaited.site, awaited.call.channel)
    if missed not in usual or actual.count(missed) >= usual.count(missed):
        return False
    # From the same line to another group is a change of order, not a skip.
    later = [
        each
        for each in usual[usual.index(missed) + 1 :]
        if each[0] != awaited.site and each not in usual[: usual.index(missed)]
    ]
    return bool(steps[2]) or any(each in later for each in actual)


def _one_side_strayed(view: View, knot: list[int], graph: WaitGraph) -> tuple[Divergence, str] | None:
    """A rank that has run out of data, and gone on to a barrier of another group, also closes a cycle."""
    ops = {rank: graph.waits[rank].issued for rank in knot}
    parts = sorted(sides(knot, lambda rank: ops[rank].site), key=lambda part: (len(part), ops[part[0]].position))
    if len(parts) != 2:
        return None
    for odd, typical in (parts, parts[::-1]):
        if cause := cause_in_loop(view, ops[odd[0]], ops[typical[0]]):
            return Divergence(ops, ops[odd[0]], ops[typical[0]], odd), cause
    return None


def _cycle(graph: WaitGraph, knot: list[int], start: int) -> list[int]:
    """A shortest way from `start` back to itself."""
    inside, paths = set(knot), {start: [start]}
    queue = [start]
    for rank in queue:
        if start in graph.waits[rank].blockers:
            return [*paths[rank], start]
        for blocker in sorted((graph.waits[rank].blockers & inside) - paths.keys()):
            paths[blocker] = [*paths[rank], blocker]
            queue.append(blocker)
    return [start]
