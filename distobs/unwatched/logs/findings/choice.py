"""Which one finding explains an attempt: the order in which its clues are believed."""

from __future__ import annotations

from distobs.diagnosis.rules.stopped import rank_died
from distobs.diagnosis.wording import at, subject
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.unwatched.logs.clues import Blame, Clue, Topic
from distobs.unwatched.logs.findings import absences, deaths, mismatches, start_up
from distobs.unwatched.logs.findings.scene import OF_VICTIMS, STEPS_OF_A_LIVING_JOB, Scene, quoted
from distobs.unwatched.logs.findings.waits import LoggedWait, ranks_of, waits_of


def finding_of(scene: Scene) -> Finding | None:
    waits = waits_of(scene)
    finding = _explanation(scene, waits)
    if finding is None:
        return None
    finding.hosts = finding.hosts or scene.who.hosts_of(finding.ranks)
    if not finding.waiting_ranks and (victims := sorted(set(ranks_of(waits)).difference(finding.ranks))):
        finding.waiting_ranks = victims
        finding.evidence.append(f"The errors of {name_ranks(victims)} followed from this.")
    if not rank_died.KIND.matches(finding):
        finding.evidence += _earlier_errors(scene, finding.ranks)
    finding.evidence += deaths.misleading_root_cause(scene, finding)
    return finding


def _explanation(scene: Scene, waits: list[LoggedWait]) -> Finding | None:
    dead = deaths.own_deaths(scene)
    proven = [each for each in dead if each.is_proven]
    reported = scene.with_blame(Blame.MISMATCH)
    has_raised = bool(proven) and proven[0].ending.error is not None
    if has_raised and not (reported and reported[0].at.line < proven[0].clue.at.line):
        return _death(scene, proven, waits)
    if finding := mismatches.reported_mismatch(scene, waits) or start_up.failed_node(scene):
        return finding
    if proven and (proven[0].ranks or not scene.timeouts or proven[0].ending.out_of_memory):
        return _death(scene, proven, waits)
    if killed := deaths.memory_kill(scene):
        return _death(scene, killed, waits)
    if finding := mismatches.conflict(waits) or start_up.failed_rendezvous(scene):
        return finding
    if any(wait.has_timed_out for wait in waits) or scene.said(Topic.STUCK_WATCHDOG):
        return absences.stall(scene, waits)
    if cancellation(scene):
        return None
    if dead:
        return _death(scene, dead, waits)
    if scene.with_blame(*OF_VICTIMS):
        return absences.lost_peer(scene, waits)
    doubtful = deaths.doubtful_deaths(scene)
    return deaths.finding_for(scene, doubtful) if doubtful else None


def _death(scene: Scene, dead: list[deaths.Death], waits: list[LoggedWait]) -> Finding:
    finding = deaths.finding_for(scene, dead)
    if not finding.ranks and (suspects := absences.lone_silent_rank(scene, waits)):
        finding.ranks = suspects
        finding.evidence.append(f"{subject(suspects)} is the suspect: every other rank is a victim.")
    return finding


def cancellation(scene: Scene) -> str:
    """Why the job was asked to end, if it was before any rank had failed."""
    victims = scene.with_blame(*OF_VICTIMS)
    by_slurm = [each for each in scene.said(Topic.CANCELLED) if each.detail]
    requests: list[tuple[Clue, str]] = [(each, each.text) for each in (*by_slurm, *scene.said(Topic.CANCELLED))]
    requests += [(each, f"it was interrupted ({each.error.type})") for each in scene.with_blame(Blame.INTERRUPTED)]
    if all(map(scene.was_told_to_end, scene.exits)):
        requests += [(each, each.text) for each in scene.said(Topic.TORN_DOWN) if each.text]
        requests += [(each, f"its processes got {each.signal or 'a signal'}") for each in scene.exits if not victims]
    if not requests:
        return ""
    first = min(clue.at for clue, _ in requests)
    failures: list[Clue] = [each for each in scene.exits if not scene.was_told_to_end(each)]
    if not by_slurm:  # ranks that it signals at once can lose each other before it has printed why
        failures += victims
    return "" if any(each.at.file == first.file and each.at.line < first.line for each in failures) else requests[0][1]


def _earlier_errors(scene: Scene, ranks: list[int]) -> list[str]:
    """An error that a rank has caught, or that ended one of its threads, is a common reason for its absence."""
    culprits = set(ranks)
    caught = [each for each in (*scene.outlived, *scene.errors) if each.blame is Blame.OWN]
    caught = [each for each in caught if each.at.line not in scene.confirmed]
    recent = [
        each
        for each in caught
        if each.rank in culprits or (each.rank is None and scene.progress_after(each) < STEPS_OF_A_LIVING_JOB)
    ]
    return [
        f"Before that, {'a process' if each.rank is None else subject([each.rank]).lower()} logged "
        f"{quoted(f'{each.error.type}: {each.error.message}', 200).rstrip('.')} ({at(each.error.frames)})."
        for each in sorted(recent, key=lambda each: each.at.line)[-1:]
    ]
