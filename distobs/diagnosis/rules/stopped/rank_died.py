"""rank_died: the first death, as opposed to those that it caused."""

from __future__ import annotations

import re
import shlex
from collections.abc import Hashable

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.device_errors import device_error
from distobs.diagnosis.analysis.divergence import Divergence, aborted_inside
from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.gpu.trouble import fatal_gpu_error
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.rules.stopped.collective_mismatch import UNUSED_PARAMETERS
from distobs.diagnosis.wording import (
    at,
    during_step,
    in_step,
    library_frame,
    name_op,
    op_rows,
    own_frames,
    subject,
    table,
    where,
)
from distobs.model.findings import Finding
from distobs.model.snapshot import Ending, Error, RankState
from distobs.model.text import first_few, size

KIND = Kind("rank_died", "a rank died", Category.STOPPED, order=10)
EXCEPTION = Cause(KIND, "exception", "Fix this error; the other ranks' errors only follow from it.")
KILLED = Cause(KIND, "signal", "Look for what sent the signal: the scheduler's log, dmesg, or someone's kill.")
CRASHED = Cause(KIND, "signal", "Native code called from this line crashed. A core dump or gdb shows where.")
OUT_OF_MEMORY = Cause(
    KIND, "out_of_memory", "Lower the batch size or the number of loader workers, or ask for more memory."
)
FAULTY_GPU = Cause(KIND, "device_error", "The hardware or its driver has failed. Check that GPU before reusing it.")
DEVICE_ERROR = Cause(
    KIND,
    "device_error",
    "CUDA reports errors late, so the faulty line may be an earlier one: CUDA_LAUNCH_BLOCKING=1 shows the "
    "right one. Suspect the GPU only if the error keeps coming on it, and on no other.",
)
NCCL_ERROR = Cause(KIND, "device_error", "NCCL failed on this rank itself. With NCCL_DEBUG=WARN it logs more.")
ABORTED = Cause(
    KIND,
    "signal",
    "Read the end of its log: torch's watchdog aborts a rank in this way after a CUDA error.",
)
ABORTED_ON_THE_HOST = Cause(
    KIND,
    "signal",
    "It left no Python stack, so read the end of its log. Gloo aborts a rank that receives more than it expects: "
    "then the sender may be to blame.",
)
DISMISSED = Cause(
    KIND,
    "exited",
    "Its framework ended it, as `ray.kill` does, or native code called exit. The driver's log may say why.",
)
EXITED = Cause(KIND, "exited", "No rank may exit before the last operation that needs it.")
UNKNOWN = Cause(KIND, None, "The launcher's log may say how it ended.")

# Advice that takes the place of a cause's own, by the text of the error.
_BETTER_ADVICE = (
    (
        re.compile(r"shared memory|killed by signal: Bus error|</torch_\w+>.*No space left", re.S),
        "The loader's workers have run out of shared memory. Enlarge /dev/shm (docker's --shm-size, or a memory-backed "
        "emptyDir), or lower num_workers or prefetch_factor.",
    ),
    (
        re.compile(r"DataLoader worker .* killed by signal: Killed"),
        "A loader's worker was killed, most often for lack of memory: see dmesg, and lower num_workers.",
    ),
    (
        re.compile(r"(CUDA|HIP|XPU)( error:)? out of memory"),
        "Lower the batch size or the sequence length, use activation checkpointing, or shard the model further.",
    ),
)
_NO_MEMORY = re.compile(r"^(MemoryError|OutOfMemoryError)|out of memory|can't allocate memory|bad_alloc", re.I)
_HARDWARE = re.compile(r"\bECC\b|uncorrectable NVLink|fallen off the bus", re.I)
_UNREDUCED = "Expected to have finished reduction in the prior iteration"
_UNUSED_EVERYWHERE = (
    "If no step uses them, remove them or set requires_grad=False before wrapping the model. "
    "If some steps do, pass find_unused_parameters=True to DDP."
)
_NAMES_SHOWN = 6
_NATIVE_CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")


def _find(facts: Facts) -> list[Finding]:
    failed = earliest_first(facts.view.failed)
    first_on_node = {state.node: state for state in reversed(failed)}
    suspects = [state for state in failed if not facts.graph.is_victim(state.rank)]
    dead = [state for state in suspects if not _ended_by_launcher(state, first_on_node[state.node])]
    dead = [state for state in dead if not _ended_by_framework(state, suspects[0])]
    if not dead or (facts.divergence and _crashed_on(facts.view, dead[0], facts.divergence)):
        return []
    if not facts.divergence and aborted_inside(facts.view, dead[0].rank):
        return []
    # Where many ranks raise at once, the launcher signals those that take longer to exit.
    named = {state.rank for state in dead}
    dead += [state for state in suspects if state.rank not in named and _raised_alike(state, dead[0])]
    return [death(facts.view, dead)]


