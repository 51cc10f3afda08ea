"""node_unreachable and rank_missing: ranks of which nothing is known."""

from __future__ import annotations

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.rank_stuck import START_UP_SECONDS
from distobs.diagnosis.wording import name_op, op_rows, subject, table, verb, where
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import duration

SILENT_SECONDS = 5.0
# Nodes of one job can be seconds apart in starting their interpreters.
MISSING_SECONDS = 8.0


def absent_ranks(view: View, graph: WaitGraph) -> list[Finding]:
    lost = {rank for node in view.snapshot.lost for rank in node.ranks}
    silent = [
        node
        for node in view.snapshot.lost
        if node.silent_for >= SILENT_SECONDS or any(map(graph.is_victim, graph.waits))
    ]
    findings = []
    if silent:
        ranks = sorted(rank for node in silent for rank in node.ranks)
        hosts = sorted({node.host for node in silent})
        name = f"Node {hosts[0]}" if len(hosts) == 1 else f"{len(hosts)} nodes, {hosts[0]} among them,"
        finding = _absent(view, graph, "node_unreachable", ranks)
        finding.summary = f"{name} with {name_ranks(ranks)} {'has' if len(hosts) == 1 else 'have'} stopped reporting."
        finding.evidence.insert(0, f"The last report came {duration(silent[0].silent_for)} ago.")
        if not finding.waiting_ranks:
            finding.evidence.append(
                "No other rank is seen to wait, so the node may be training with its agent cut off."
            )
        finding.advice = "Check that the machine is up and reachable. Its agent, if alive, keeps its own evidence."
        findings.append(finding)
    missing = sorted(rank for rank in graph.roots() if rank not in view.ranks and rank not in lost)
    # An unwatched rank that has taken part so far is no likelier a cause than a watched one that stands still.
    if missing and not view.snapshot.partial and not any(rank in view.ranks for rank in graph.roots()):
        finding = _absent(view, graph, "rank_missing", missing)
        issued = graph.awaited_by(finding.waiting_ranks)[0]
        least = MISSING_SECONDS if issued.call.op == "init_process_group" or view.pace else START_UP_SECONDS
        patience = view.thresholds.stall_after or max(least, view.stall_seconds(view.pace))
        if finding.severity == CRITICAL or finding.seconds >= patience:
            held = f"{verb(finding.waiting_ranks, 'waits', 'wait')} in {name_op(issued)}"
            finding.summary = f"{subject(missing, 'has', 'have')} never reported; {held}."
            finding.advice = (
                "Check that every node was launched, under distobs, with the same world size and master address."
            )
            if view.snapshot.recorded:
                finding.summary = f"{subject(missing, 'has', 'have')} no dump of that moment; {held}."
                finding.evidence.append("Whether a rank without a dump issued it is not known.")
                finding.advice = "Look for the dump on its node, and at its log: a rank that is killed writes none."
            findings.append(finding)
    return findings


def _absent(view: View, graph: WaitGraph, kind: str, ranks: list[int]) -> Finding:
    waiting = graph.waiting_for(ranks)
    awaited = graph.awaited_by(waiting)
    waited = max((view.ranks[rank].idle for rank in waiting), default=0.0)
    # A rank that has joined without reporting runs unwatched, and may well be at work.
    unwatched = kind == "rank_missing" and all(issued.call.op != "init_process_group" for issued in awaited)
    critical = (waited >= view.thresholds.hang_after and not unwatched) or any(map(graph.is_victim, waiting))
    return Finding(
        kind=kind,
        severity=CRITICAL if critical else WARNING,
        ranks=ranks,
        waiting_ranks=waiting,
        summary="",
        evidence=table(op_rows(view, awaited)),
        where=where(*((issued.rank, issued.call.frames) for issued in awaited[:1])),
        lost_share=float(bool(waiting)),
        seconds=waited,
    )
