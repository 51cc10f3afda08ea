"""/collectives: the ranks' recent operations side by side, with the diagnosis's first divergence marked."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from distobs.aggregator.watch.loop import lasting
from distobs.diagnosis import diagnose, job_state
from distobs.diagnosis.analysis.divergence import first_divergence
from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category
from distobs.diagnosis.rules import kind_of
from distobs.diagnosis.rules.running import non_finite
from distobs.diagnosis.rules.stopped import collective_mismatch
from distobs.diagnosis.rules.stopped.group_creation import GROUP_CREATION
from distobs.diagnosis.triage.suspicion import suspicion
from distobs.diagnosis.wording import step_of
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Snapshot
from distobs.model.text import plural
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.views.lanes import Lane, find_lanes, line_up

MAX_GROUPS = 8
MAX_PAIRS = 12


async def collectives(request: PageRequest) -> PageResult:
    job = request.job
    # Whichever ranks are shown, who is the odd one can be told only from all of them.
    snapshot = await job.detailed_snapshot(request.timeout, with_stacks=suspicion(job.snapshot()).needs_stacks)
    snapshot.proven = lasting(job.verdict.findings)
    data = await asyncio.to_thread(compare, snapshot, request.ranks)
    checked = {rank: _failure(snapshot, rank) for rank in request.ranks}
    failures = {rank: failure for rank, failure in checked.items() if failure}
    return PageResult("collectives.html", data, request.ranks, failures, {"mismatch": collective_mismatch.KIND})


def _failure(snapshot: Snapshot, rank: int) -> Answer | None:
    if rank not in snapshot.ranks:
        return Answer.failure("missing", "it does not report to this agent")
    if not View(snapshot).sees(rank):
        return Answer.failure("absent", "the recording of collectives is turned off")
    return None if rank in snapshot.details else Answer.failure("unreachable", "its node gave no answer")


def compare(snapshot: Snapshot, ranks: list[int]) -> dict[str, object]:
    """The page's data: a table for each group or pair that these ranks are in, the most urgent first."""
    view = View(snapshot)
    graph = WaitGraph(view)
    lanes = find_lanes(view)
    finding = _mark(view, graph, lanes)
    culprits = set(finding.ranks) if finding else set()
    asked = set(ranks)

    def urgency(lane: Lane) -> tuple[object, ...]:
        share_of_culprits = len(culprits.intersection(lane.channels)) / len(lane.channels)
        return not lane.diverges, lane.mark is None, -share_of_culprits

    distinct = {id(lane): lane for lane in lanes.values()}.values()
    listed = sorted(
        (lane for lane in distinct if not asked.isdisjoint(lane.channels)),
        key=lambda lane: (urgency(lane), -len(lane.channels)),
    )
    groups = [lane for lane in listed if lane.kind == "collective" or (lane.kind == "create" and lane.mark)]
    pairs = [lane for lane in listed if lane.kind == "pair"]
    tables = []
    for lane in sorted(groups[:MAX_GROUPS] + pairs[:MAX_PAIRS], key=urgency):
        # One rank, or one end of a pair, has nothing to be lined up with.
        members = [rank for rank in lane.channels if rank in asked or len(asked) == 1 or lane.kind == "pair"]
        tables.append(line_up(view, graph, lane, members, culprits))
    involved = asked.union(*(lane.channels for lane in listed))
    return {
        "summary": finding.summary if finding else _all_clear(view, involved, len(groups), len(pairs)),
        "finding": finding,
        "divergence": next(({"group": lane.group, "seq": lane.mark} for lane in distinct if lane.diverges), None),
        "tables": tables,
        "more_groups": len(groups[MAX_GROUPS:]),
        "more_pairs": len(pairs[MAX_PAIRS:]),
    }


def _mark(view: View, graph: WaitGraph, lanes: dict[tuple[int, str], Lane]) -> Finding | None:
    """Marks the lanes, and gives the finding that the marks show.

    Nothing is marked without a finding, so a rank that merely lags is never shown as a fault.
    """

    def mark(operations: Iterable[Issued], diverges: bool) -> None:
        for issued in operations:
            lane = lanes.get((issued.rank, issued.call.channel))
            if lane and (diverges or not lane.diverges):
                lane.mark = min(lane.mark or issued.op.seq, issued.op.seq)
                lane.diverges = diverges

    findings = diagnose(view.snapshot).findings
    finding = next((each for each in findings if kind_of(each).category is Category.STOPPED), None)
    # A NaN that made the ranks branch apart is reported in place of the mismatch.
    cause = finding or next((each for each in findings if non_finite.KIND.matches(each)), None)
    divergence = first_divergence(view, graph) if cause else None
    if cause and divergence and _is_about(cause, divergence.culprits, divergence.reference):
        finding = cause
        mark(divergence.ops.values(), diverges=True)
    if finding and finding not in view.snapshot.proven:
        mark((wait.issued for wait in graph.waits.values()), diverges=False)
    return finding


def _is_about(finding: Finding, culprits: list[int], reference: Issued) -> bool:
    """Whether the finding is about this divergence.

    Once the operations of a proven mismatch have left the record, a later difference is only its effect.
    """
    if non_finite.KIND.matches(finding):
        return True
    same = (finding.ranks, finding.step) == (culprits, step_of(reference))
    return collective_mismatch.KIND.matches(finding) and not GROUP_CREATION.matches(finding) and same


def _all_clear(view: View, ranks: set[int], groups: int, pairs: int) -> str:
    unseen = [rank for rank in ranks if not view.sees(rank) or rank not in view.snapshot.details]
    but = f", but nothing is known of {name_ranks(unseen)}" if unseen else ""
    if not groups + pairs:
        if unseen and len(unseen) == len(ranks):
            return f"Nothing is known of the operations of {name_ranks(unseen)}."
        return f"No operation has been recorded{but}."
    if job_state(view.snapshot) == "cancelled":
        return "The job was cancelled, so its last operations are shown but not judged."
    counted = " and ".join(plural(count, noun) for count, noun in ((groups, "group"), (pairs, "pair")) if count)
    return f"No divergence in the recent operations of {counted}{but}."


_MENU = MenuEntry(Heading.CAUSE, "Collectives", "where the ranks' operations part")
ROUTES = [Page("/collectives", "Collectives", collectives, Level.READ, _MENU, most_ranks=None)]
