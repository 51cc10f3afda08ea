"""rank_died: the first death, as opposed to those that it caused."""

from __future__ import annotations

import re

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.collective_mismatch import ADVICE as MISMATCH_ADVICE
from distobs.diagnosis.wording import at, during_step, in_step, name_op, own_frames, subject, where
from distobs.model.findings import CRITICAL, Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Ending, RankState
from distobs.model.text import size

# The end of the rank that began it may reach us later than those of its victims.
VICTIMS_ALONE_SECONDS = 3.0
_OUT_OF_MEMORY = re.compile(r"^(MemoryError|OutOfMemoryError)|out of memory|can't allocate memory|bad_alloc", re.I)
_UNREDUCED = "Expected to have finished reduction in the prior iteration"
_NATIVE_CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
ADVICE: dict[str | None, str] = {
    "exception": "Fix this error; the other ranks' errors only follow from it.",
    "signal": "Look for what sent it: the scheduler's log, dmesg, or someone's kill.",
    "crash": "Native code called from this line crashed. A core dump or gdb shows where.",
    "out_of_memory": "Lower the batch size or the number of loader workers, or ask for more memory.",
    "exited": "No rank may exit before the last operation that needs it.",
    "watchdog": "No rank was seen to cause this. Check the network, and the nodes that are missing.",
    None: "The launcher's log may say how it ended.",
}


def _ending(state: RankState) -> Ending:
    assert state.ending is not None
    return state.ending


def first_deaths(view: View, graph: WaitGraph) -> list[RankState]:
    """The ranks that failed of their own accord, the earliest first."""
    failed = sorted((s for s in view.ranks.values() if endings.failed(s.ending)), key=lambda s: -_ending(s).age)
    first_on_node = {state.node: state for state in reversed(failed)}
    return [s for s in failed if not graph.is_victim(s.rank) and not _ended_by_launcher(s, first_on_node[s.node])]


def _ended_by_launcher(state: RankState, first: RankState) -> bool:
    """After a first failure, the launcher sends SIGTERM, and SIGKILL to those that do not obey."""
    ending, earliest = _ending(state), _ending(first)
    if ending.alone or ending.out_of_memory:
        return False
    if endings.was_asked_to_end(ending):
        return True
    killed = ending.error is None and ending.code is None and ending.signal in ("SIGKILL", None)
    # A victim's exception can be on record a moment before the end of the killed rank that caused it.
    # And of ends that nobody saw, the order is not known.
    unseen = not earliest.alone and cause_of(earliest) is None and cause_of(ending) is None
    may_be_first = (unseen or endings.from_peer(earliest.error)) and earliest.age - ending.age <= 1
    return killed and state is not first and not may_be_first


def cause_of(ending: Ending) -> str | None:
    if ending.out_of_memory or (ending.error and _OUT_OF_MEMORY.search(f"{ending.error.type}: {ending.error.message}")):
        return "out_of_memory"
    if ending.error:
        return "exception"
    return "signal" if ending.signal else "exited" if ending.code is not None else None


def death(view: View, dead: list[RankState]) -> Finding:
    first, ending = dead[0], _ending(dead[0])
    cause = cause_of(ending)

    def manner(other: Ending) -> object:
        return cause_of(other), other.error.type if other.error else other.signal

    # On one node the order of deaths is known, so a later one of another kind is not a suspect.
    culprits = sorted(s.rank for s in dead if manner(_ending(s)) == manner(ending) or s.node != first.node)
    frames = ending.error.frames if ending.error else ending.exit_frames
    step, advice = during_step(view, first.rank), ADVICE[cause]
    if ending.error:
        what = f"raised {ending.error}".rstrip(".")
    elif ending.out_of_memory:
        what = f"{'was' if len(culprits) == 1 else 'were'} killed for lack of memory"
    elif ending.signal in _NATIVE_CRASHES:
        what, advice = f"crashed with {ending.signal}", ADVICE["crash"]
    elif ending.signal:
        what = f"{'was' if len(culprits) == 1 else 'were'} killed by {ending.signal}"
    else:
        what = "ended, it is not known how" if ending.code is None else f"exited with status {ending.code}"
    evidence = [f"{at((frame,))}: {frame.text}".rstrip(": ") for frame in own_frames(frames)[:3]]
    if not frames and (history := view.history(first.rank)):
        frames = history[-1].call.frames
        evidence.append(f"Its last operation was {name_op(history[-1])} at {at(frames)}; its phase was {first.phase}.")
    if cause == "out_of_memory" and first.memory:
        evidence.append(f"Its memory had grown to {size(first.memory[0].samples[-1][1])}.")
    others = sorted(view.ranks.keys() - set(culprits))
    if followed := [rank for rank in others if endings.failed(view.ranks[rank].ending)]:
        evidence.append(f"The end of {name_ranks(followed)} followed from this.")
    finding = Finding(
        kind="rank_died",
        cause=cause,
        severity=CRITICAL,
        ranks=culprits,
        waiting_ranks=others,
        step=step,
        summary=f"{subject(culprits)} {what}{' (step ' + str(step) + ')' if step and ending.error else in_step(step)}.",
        evidence=evidence,
        advice=advice,
        where=where((first.rank, frames)),
        lost_share=1.0,
    )
    if ending.error and _UNREDUCED in ending.error.message:
        finding.kind, finding.cause = "collective_mismatch", "unused_parameters"
        finding.summary = f"{subject(culprits)} left some of DDP's parameters without a gradient{in_step(first.steps)}."
        finding.evidence.insert(0, f"DDP raised in the next forward pass: {_UNREDUCED}.")
        finding.advice = MISMATCH_ADVICE["unused_parameters"]
    return finding


def unexplained_deaths(view: View, graph: WaitGraph) -> list[Finding]:
    """Only victims are known: ranks that the back end ended."""
    failed = [state for state in view.ranks.values() if endings.failed(state.ending)]
    victims = (
        sorted((state for state in failed if graph.is_victim(state.rank)), key=lambda s: -_ending(s).age) or failed
    )
    if not victims or (view.living and _ending(victims[0]).age < VICTIMS_ALONE_SECONDS):
        return []
    finding = death(view, victims)
    if graph.is_victim(victims[0].rank):
        ending = _ending(victims[0])
        finding.cause = "watchdog" if endings.timed_out(ending.error) or ending.error is None else "exception"
        finding.advice = ADVICE["watchdog"]
    return [finding]