def earliest_first(ended: list[RankState]) -> list[RankState]:
    return sorted(ended, key=lambda state: -ending_of(state).age)


def ending_of(state: RankState) -> Ending:
    assert state.ending is not None
    return state.ending


def _ended_by_launcher(state: RankState, first: RankState) -> bool:
    """After a first failure, the launcher sends SIGTERM, and SIGKILL to those that do not obey."""
    ending = ending_of(state)
    earliest = ending_of(first)
    if ending.alone or ending.mid_call or ending.out_of_memory or device_error(state):
        return False
    if endings.was_asked_to_end(ending):
        return True
    killed = ending.error is None and ending.code is None and ending.signal in ("SIGKILL", None)
    # A victim's exception can be on record a moment before the end of the killed rank that caused it.
    # And of ends that nobody saw, the order is not known.
    unseen = not earliest.alone and _cause_of(first) is UNKNOWN and _cause_of(state) is UNKNOWN
    may_be_first = (unseen or endings.from_peer(earliest.error)) and earliest.age - ending.age <= 1
    return killed and state is not first and not may_be_first


def _ended_by_framework(state: RankState, first: RankState) -> bool:
    """After a first failure on any node, it ends its other workers, whatever they are doing."""
    ending = ending_of(state)
    return (
        state is not first and ending.mid_call and (endings.was_asked_to_end(ending) or not ending_of(first).mid_call)
    )


def _raised_alike(state: RankState, first: RankState) -> bool:
    """The same type of exception from the same lines. Its message may hold a rank's own numbers."""
    error = ending_of(state).error
    original = ending_of(first).error
    if error is None or original is None or endings.interrupted(error) or endings.from_peer(error):
        return False
    return error.type == original.type and _lines(error) == _lines(original)


def _lines(error: Error) -> list[tuple[str, int]]:
    return [(frame.function, frame.line) for frame in error.frames]


def _crashed_on(view: View, dead: RankState, divergence: Divergence) -> bool:
    """A mismatch explains the death of a rank that took part in it, unless that rank was already failing."""
    issued = divergence.ops.get(dead.rank)
    if issued is None or issued.call.handling or ending_of(dead).out_of_memory:
        return False
    if device_error(dead):
        return False
    if view.snapshot.proven and not dead.was_aborted:  # the ranks have been seen to survive it
        return False
    return divergence.proven and ending_of(dead).signal not in ("SIGKILL", "SIGTERM")


def _cause_of(state: RankState) -> Cause:
    ending = ending_of(state)
    on_device = device_error(state)
    raised = f"{ending.error.type}: {ending.error.message}" if ending.error else ""
    if ending.out_of_memory or _NO_MEMORY.search(raised) or _NO_MEMORY.search(on_device):
        return OUT_OF_MEMORY
    if _HARDWARE.search(on_device) or (fatal_gpu_error(state) and (on_device or ending.signal in _NATIVE_CRASHES)):
        return FAULTY_GPU
    if on_device:
        return NCCL_ERROR if "NCCL" in on_device else DEVICE_ERROR
    if ending.error:
        return EXCEPTION
    # Without a Python stack, the abort came from a native thread.
    if state.was_aborted and not ending.exit_frames:
        return ABORTED_ON_THE_HOST if state.device is None else ABORTED
    if ending.signal:
        return CRASHED if ending.signal in _NATIVE_CRASHES else KILLED
    if ending.code is None:
        return UNKNOWN
    return DISMISSED if ending.mid_call else EXITED


def _manner(state: RankState) -> Hashable:
    """Equal for ranks that ended in the same way."""
    ending = ending_of(state)
    return (_cause_of(state), device_error(state) != "" or (ending.error.type if ending.error else ending.signal))


