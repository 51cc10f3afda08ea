"""The finding of a RAS report: ranks that are dead, have failed, do not answer, or are behind the others."""

from __future__ import annotations

from distobs.diagnosis.rule import Cause
from distobs.diagnosis.rules.stopped import activities, collective_mismatch, rank_died
from distobs.diagnosis.wording import subject, table, verb
from distobs.model.findings import Finding
from distobs.model.text import plural, sentence
from distobs.unwatched.logs.formats.ras import Communicator, RasCohort, RasMember, RasReport

_OWN_ERRORS = ("cuda", "invalid")
_TWICE = "A running job's counts differ for moments too. If a second report has the same ones, it is a hang."
_LOOK = "Look at the stack of such a process (distobs doctor --pid PID, on its node), and at its log."


def ras_finding(reports: list[RasReport]) -> Finding | None:
    if not reports:
        return None
    report = reports[-1]
    communicators = list(report.communicators.values())
    if report.dead:
        what = ("is dead: NCCL's RAS cannot reach it", "are dead: NCCL's RAS cannot reach them")
        return _finding(rank_died.UNKNOWN, report, None, report.dead, what, critical=True)
    for each in communicators:
        for error, cohort in each.errors.items():
            if cohort.members and any(word in error.lower() for word in _OWN_ERRORS):
                what = (f"failed with NCCL's error '{error}'",) * 2
                return _finding(rank_died.NCCL_ERROR, report, each, cohort.members, what, critical=True)
    earlier = reports[0] if len(reports) > 1 else RasReport()
    unanswered = ("does not answer NCCL's RAS", "do not answer NCCL's RAS")
    if report.silent:
        return _finding(
            activities.NOT_ARRIVED, report, None, report.silent, unanswered, report.silent == earlier.silent
        )
    for each in communicators:
        if each.missing:
            return _finding(activities.NOT_ARRIVED, report, each, each.missing, unanswered, critical=False)
    lagging = [(name, each) for name, each in report.communicators.items() if _unequal_ops(each)]
    lagging = [(name, each) for name, each in lagging if not _has_moved(earlier.communicators.get(name), each)]
    if lagging:
        name, each = max(lagging, key=lambda pair: pair[1].size)
        return _lag(report, each, is_hang=name in earlier.communicators, others=len(lagging) - 1)
    return _other_trouble(report)


def _unequal_ops(communicator: Communicator) -> list[str]:
    return [op for op, by_count in communicator.counts.items() if len(by_count) > 1]


def _has_moved(earlier: Communicator | None, now: Communicator) -> bool:
    return earlier is not None and any(
        earlier.counts.get(op, {}).keys() != now.counts[op].keys() for op in _unequal_ops(now)
    )


def _usual(by_count: dict[int, RasCohort]) -> int:
    return max(by_count, key=lambda count: (by_count[count].size, count))


def _ahead(by_count: dict[int, RasCohort]) -> list[RasMember]:
    usual = _usual(by_count)
    return [member for count, cohort in by_count.items() if count > usual for member in cohort.members]


def _lag(report: RasReport, communicator: Communicator, is_hang: bool, others: int) -> Finding:
    ops = _unequal_ops(communicator)
    by_count = communicator.counts[ops[0]]
    usual = _usual(by_count)
    if min(by_count) < usual and 2 * by_count[usual].size <= sum(cohort.size for cohort in by_count.values()):
        # Hosts run ahead of their GPUs, each as far as its next sync. Only the last is known not to wait for another.
        usual = sorted(by_count)[1]
    behind = [member for count, cohort in by_count.items() if count < usual for member in cohort.members]
    ahead = _ahead(by_count)
    is_swapped = any(not set(behind).isdisjoint(_ahead(communicator.counts[op])) for op in ops[1:8])
    cause: Cause = collective_mismatch.UNKNOWN
    if is_swapped:
        what = ("has launched other operations than its peers", "have launched other operations than their peers")
    elif min(by_count) < usual:
        cause = activities.NOT_ARRIVED
        what = (
            f"has not launched {ops[0]} #{usual}, as the others have",
            f"have not launched {ops[0]} #{usual}, as the others have",
        )
    else:
        what = (
            f"has launched more {ops[0]} operations than its peers",
            f"have launched more {ops[0]} operations than their peers",
        )
    finding = _finding(cause, report, communicator, behind if min(by_count) < usual else ahead, what, is_hang)
    finding.evidence += table(
        (plural(cohort.size, "rank"), f"launched {count} {op}")
        for op in ops
        for count, cohort in sorted(communicator.counts[op].items())
    )
    if min(by_count) == usual:
        finding.evidence.append("It looks the same if all the others are late, and the report does not list those.")
    finding.evidence.append("The report before it had the same counts." if is_hang else _TWICE)
    if others:
        finding.evidence.append(f"Counts differ in {plural(others, 'more communicator')}, which may follow from this.")
    return finding


def _other_trouble(report: RasReport) -> Finding | None:
    for each in report.communicators.values():
        for error, cohort in each.errors.items():
            finding = _finding(rank_died.UNKNOWN, report, each, [], ("", ""), critical=True)
            finding.summary = f"{sentence(plural(cohort.size, 'rank'))} reported NCCL's error '{error}'."
            finding.evidence = ["A peer or the network may have caused it, and the report does not show which."]
            return finding
        if len(each.states) > 1:
            state, cohort = min(each.states.items(), key=lambda pair: pair[1].size)
            what = (f"has the status {state}, unlike its peers", f"have the status {state}, unlike their peers")
            return _finding(activities.NOT_ARRIVED, report, each, cohort.members, what, critical=False)
    return None


def _finding(
    cause: Cause,
    report: RasReport,
    communicator: Communicator | None,
    members: list[RasMember],
    what: tuple[str, str],  # of one, and of several
    critical: bool,
) -> Finding:
    known = _global_ranks(report)
    is_world = communicator is not None and communicator.size in (report.gpus, 0)
    numbers = [each.rank if is_world else known.get((each.host, each.pid)) for each in members]
    ranks = sorted({number for number in numbers if number is not None})
    evidence = table(
        ("" if number is None else f"rank {number}", f"process {each.pid} on {each.host}")
        for number, each in zip(numbers, members, strict=True)
        if each.host
    )
    if ranks:
        summary = f"{subject(ranks, *what)}."
    elif members:
        summary = (
            f"{sentence(plural(len(members), 'process', 'processes'))} {what[0] if len(members) == 1 else what[1]}."
        )
        within = [each.rank for each in members if each.rank is not None]
        evidence.append(
            f"The report gives no global rank: {verb(within, 'is', 'are')} counted within a communicator."
            if within
            else "The report gives no rank for a process."
        )
    else:
        summary = f"Some ranks {what[1]}."
        evidence.append("The report does not list them; `ncclras -v` lists more.")
    finding = cause.finding(
        critical=critical, ranks=ranks, summary=summary, evidence=[each.strip() for each in evidence]
    )
    finding.hosts = list(dict.fromkeys(each.host for each in members if each.host))
    finding.advice = _LOOK if cause is activities.NOT_ARRIVED else finding.advice
    return finding


def _global_ranks(report: RasReport) -> dict[tuple[str, int | None], int | None]:
    """By host and pid. They are those of a communicator that spans the job."""
    ranks = {}
    for each in report.communicators.values():
        if each.size == report.gpus:
            cohorts = [cohort for by_count in each.counts.values() for cohort in by_count.values()]
            for member in (*each.missing, *(member for cohort in cohorts for member in cohort.members)):
                ranks[member.host, member.pid] = member.rank
    return ranks
