"""rank_died: the first process that failed of its own accord."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from distobs.diagnosis.analysis.device_errors import is_own_trouble
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rules.stopped import rank_died
from distobs.diagnosis.wording import at, subject, where
from distobs.model.findings import MAX_WHERE, NO_RANK, WARNING, Finding
from distobs.model.masking.secrets import mask_text
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Ending, Error, RankState, Snapshot
from distobs.model.text import sentence
from distobs.unwatched.logs.clues import Clue, Printed, ProcessExit, Raised, Role, Topic
from distobs.unwatched.logs.findings.scene import VICTIM_ROLES, Scene, quoted
from distobs.unwatched.logs.formats.errors import CUT_OFF, NO_MEMORY
from distobs.unwatched.logs.formats.exits import TORCHRUN, TORCHRUN_SUMMARY
from distobs.unwatched.logs.formats.slurm import SRUN

MAX_OTHERS = 3
_WORKER_KILLED = re.compile(r"DataLoader worker .*(?:killed by signal: Killed|exited unexpectedly)")
_LOST_CONNECTION = ("BrokenPipeError", "ConnectionResetError", "EOFError")


@dataclass
class Death:
    clue: Clue
    ending: Ending
    ranks: list[int]  # none if the log does not say; several if it is one of them, or all of them
    is_one_of: bool = False
    is_proven: bool = True
    evidence: list[str] = field(default_factory=list)

    @property
    def manner(self) -> Hashable:
        error = self.ending.error
        if error is None:
            return (self.ending.signal, self.ending.code, self.ending.out_of_memory)
        is_of_a_kind = NO_MEMORY.search(str(error)) or is_own_trouble(str(error))
        return (error.type, error.message[:24] if is_of_a_kind else [each.line for each in error.frames] or str(error))


def own_deaths(scene: Scene) -> list[Death]:
    """The earliest first. Those that are not proven are errors that something may have caught."""
    victim_since: dict[int | None, int] = {}
    for each in sorted([*scene.timeouts, *scene.with_role(*VICTIM_ROLES, Role.INTERRUPTED)], key=_line):
        victim_since.setdefault(each.rank, each.at.line)
    victim_since.pop(None, None)
    explained = {each.rank for each in (*scene.errors, *scene.timeouts, *scene.statuses)} - {None}
    explained |= {each.rank for each in scene.said(Topic.STUCK_WATCHDOG)} - {None}
    exits = [each for each in scene.exits if not scene.was_told_to_end(each)]
    unexplained = [each for each in exits if each.rank not in explained]
    with_status = [each for each in unexplained if each.code]
    aborted = [each for each in unexplained if each.signal == "SIGABRT"]
    own = [each for each in scene.with_role(Role.OWN) if each.at.line < victim_since.get(each.rank, each.at.line + 1)]
    deaths = [_raised(scene, each, aborted if each.is_native else with_status) for each in own]
    unnamed = [
        each for each in scene.errors if each.rank is None and not each.of_launcher and each.role is not Role.ECHO
    ]
    has_victims = bool(scene.timeouts or scene.with_role(*VICTIM_ROLES) or scene.said(Topic.STUCK_WATCHDOG))
    for ended in exits:
        if ended.code or ended.signal == "SIGABRT":
            has_text = any(each.is_native == (ended.code is None) for each in unnamed[:100])
            has_text |= ended.code is None and any(each.rank is None for each in scene.timeouts[:100])
            if ended.rank in explained or has_text or (ended.rank is None and (has_victims or own)):
                continue
        elif ended.rank in victim_since and not (ended.out_of_memory and ended.rank is None):
            continue
        deaths.append(_ended(scene, ended))
    deaths += _crashes_that_nobody_reported(scene, has_victims)
    is_timed = all(each.clue.at.time for each in deaths)
    is_killed = any(each.ending.error is None and each.ending.code is None for each in deaths)

    def order(death: Death) -> tuple[bool, bool, bool, str, bool, int]:
        error = death.ending.error
        may_follow = error is not None and is_killed and error.type in _LOST_CONNECTION
        is_later = isinstance(death.clue, ProcessExit) and not death.clue.is_first
        is_old = scene.progress_after(death.clue) >= 3
        time = death.clue.at.time if is_timed else ""
        return (not death.is_proven, may_follow or _is_vague(death), is_old, time, is_later, death.clue.at.line)

    return sorted(deaths, key=order)


def _is_vague(death: Death) -> bool:
    """An exit status, or the end of a launcher, says less than anything that a rank has printed."""
    ending = death.ending
    return ending.error is None and (ending.code is not None or not (death.ranks or ending.out_of_memory))


def _line(clue: Clue) -> int:
    return clue.at.line


def _raised(scene: Scene, raised: Raised, candidates: list[ProcessExit]) -> Death:
    """`candidates` have ended as such an error ends a process, and nothing else says why."""
    error = _masked(raised.error)
    text = f"{error.type}: {error.message}"
    lacks_memory = bool(NO_MEMORY.search(text) or (_WORKER_KILLED.search(text) and scene.said(Topic.OOM_KILL)))
    ending = Ending(error=error, out_of_memory=lacks_memory)
    death = Death(raised, ending, [] if raised.rank is None else [raised.rank])
    # A CUDA error sticks to its process, whoever catches it.
    is_sticky = is_own_trouble(text) and not lacks_memory
    is_hooked = raised.printed is Printed.BARE and raised.speaker.rank is not None and not raised.is_excused
    death.is_proven = scene.is_fatal(raised) or is_sticky or is_hooked or raised.of_launcher
    if raised.rank is None and not raised.of_launcher:
        _name_by_exits(scene, death, raised, candidates)
    return death


def _name_by_exits(scene: Scene, death: Death, raised: Raised, candidates: list[ProcessExit]) -> None:
    """An error with no prefix is of a process that its launcher reports as failed."""
    node = raised.speaker.node
    nearby = [each for each in candidates if each.speaker.node == node] or candidates
    ranks = {each.rank for each in nearby if each.rank is not None}
    neighbours = {each.rank for each in scene.exits if each.speaker.node == node and each.rank is not None}
    if ranks and raised.times >= len(neighbours) > len(ranks):  # the others were signalled on their way out
        ranks = neighbours
    death.ranks = sorted(ranks)
    has_others = any(each.rank is None and each.role in VICTIM_ROLES for each in scene.errors[:1000])
    death.is_one_of = len(ranks) > raised.times and has_others


def _masked(error: Error) -> Error:
    return replace(error, message=mask_text(error.message), causes=tuple(map(mask_text, error.causes)))


def _ended(scene: Scene, ended: ProcessExit) -> Death:
    ending = Ending(code=ended.code, signal=ended.signal, out_of_memory=ended.out_of_memory)
    death = Death(ended, ending, [] if ended.rank is None else [ended.rank])
    host = scene.host_of(ended).partition(".")[0]
    if ended.signal == "SIGKILL" or (ended.signal is None and ended.code is None):
        for kill in scene.said(Topic.OOM_KILL)[:100]:
            is_elsewhere = host and scene.host_of(kill).partition(".")[0] not in ("", host)
            ending.out_of_memory |= not is_elsewhere
    crashes = [each for each in scene.stacks[:1000] if each.signal and each.signal == ended.signal]
    own = [each for each in crashes if each.rank == ended.rank] or [each for each in crashes if each.rank is None]
    if own:
        ending.exit_frames = own[0].frames
    if ended.signal == "SIGKILL" and not ending.out_of_memory:
        death.evidence.append("The log does not say who sent it. Most often that is the kernel, for lack of memory.")
    elif ended.code:
        death.evidence.append("The log has no traceback of it: it called exit, or its stderr went elsewhere.")
    elif ended.signal and not own and ended.signal not in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"):
        death.evidence.append("The log has no stack of it. With PYTHONFAULTHANDLER=1, a crash prints its line.")
    return death


def _crashes_that_nobody_reported(scene: Scene, has_victims: bool) -> list[Death]:
    reported = {each.signal for each in scene.exits}
    if has_victims or any(each.is_native for each in scene.errors):
        reported.add("SIGABRT")
    return [
        Death(each, Ending(signal=each.signal, exit_frames=each.frames), [] if each.rank is None else [each.rank])
        for each in scene.stacks
        if each.signal and each.signal not in reported
    ]


def doubtful_deaths(scene: Scene) -> list[Death]:
    """What is left to report if nothing else explains the job's end."""
    deaths = []
    for raised in scene.with_role(Role.CUT_OFF) + scene.with_role(Role.ECHO):
        if raised.error.type != "ChildFailedError":
            ranks = [] if raised.rank is None else [raised.rank]
            deaths.append(Death(raised, Ending(error=_masked(raised.error)), ranks, is_proven=scene.is_fatal(raised)))
    if deaths and deaths[0].ending.error and deaths[0].ending.error.type == CUT_OFF:
        return deaths
    return [_ended(scene, each) for each in scene.exits if not scene.was_told_to_end(each)][:1000] + deaths


