"""rank_died: the first process that failed of its own accord."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from distobs.diagnosis.analysis.device_errors import is_own_trouble
from distobs.diagnosis.analysis.endings import ASKED_TO_END
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rules.stopped import rank_died
from distobs.diagnosis.wording import at, subject, where
from distobs.model.findings import MAX_WHERE, NO_RANK, WARNING, Finding
from distobs.model.masking.secrets import mask_text
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Ending, Error, Frames, RankState, Snapshot
from distobs.model.text import sentence
from distobs.unwatched.logs.clues import Blame, Clue, Printed, ProcessExit, Raised, Topic
from distobs.unwatched.logs.findings.scene import OF_VICTIMS, STEPS_OF_A_LIVING_JOB, Scene, quoted
from distobs.unwatched.logs.formats.errors import CUT_OFF, NO_MEMORY
from distobs.unwatched.logs.formats.exits import TORCHRUN, TORCHRUN_SUMMARY
from distobs.unwatched.logs.formats.slurm import SRUN

MAX_OTHERS = 3
MAX_UNNAMED = 32  # of the first errors without a rank, and of the last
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
    def manner(self) -> tuple[object, ...]:
        """Equal for processes that ended in the same way."""
        error = self.ending.error
        if error is None:
            return (self.ending.signal, self.ending.code, self.ending.out_of_memory)
        is_of_a_kind = NO_MEMORY.search(str(error)) or is_own_trouble(str(error))
        return (error.type, error.message[:24] if is_of_a_kind else [each.line for each in error.frames] or str(error))


def own_deaths(scene: Scene) -> list[Death]:
    """The earliest first. Those that are not proven are errors that something may have caught."""
    victim_since: dict[int | None, int] = {}
    for each in sorted([*scene.timeouts, *scene.with_blame(*OF_VICTIMS, Blame.INTERRUPTED)], key=_line):
        victim_since.setdefault(each.rank, each.at.line)
    victim_since.pop(None, None)
    spoken = (*scene.errors, *scene.timeouts, *scene.statuses, *scene.said(Topic.STUCK_WATCHDOG))
    explained = {each.rank for each in spoken} - {None}
    exits = [each for each in scene.exits if not scene.was_told_to_end(each) and each.rank not in victim_since]
    with_status = [each for each in exits if each.code and each.rank not in explained]
    aborted = [each for each in exits if each.signal == "SIGABRT" and each.rank not in explained]
    own = [each for each in scene.with_blame(Blame.OWN) if each.at.line < victim_since.get(each.rank, each.at.line + 1)]
    unnamed = [each for each in own if each.rank is None]
    own = [each for each in own if each.rank is not None] + unnamed[:MAX_UNNAMED] + unnamed[MAX_UNNAMED:][-MAX_UNNAMED:]
    deaths = [_raised(scene, each, aborted if each.is_native else with_status) for each in own]
    killed = [each for each in exits if not each.code and each.signal != "SIGABRT"]
    crashes = {(each.rank, each.signal): each.frames for each in reversed(scene.stacks) if each.signal}
    deaths += [_ended(scene, each, crashes) for each in (*killed, *_without_words(scene, with_status, aborted))]
    deaths += _crashes_that_nobody_reported(scene)
    is_timed = all(each.clue.at.time for each in deaths)

    def order(death: Death) -> tuple[bool, bool, bool, str, bool, int]:
        error = death.ending.error
        may_follow = error is not None and bool(killed) and error.type in _LOST_CONNECTION
        is_later = isinstance(death.clue, ProcessExit) and not death.clue.is_first
        is_old = scene.progress_after(death.clue) >= STEPS_OF_A_LIVING_JOB
        time = death.clue.at.time if is_timed else ""
        return (not death.is_proven, may_follow or _is_vague(death), is_old, time, is_later, death.clue.at.line)

    return sorted(deaths, key=order)


def _without_words(scene: Scene, with_status: list[ProcessExit], aborted: list[ProcessExit]) -> list[ProcessExit]:
    """Of ends that come with a message, those to which no message without a prefix can belong."""
    unnamed = [each for each in scene.errors if each.rank is None and not each.of_launcher]
    if any(not each.is_native and each.blame is not Blame.ECHO for each in unnamed):
        with_status = []
    if any(each.is_native for each in unnamed) or any(each.rank is None for each in scene.timeouts):
        aborted = []
    # torchrun ends a node's ranks within moments of a death, so none of them lives to time out after it.
    waited_on = {scene.host_of(each) for each in scene.timeouts}
    aborted = [each for each in aborted if each.told_by != TORCHRUN_SUMMARY or each.host not in waited_on]
    is_alone = not scene.errors and not _has_victims(scene)
    return [each for each in (*with_status, *aborted) if each.rank is not None or is_alone]


def _has_victims(scene: Scene) -> bool:
    return bool(scene.timeouts or scene.with_blame(*OF_VICTIMS) or scene.said(Topic.STUCK_WATCHDOG))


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
    has_others = any(each.rank is None and each.blame in OF_VICTIMS for each in scene.errors)
    death.is_one_of = len(ranks) > raised.times and has_others


@lru_cache(maxsize=64)
def _masked(error: Error) -> Error:
    return replace(error, message=mask_text(error.message), causes=tuple(map(mask_text, error.causes)))


def _ended(scene: Scene, ended: ProcessExit, crashes: dict[tuple[int | None, str], Frames]) -> Death:
    """`crashes` has faulthandler's stacks, by rank and signal."""
    ending = Ending(code=ended.code, signal=ended.signal, out_of_memory=ended.out_of_memory)
    death = Death(ended, ending, [] if ended.rank is None else [ended.rank])
    host = scene.host_of(ended).partition(".")[0]
    if ended.signal == "SIGKILL" or (ended.signal is None and ended.code is None):
        for kill in scene.said(Topic.OOM_KILL)[:16]:
            is_elsewhere = host and scene.host_of(kill).partition(".")[0] not in ("", host)
            ending.out_of_memory |= not is_elsewhere or kill.speaker.node == ended.speaker.node
    if ended.signal:
        ending.exit_frames = crashes.get((ended.rank, ended.signal)) or crashes.get((None, ended.signal), ())
    if ended.signal == "SIGKILL" and not ending.out_of_memory:
        death.evidence.append("The log does not say who sent it. Most often that is the kernel, for lack of memory.")
    elif ended.code:
        death.evidence.append("The log has no traceback of it: it called exit, or its stderr went elsewhere.")
    elif ended.signal and not ending.exit_frames and ended.signal not in ("SIGKILL", *ASKED_TO_END):
        death.evidence.append("The log has no stack of it. With PYTHONFAULTHANDLER=1, a crash prints its line.")
    return death