def _what_happened(state: RankState, culprits: list[int], step: int | None) -> str:
    ending = ending_of(state)
    on_device = device_error(state)
    if ending.error or on_device:
        what = f"failed with {on_device}" if on_device else f"raised {ending.error}"
        remarks = [f"step {step}"] if step else []
        if ending.error and ending.error.raised_in:
            remarks.append(f"in {ending.error.raised_in}")
        return what.rstrip(".") + (f" ({', '.join(remarks)})" if remarks else "")
    were = "was" if len(culprits) == 1 else "were"
    if ending.out_of_memory:
        what = f"{were} killed for lack of memory"
    elif ending.signal in _NATIVE_CRASHES:
        what = f"crashed with {ending.signal}"
        if reported := fatal_gpu_error(state):
            return f"{what}{in_step(step)}, after its GPU reported {reported}"
    elif ending.signal:
        what = f"{were} killed by {ending.signal}"
    elif ending.mid_call and ending.code is not None:
        what = f"{were} ended in the middle of a call, with status {ending.code},"
        return what + in_step(step) if step else what.rstrip(",")
    else:
        what = "ended for an unknown reason" if ending.code is None else f"exited with status {ending.code}"
    return what + in_step(step)


def _stands_in(view: View, rank: int) -> list[Issued]:
    return [] if view.ranks[rank].between_calls else view.history(rank)[-1:]


def death(view: View, dead: list[RankState], cause: Cause | None = None) -> Finding:
    """The finding for these ranks, the earliest first. Its cause is read from their end, unless the caller knows it."""
    first = dead[0]
    ending = ending_of(first)
    manner = _manner(first)
    # On one node the order of deaths is known, so a later one of another kind is not a suspect.
    culprits = sorted(state.rank for state in dead if state.node != first.node or _manner(state) == manner)
    step = during_step(view, first.rank)
    what = _what_happened(first, culprits, step)
    frames = ending.error.frames if ending.error else ending.exit_frames
    evidence = [f"{at((frame,))}: {frame.text}".rstrip(": ") for frame in own_frames(frames)[:3]]
    if library_frame(frames):
        evidence[0] = f"{at(frames)}: {own_frames(frames)[0].text}".rstrip(": ")
    if not frames and view.history(first.rank):
        last = view.history(first.rank)[-1]
        frames = last.call.frames
        evidence.append(f"Its last operation was {name_op(last)} at {at(frames)}; its phase was {first.phase}.")
    if _cause_of(first) is OUT_OF_MEMORY and first.memory:
        evidence.append(f"Its memory had grown to {size(first.memory[0].latest_bytes)}.")
    if ending.watchdog_said and not device_error(first):
        evidence.append(f"torch's watchdog said: {ending.watchdog_said}")
    if ending.cuda_core:
        quoted = "*".join(shlex.quote(part) if part else "" for part in ending.cuda_core.split("*"))
        evidence.append(
            f"CUDA's core dumps were on. If a kernel failed, run this on {first.host}: cuda-gdb -c {quoted}"
        )
    others = sorted(view.ranks.keys() - set(culprits))
    if ending.error and first.worker and first.worker.error:
        evidence.append("The process is still alive: the exception was passed to whoever called this worker.")
    if waiting := [rank for rank in others if first.alive and first.worker and view.ranks[rank].ending is None]:
        evidence += table(op_rows(view, (issued for rank in waiting for issued in _stands_in(view, rank))))
    if followed := [rank for rank in others if endings.failed(view.ranks[rank].ending)]:
        evidence.append(f"{subject(followed)} then failed because of this.")
    if cause is None and ending.error and _UNREDUCED in ending.error.message:
        cause = UNUSED_PARAMETERS
        what = f"left some of DDP's parameters without a gradient{in_step(first.steps)}"
        evidence.insert(0, f"DDP raised in the next forward pass: {_UNREDUCED}.")
        if ending.error.unused:
            evidence.insert(0, f"No gradient reached {first_few(ending.error.unused, _NAMES_SHOWN)}.")
    finding = (cause or _cause_of(first)).finding(
        critical=True,
        ranks=culprits,
        waiting_ranks=others,
        step=step,
        summary=f"{subject(culprits)} {what}.",
        evidence=evidence,
        where=where((first.rank, frames)),
        lost_share=1.0,
    )
    if cause is UNUSED_PARAMETERS and not others:
        finding.advice = _UNUSED_EVERYWHERE
    elif cause is None and ending.error and _cause_of(first) in (EXCEPTION, OUT_OF_MEMORY):
        text = " ".join((ending.error.message, *ending.error.causes))
        finding.advice = next((advice for words, advice in _BETTER_ADVICE if words.search(text)), finding.advice)
        if not others and finding.advice == EXCEPTION.advice:
            finding.advice = "Fix this error."
    return finding


RULE = Rule(KIND, _find)
