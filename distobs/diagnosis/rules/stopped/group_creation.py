"""collective_mismatch, caused by ranks that disagree on a group that they create."""

from __future__ import annotations

from distobs.diagnosis.analysis.view import View, odd_ones, sides
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.collective_mismatch import ADVICE
from distobs.diagnosis.wording import Site, at, op_rows, subject, table, where
from distobs.model.findings import CRITICAL, Finding
from distobs.model.ranks import format_ranks, from_runs, name_ranks
from distobs.model.snapshot import Group


def group_creation(view: View, graph: WaitGraph) -> list[Finding]:
    """Ranks may get away with listing different members. It is a fault once one of them waits on that group."""
    details = view.snapshot.details
    stuck_on = {channel.group for wait in graph.waits.values() if (channel := view.channel(wait.issued))}
    creating = [rank for rank, wait in graph.waits.items() if wait.issued.call.op == "new_group"]
    knotted = {rank for knot in graph.knots() for rank in knot}
    by_name: dict[str, dict[int, Group]] = {}
    for rank, detail in details.items():
        for name, group in detail.creations.items():
            by_name.setdefault(name, {})[rank] = group
    for name, said in by_name.items():
        parts = sides(said, lambda rank: tuple(said[rank].members))  # noqa: B023
        # Groups are named by counting the calls, so an earlier slip shows in a later group.
        if len(parts) == 1 or not (name in stuck_on or creating) or not _is_proof(view, graph, knotted):
            continue
        return [_different_members(view, graph, said, parts)]
    return _skipped_creation(view, graph, knotted.intersection(creating))


def _different_members(view: View, graph: WaitGraph, said: dict[int, Group], parts: list[list[int]]) -> Finding:
    def listed(part: list[int]) -> str:
        return format_ranks(from_runs(said[part[0]].members), most=8)

    culprits, what = odd_ones(parts), "disagree on the members of a new group"
    if len(culprits) < len(said):
        what = f"gave new_group the ranks {listed(parts[-1])}, where {name_ranks(parts[0])} gave {listed(parts[0])}"
    rows = [(name_ranks(part), f"new_group of {listed(part)}", at(said[part[0]].frames)) for part in parts[::-1]]
    sites = [(part[0], said[part[0]].frames) for part in parts[::-1]]
    return _finding(view, graph, culprits, f"{subject(culprits)} {what}.", table(rows), sites)


def _is_proof(view: View, graph: WaitGraph, knotted: set[int]) -> bool:
    waited = max((view.ranks[rank].idle for rank in graph.waits), default=0)
    return bool(knotted) or waited >= view.stall_seconds(None) or any(map(graph.is_victim, graph.waits))


def _skipped_creation(view: View, graph: WaitGraph, creating: set[int]) -> list[Finding]:
    """Some ranks wait in new_group for members that have gone on to wait for them elsewhere."""
    if not creating:
        return []
    issued = graph.waits[min(creating)].issued
    absent = sorted(graph.waits[issued.rank].blockers)
    channel = view.channel(issued)
    callers = sorted(
        rank for rank, detail in view.snapshot.details.items() if channel and channel.group in detail.creations
    )
    if len(callers) < len(view.ranks) - len(callers):
        culprits, summary = callers, f"{subject(callers)} called new_group, which {name_ranks(absent)} did not."
    else:
        culprits, summary = absent, f"{subject(absent)} did not call new_group, in which {name_ranks(creating)} wait."
    rows = op_rows(view, (wait.issued for wait in graph.waits.values()))
    sites = [(issued.rank, issued.call.frames), *((rank, view.stack(rank)) for rank in absent[:1])]
    return [_finding(view, graph, culprits, summary, table(rows), sites)]


def _finding(
    view: View, graph: WaitGraph, culprits: list[int], summary: str, evidence: list[str], sites: list[Site]
) -> Finding:
    return Finding(
        kind="collective_mismatch",
        cause="group_creation",
        severity=CRITICAL,
        ranks=culprits,
        waiting_ranks=sorted(graph.waits.keys() - set(culprits)),
        summary=summary,
        evidence=evidence,
        advice=ADVICE["group_creation"],
        where=where(*sites),
        lost_share=1.0,
        seconds=min(view.ranks[rank].idle for rank in graph.waits),
    )
