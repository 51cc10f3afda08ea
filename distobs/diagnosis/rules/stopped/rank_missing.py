"""rank_missing: others wait for a rank that has never reported."""

from __future__ import annotations

from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped.rank_stuck import START_UP_SECONDS
from distobs.diagnosis.wording import name_op, op_rows, subject, table, verb, where
from distobs.model.findings import Finding

KIND = Kind("rank_missing", "a rank is missing", Category.STOPPED, order=60)
NEVER_REPORTED = Cause(
    KIND, None, "Check that every node was launched, under distobs, with the same world size and master address."
)
NO_DUMP = Cause(KIND, None, "Look for the dump on its node, and at its log: a rank that is killed writes none.")
# Nodes of one job can be seconds apart in starting their interpreters.
MISSING_SECONDS = 8.0


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    graph = facts.graph
    roots = graph.roots()
    missing = sorted(roots - view.lost_ranks)
    # An unwatched rank that has taken part so far is no likelier a cause than a watched one that stands still.
    if not missing or view.snapshot.partial or any(rank in view.ranks for rank in roots):
        return []
    waiting = graph.waiting_for(missing)
    awaited = graph.awaited_by(waiting)
    waited = view.longest_idle(waiting)
    # A rank that has joined without reporting runs unwatched, and may well be at work.
    never_joined = any(issued.call.op == "init_process_group" for issued in awaited)
    critical = (never_joined and waited >= view.thresholds.hang_after) or any(map(graph.is_victim, waiting))
    least = MISSING_SECONDS if awaited[0].call.op == "init_process_group" or view.pace else START_UP_SECONDS
    if not critical and waited < (view.thresholds.stall_after or max(least, view.stall_seconds(view.pace))):
        return []
    evidence = table(op_rows(view, awaited))
    if view.from_dumps:
        cause = NO_DUMP
        what = "no dump of that moment"
        evidence.append("Whether a rank without a dump issued it is not known.")
    else:
        cause = NEVER_REPORTED
        what = "never reported"
    held = f"{verb(waiting, 'waits', 'wait')} in {name_op(awaited[0])}"
    finding = cause.finding(
        critical=critical,
        ranks=missing,
        waiting_ranks=waiting,
        summary=f"{subject(missing, 'has', 'have')} {what}; {held}.",
        evidence=evidence,
        where=where((awaited[0].rank, awaited[0].call.frames)),
        lost_share=1.0,
        seconds=waited,
    )
    return [finding]


RULE = Rule(KIND, _find)