def memory_kill(scene: Scene) -> list[Death]:
    """The scheduler or the kernel has killed some process, and no launcher says which."""
    kills = [each for each in scene.said(Topic.OOM_KILL) if scene.progress_after(each) < 3]
    kills = [each for each in kills if scene.courses[each.at.file].finished_at == 0]
    return [Death(each, Ending(out_of_memory=True), [] if each.rank is None else [each.rank]) for each in kills[:1]]


def finding_for(scene: Scene, deaths: list[Death]) -> Finding:
    """For the first of them, and those that ended in the same way."""
    first = deaths[0]
    manner = first.manner
    alike = [each for each in deaths if each.is_proven == first.is_proven and each.manner == manner]
    first = next((each for each in alike if each.ranks), first)
    ranks = sorted({rank for each in alike for rank in each.ranks})
    shown = first.ranks[0] if first.ranks and not first.is_one_of else NO_RANK
    numbers = [shown] if shown == NO_RANK else [shown, *(rank for rank in ranks if rank != shown)]
    states = [RankState(rank, ending=first.ending) for rank in numbers]
    snapshot = Snapshot("", len(states), ranks={state.rank: state for state in states})
    finding = rank_died.death(View(snapshot), states)
    finding.ranks = ranks
    finding.summary = _who(scene, first, ranks) + finding.summary.removeprefix(subject(numbers))
    if not ranks:
        finding.hosts = list(dict.fromkeys(filter(None, (scene.host_of(each.clue) for each in alike))))
    if isinstance(first.clue, Raised):
        _add_chain(finding, first.clue, shown)
    finding.evidence += [*first.evidence, *_corroboration(scene, first, finding)]
    others = [each for each in deaths if each.is_proven and each.ranks and set(each.ranks).isdisjoint(ranks)]
    finding.evidence += [_also(scene, each, first) for each in others[:MAX_OTHERS]]
    if not first.is_proven and not scene.with_role(*VICTIM_ROLES):
        finding.severity = WARNING
        finding.evidence.append("The log shows no training after this error, nor that it ended the process.")
    return finding


