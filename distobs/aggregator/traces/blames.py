"""What the findings say of a step's ranks: who is a culprit, and who only waits."""

from __future__ import annotations

import statistics

from distobs.aggregator.job import Job
from distobs.diagnosis.rule import Category
from distobs.diagnosis.rules import kind_of
from distobs.model.findings import Finding, Place
from distobs.model.spans import StepBlame

AROUND_A_FINDING = 2


def stops_the_job(finding: Finding) -> bool:
    return finding.costs_everything and kind_of(finding).category is Category.STOPPED


def culprits(job: Job, finding: Finding) -> list[int]:
    """A finding about the whole job names all of its ranks, and sets none apart."""
    return finding.ranks if len(finding.ranks) < job.roster.world_size else []


def blame(job: Job, finding: Finding, ranks: list[int]) -> StepBlame:
    """For these ranks only, so that its size does not grow with the job."""
    asked = set(ranks)
    stops = stops_the_job(finding)
    first = finding.step or 0
    if first and kind_of(finding).category is Category.TREND:  # its step is the latest of those that show it
        paces = [state.step_seconds for member in job.roster.members[:1] for state in member.states]
        pace = statistics.median(list(filter(None, paces)) or [0.0])
        first = max(1, first - max(AROUND_A_FINDING, int(min(first, finding.seconds / pace)) if pace > 0 else 0))
    named = [rank for rank in culprits(job, finding) if rank in asked]
    waiting = [rank for rank in finding.waiting_ranks if rank in asked]
    where = [Place(each.rank, each.file, each.line, each.function) for each in finding.where if each.rank in named]
    return StepBlame(finding.kind, first, stops, named, waiting, where)


def blames(job: Job, ranks: list[int]) -> list[StepBlame]:
    """The gravest first."""
    made = (blame(job, finding, ranks) for finding in job.verdict.findings)
    return [each for each in made if (each.culprits or each.waiting) and (each.stops or each.first_step)]