def _crashes_that_nobody_reported(scene: Scene) -> list[Death]:
    reported = {each.signal for each in scene.exits}
    if _has_victims(scene) or any(each.is_native for each in scene.errors):
        reported.add("SIGABRT")
    return [
        Death(each, Ending(signal=each.signal, exit_frames=each.frames), [] if each.rank is None else [each.rank])
        for each in scene.stacks
        if each.signal and each.signal not in reported
    ]


def doubtful_deaths(scene: Scene) -> list[Death]:
    """What is left to report if nothing else explains the job's end."""
    deaths = []
    for raised in scene.with_blame(Blame.CUT_OFF) + scene.with_blame(Blame.ECHO):
        if raised.error.type != "ChildFailedError":
            ranks = [] if raised.rank is None else [raised.rank]
            deaths.append(Death(raised, Ending(error=_masked(raised.error)), ranks, is_proven=scene.is_fatal(raised)))
    if deaths and deaths[0].ending.error and deaths[0].ending.error.type == CUT_OFF:
        return deaths
    return [_ended(scene, each, {}) for each in scene.exits if not scene.was_told_to_end(each)] + deaths


def memory_kill(scene: Scene) -> list[Death]:
    """The scheduler or the kernel has killed some process, and no launcher says which."""
    kills = [each for each in scene.said(Topic.OOM_KILL) if scene.progress_after(each) < STEPS_OF_A_LIVING_JOB]
    kills = [each for each in kills if scene.courses[each.at.file].finished_at == 0]
    # Behind a label, Slurm's message bears that of the node's first task, whichever was killed.
    return [
        Death(each, Ending(out_of_memory=True), [each.rank] if each.rank is not None and each.speaker.pid else [])
        for each in kills[:1]
    ]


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
    # The advice depends on whether some rank has not failed in this way.
    others = {rank: RankState(rank) for rank in scene.who.present.difference(ranks)}
    snapshot = Snapshot("", len(states) + len(others), ranks=others | {state.rank: state for state in states})
    finding = rank_died.death(View(snapshot), states)
    finding.ranks = ranks
    finding.waiting_ranks = []  # of those others, only some are seen to wait
    finding.summary = _who(scene, first, ranks) + finding.summary.removeprefix(subject(numbers))
    if not ranks:
        finding.hosts = list(dict.fromkeys(filter(None, (scene.host_of(each.clue) for each in alike))))
    if isinstance(first.clue, Raised):
        _add_chain(finding, first.clue, shown)
    finding.evidence += [*first.evidence, *_corroboration(scene, first, finding)]
    later = [each for each in deaths if each.is_proven and each.ranks and set(each.ranks).isdisjoint(ranks)]
    finding.evidence += [_also(scene, each, first) for each in later[:MAX_OTHERS]]
    if not first.is_proven and not scene.with_blame(*OF_VICTIMS):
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
    if "more than 1EB" in finding.summary:
        lines.append("A size like this is read from garbage, as when the ranks' collectives do not match.")
    if rank_died.DEVICE_ERROR.matches(finding):
        lines += [f"The log also says: {quoted(each.text)}" for each in scene.said(Topic.DEVICE_DETAIL)[:2]]
    if not finding.ranks and not (isinstance(death.clue, Raised) and death.clue.of_launcher):
        lines.append("No line says which rank that is.")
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
