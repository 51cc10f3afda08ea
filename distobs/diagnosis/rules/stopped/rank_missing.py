"""rank_missing: others wait for a rank that has never reported."""

from __future__ import annotations

from typing import NamedTuple

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped.rank_stuck import START_UP_SECONDS
from distobs.diagnosis.wording import name_op, op_rows, subject, table, verb, where
from distobs.model.findings import Finding

KIND = Kind("rank_missing", "a rank is missing", Category.STOPPED, order=60)
NEVER_REPORTED = Cause(
    KIND, None, "Check that every node was launched, under distobs, with the same world size and master address."
)
NO_DUMP = Cause(
    KIND, None, "Look for its flight-recorder dump on its node, and read its log: a killed rank writes no dump."
)
WORLD_SIZE = Cause(
    KIND,
    "world_size",
    "Take the world size from the launcher (WORLD_SIZE), or launch as many ranks as the script asks for.",
)
DUPLICATE_RANK = Cause(
    KIND,
    "duplicate_rank",
    "Give init_process_group the launcher's RANK, not LOCAL_RANK or a constant, or no rank at all.",
)
# Nodes of one job can be seconds apart in starting their interpreters.
MISSING_SECONDS = 8.0
EXPLAINED_SECONDS = 4.0  # where what the ranks were told shows that nobody is on the way


class _Reason(NamedTuple):
    cause: Cause
    what: str  # follows "Rank 2 has never reported: "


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
    reason = _reason(view, missing)
    if reason:
        least = EXPLAINED_SECONDS
    if not critical and waited < (view.thresholds.stall_after or max(least, view.stall_seconds(view.pace))):
        return []
    evidence = table(op_rows(view, awaited))
    if view.from_dumps:
        cause = NO_DUMP
        what = "no flight-recorder dump from that time"
        evidence.append("It is not known whether a rank without a dump issued this operation.")
    elif reason:
        cause = reason.cause
        what = f"never reported: {reason.what}"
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


def _reason(view: View, missing: list[int]) -> _Reason | None:
    """What the waiting ranks were told, against what their launcher has started."""
    told = {state.rank: state.joining for state in view.living if state.joining}
    for rank, joining in told.items():
        misnamed = [launched for _, launched in joining.claimants if launched in missing]
        if len(joining.claimants) > 1:
            processes = " and ".join(str(pid) for pid, _ in joining.claimants)
            launched_as = f", one of them launched as rank {misnamed[0]}" if misnamed else ""
            return _Reason(DUPLICATE_RANK, f"processes {processes} claim rank {rank}{launched_as}")
        if misnamed:
            return _Reason(DUPLICATE_RANK, f"the process launched as rank {misnamed[0]} claims rank {rank}")
    for joining in told.values():
        # With more ranks than one launcher has started, the job is made of several launches on purpose.
        if (
            joining.launched
            and len(view.ranks) <= joining.launched < joining.world_size
            and missing[-1] >= joining.launched
        ):
            asking = [each for each in told if told[each].world_size == joining.world_size]
            who = "the script asks" if len(asking) == len(told) else verb(asking, "asks", "ask")
            return _Reason(WORLD_SIZE, f"{who} for {joining.world_size} ranks, and {joining.launched} were launched")
    return None


RULE = Rule(KIND, _find)
