"""The verdict on all the logs, with what they cannot show."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from distobs.model.findings import WARNING, Diagnosis, Finding
from distobs.model.masking.secrets import mask_text
from distobs.model.text import first_few, plural, printable
from distobs.unwatched.logs import attempts
from distobs.unwatched.logs.clues import MAX_CLUE_BYTES, Clue, ClueStore, Printed, Topic
from distobs.unwatched.logs.files import STANDARD_INPUT
from distobs.unwatched.logs.findings.absences import world_size_of
from distobs.unwatched.logs.findings.choice import cancellation, finding_of
from distobs.unwatched.logs.findings.ras_reports import ras_finding
from distobs.unwatched.logs.findings.scene import Scene, quoted
from distobs.unwatched.logs.findings.waits import ranks_of, waits_of
from distobs.unwatched.logs.formats.ras import RasReport
from distobs.unwatched.logs.identities import Identities
from distobs.unwatched.logs.reading import LogCourse


@dataclass
class LogVerdict:
    diagnosis: Diagnosis
    source: str
    heading: str
    remark: str  # stands in the place of findings
    notes: list[str]
    is_of_a_job: bool  # something in the logs is a training job's


def judge(store: ClueStore, courses: list[LogCourse], reports: list[RasReport], targets: Sequence[str]) -> LogVerdict:
    by_attempt = attempts.split(store.in_order(), courses)

    def scene_of(clues: list[Clue]) -> Scene:
        return Scene(clues, Identities(store, clues, [each.log for each in courses]), courses, store)

    scene = scene_of(by_attempt[-1])
    finding = finding_of(scene)
    from_ras = ras_finding(reports)
    cancelled = "" if finding else cancellation(scene)
    state = _state(finding, cancelled, courses)
    notes = list(_limits(store, scene, finding))
    if from_ras and (finding is None or _narrows(from_ras, finding)):
        finding = replace(from_ras, severity=finding.severity) if finding else from_ras
    if len(by_attempt) > 1:
        earlier = finding_of(scene_of(by_attempt[0])) or finding_of(scene_of(by_attempt[-2]))
        notes.insert(0, _restarts(len(by_attempt) - 1, earlier if finding else None))
        if earlier and not finding:
            finding = replace(earlier, severity=WARNING, lost_share=0.0)
            finding.evidence.append("The job was started again after this, and went on.")
    waits = waits_of(scene)
    named = (*finding.ranks, *finding.waiting_ranks) if finding else ()
    world_size = max(world_size_of(scene, waits), max(named, default=-1) + 1, *(each.gpus for each in reports))
    is_doubtful = any(_is_doubtful(scene, each) for each in courses) or any(not each.is_whole for each in reports[-1:])
    is_doubtful |= not cancelled and bool(scene.errors or scene.exits or scene.statuses)
    diagnosis = Diagnosis(
        run_id=_clean("stdin" if targets[0] == STANDARD_INPUT else os.path.basename(os.path.abspath(targets[0]))),
        world_size=world_size,
        status=finding.severity if finding else "unknown" if is_doubtful else "healthy",
        findings=[_cleaned(finding)] if finding else [],
        state=state,
        attempt=max(len(by_attempt) - 1, *(each.log.attempt or 0 for each in courses)),
    )
    if state == "failed" and not reports:
        diagnosis.unseen_ranks = sorted(set(range(world_size)).difference(scene.who.present, named, ranks_of(waits)))
    source = _clean(_source(targets, courses))
    is_stated = scene.who.is_world_size_stated or any(each.gpus for each in reports)
    size = f", {'' if is_stated else 'at least '}{plural(world_size, 'rank')}" if world_size else ""
    return LogVerdict(
        diagnosis,
        f"from {source}",
        f"From {source}{size}{'' if state == 'recorded' else f', {state}'}",
        "" if finding else _clean(_remark(diagnosis, cancelled)),
        list(map(_clean, [*notes, *_why_no_finding(scene, diagnosis, reports)])),
        is_of_a_job=bool(finding or cancelled or world_size or any(each.last_progress for each in courses)),
    )


def _state(finding: Finding | None, cancelled: str, courses: list[LogCourse]) -> str:
    if finding:
        return "failed"
    if cancelled:
        return "cancelled"
    return "finished" if any(each.finished_at for each in courses) else "recorded"


def _source(targets: Sequence[str], courses: list[LogCourse]) -> str:
    if len(targets) == 1 and os.path.isdir(targets[0]):
        return f"{courses[0].log.name if len(courses) == 1 else plural(len(courses), 'log')} in {targets[0]}"
    return first_few([each.log.name for each in courses], 3)


def _narrows(from_ras: Finding, finding: Finding) -> bool:
    """A RAS report can tell which of the log's suspects it was. It cannot overrule a known cause."""
    is_among = not finding.ranks or set(from_ras.ranks) < set(finding.ranks)
    return finding.cause is None and bool(from_ras.ranks) and is_among