def _who(scene: Scene, death: Death, ranks: list[int]) -> str:
    if ranks:
        return f"One of {name_ranks(ranks)}" if death.is_one_of else subject(ranks)
    clue = death.clue
    if isinstance(clue, Raised) and clue.of_launcher:
        name = "The launcher"
    elif clue.speaker.local_rank is not None:
        name = f"Local rank {clue.speaker.local_rank}"
    elif isinstance(clue, ProcessExit) and clue.told_by == SRUN:
        name = f"Slurm's task {clue.speaker.task}"
    else:
        name = "A process" if clue.speaker.pid is None else f"Process {clue.speaker.pid}"
    host = scene.host_of(clue)
    return f"{name} on {host}" if host else name


def _add_chain(finding: Finding, raised: Raised, rank: int) -> None:
    if raised.origin:
        finding.evidence.append(f"It was raised in {quoted(raised.origin)}.")
    finding.evidence += [f"It began as {quoted(cause)}" for cause in raised.error.causes[:1]]
    if raised.led_to:
        last = quoted(str(_masked(raised.led_to)), 200).rstrip(".")
        finding.summary = f"{finding.summary.rstrip('.')}, which led to {last}."
        later = [place for place in where((rank, raised.led_to.frames)) if place not in finding.where]
        finding.where = [*finding.where[: MAX_WHERE - len(later[:3])], *later[:3]]


def _corroboration(scene: Scene, death: Death, finding: Finding) -> list[str]:
    lines = []
    if rank_died.OUT_OF_MEMORY.matches(finding):
        lines += [f"The log says: {quoted(each.text)}" for each in scene.said(Topic.OOM_KILL)[:1]]
    if rank_died.DEVICE_ERROR.matches(finding):
        lines += [f"The log also says: {quoted(each.text)}" for each in scene.said(Topic.DEVICE_DETAIL)[:2]]
    if not finding.ranks and not (isinstance(death.clue, Raised) and death.clue.of_launcher):
        lines.append("The log does not say which rank that is.")
    elif death.is_one_of:
        lines.append("Its traceback has no prefix, and each of these ranks has exited with an error.")
    if len(scene.courses) > 1:
        lines.append(f"This is in {scene.file_of(death.clue)}.")
    return lines


def _also(scene: Scene, death: Death, first: Death) -> str:
    ending = death.ending
    if ending.error:
        how = f"{quoted(str(ending.error), 160).rstrip('.')} ({at(ending.error.frames)})"
    else:
        how = "lack of memory" if ending.out_of_memory else ending.signal or f"status {ending.code}"
    is_ordered = death.clue.at.file == first.clue.at.file or (death.clue.at.time and first.clue.at.time)
    doubt = "" if is_ordered else f" That is in {scene.file_of(death.clue)}, and the logs do not show which came first."
    return f"{sentence(name_ranks(death.ranks))} also failed, with {how}.{doubt}"


def misleading_root_cause(scene: Scene, finding: Finding) -> list[str]:
    named = {each.rank for each in scene.exits if each.told_by == TORCHRUN_SUMMARY and each.is_first}
    ranks = sorted(rank for rank in named if rank is not None)
    named |= {each.rank for each in scene.exits if each.told_by == TORCHRUN}  # of earlier attempts
    if not ranks or not finding.ranks or not named.isdisjoint(finding.ranks):
        return []
    return [f'torchrun\'s "Root Cause" names {name_ranks(ranks)}, but that only ended first.']
