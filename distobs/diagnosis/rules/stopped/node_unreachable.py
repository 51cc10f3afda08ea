"""node_unreachable: a node's agent has stopped reporting."""

from __future__ import annotations

from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped import rank_missing
from distobs.diagnosis.wording import op_rows, table, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import duration

KIND = Kind("node_unreachable", "a node does not answer", Category.STOPPED, order=40)
SILENT = Cause(
    KIND, None, "Check that the machine is up and reachable. If distobs still runs there, it saves its own evidence."
)
SILENT_SECONDS = 5.0


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    silent = view.snapshot.lost
    if silent and not any(map(graph.is_victim, graph.waits)):
        silent = [node for node in silent if node.silent_for >= SILENT_SECONDS]
    if not silent:
        return []
    ranks = sorted(rank for node in silent for rank in node.ranks)
    hosts = sorted({node.host for node in silent})
    waiting = graph.waiting_for(ranks)
    awaited = graph.awaited_by(waiting)
    waited = view.longest_idle(waiting)
    if len(hosts) == 1:
        summary = f"Node {hosts[0]} with {name_ranks(ranks)} has stopped reporting."
    else:
        summary = f"{len(hosts)} nodes, {hosts[0]} among them, with {name_ranks(ranks)} have stopped reporting."
    evidence = [f"The last report came {duration(silent[0].silent_for)} ago.", *table(op_rows(view, awaited))]
    if not waiting:
        evidence.append(
            "No other rank is seen to wait, so the node may still be training, with only its reports cut off."
        )
    finding = SILENT.finding(
        critical=waited >= view.thresholds.hang_after or any(map(graph.is_victim, waiting)),
        ranks=ranks,
        waiting_ranks=waiting,
        summary=summary,
        evidence=evidence,
        where=where(*((issued.rank, issued.call.frames) for issued in awaited[:1])),
        lost_share=1.0 if waiting else 0.0,
        seconds=waited,
    )
    return [finding]


# Together with rank_missing, and so after rank_stuck: a rank that is seen to be stuck says more than one not seen.
RULE = Rule(KIND, _find, order=rank_missing.KIND.order)