def _is_doubtful(scene: Scene, course: LogCourse) -> bool:
    has_lost_store = any(scene.progress_after(each) == 0 for each in scene.said(Topic.STORE_LOST)[-1:])
    return bool(course.problem) or (has_lost_store and not any(each.finished_at for each in scene.courses))


def _restarts(count: int, earlier: Finding | None) -> str:
    restarts = f"The job was started again {'once' if count == 1 else f'{count} times'}."
    return f"{restarts} This is its last attempt; in an earlier one: {earlier.summary}" if earlier else restarts


def _remark(diagnosis: Diagnosis, cancelled: str) -> str:
    if cancelled:
        return f"The job was cancelled: {cancelled}. The log shows no failure before that."
    return "The log shows no failure." if diagnosis.status == "healthy" else "There is no verdict."


def _limits(store: ClueStore, scene: Scene, finding: Finding | None) -> Iterator[str]:
    damaged = [each for each in scene.courses if each.problem]
    for course in damaged[:3]:
        yield f"{course.log.name} could not be read to its end: {course.problem}."
    if len(damaged) > 3:
        yield f"Nor could {plural(len(damaged) - 3, 'more file')}."
    if store.overflowed:
        yield f"The errors fill more than {MAX_CLUE_BYTES >> 20} MiB, so only the first and the last ones were kept."
    if finding and store.is_deduplicated:
        yield "Ray has merged lines that several workers printed, so a rank may only seem silent: set RAY_DEDUP_LOGS=0."
    if finding and finding.ranks and scene.who.has_taken_local_ranks:
        yield "The log has only local ranks. They are the global ones if this is the job's first or only node."


def _why_no_finding(scene: Scene, diagnosis: Diagnosis, reports: list[RasReport]) -> Iterator[str]:
    if diagnosis.findings:
        return
    if caught := [each for each in scene.outlived if each.printed is not Printed.BARE]:
        last = max(caught, key=lambda each: each.at.line).error
        yield f"The job went on after the errors that it logged, such as {quoted(f'{last.type}: {last.message}', 120)}"
    if diagnosis.status == "unknown" and scene.said(Topic.STORE_LOST):
        yield "Its ranks have lost the job's store, as they do when rank 0's node ends. That node's log may say why."
    elif diagnosis.status == "unknown" and (scene.errors or scene.exits or scene.statuses):
        yield "It has traces of a failure, and too few to tell of which: give the whole log, of every node."
    if reports and not reports[-1].is_whole:
        yield "The RAS report is cut short."
    elif len(reports) > 1:
        yield "In the last RAS report, no rank stands still behind the others."
    if diagnosis.state != "finished" and not reports:
        for course in [each for each in scene.courses if each.last_progress][-1:]:
            yield f"The last sign of training: {quoted(course.last_progress, 120)}"
        yield "A log does not show a hang before it times out, nor a kill of the whole job, nor wrong results."


def _clean(text: str) -> str:
    return printable(mask_text(text))


def _cleaned(finding: Finding) -> Finding:
    places = [
        replace(each, file=_clean(each.file), function=_clean(each.function), text=_clean(each.text))
        for each in finding.where
    ]
    return replace(
        finding,
        summary=_clean(finding.summary),
        evidence=list(map(_clean, finding.evidence)),
        hosts=list(map(_clean, finding.hosts)),
        where=places,
    )
