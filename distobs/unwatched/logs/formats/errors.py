"""Which exception of a chain is the real one, and whose fault it shows."""

from __future__ import annotations

import re
from collections.abc import Sequence

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.device_errors import is_own_trouble
from distobs.diagnosis.wording import own_frames
from distobs.model.findings import MAX_WHERE
from distobs.model.frames.origin import MACHINERY, USER, origin
from distobs.model.snapshot import Error, Frame, Frames
from distobs.unwatched.logs.clues import Blame

CUT_OFF = "an exception whose text is not in the log"
NO_MEMORY = re.compile(r"MemoryError|out of memory|can(?:'t|not) allocate memory|bad_alloc", re.I)
_MISMATCH = re.compile(
    r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|DDP expects same model across all ranks"
    r"|collective mismatch error, local size|[Mm]essage truncated ?: receiv"
)
_BACK_END = re.compile(r"gloo|nccl|c10d|monitoredBarrier|^Dist\w*Error|^Rendezvous", re.I)
_PEER_TROUBLE = re.compile(
    r"^Rendezvous\w*Error|^(?:Io|Timeout)Exception|pair closure|Broken pipe|[Ff]ailed to recv, got 0 bytes"
    r"|Connection (?:closed|reset|refused)|connectFullMesh|NCCL (?:operation timed out|Async Error)"
    r"|store based barrier|waiting for clients"
)
_OWN_TROUBLE = re.compile(r"server socket has failed to listen|[Aa]ddress already in use|no GPUs found")
_WORKER_TERMINATED = re.compile(r"is killed by signal: (?:Terminated|Interrupt|Hangup)")
_ECHOES = re.compile(
    r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|RayTaskError.*|(?:Ray)?Actor\w*Error"
    r"|TrainingFailedError|WorkerGroupError|WorkerCrashedError|EngineDeadError|SystemExit|\w*ExceptionGroup"
)
_CONTROL_FLOW = ("StopIteration", "StopAsyncIteration", "Empty", "GeneratorExit")


def blame_of(error: Error) -> Blame:
    text = f"{error.type}: {error.message}"
    if error.type == CUT_OFF:
        return Blame.CUT_OFF
    if endings.interrupted(error) or _WORKER_TERMINATED.search(text):
        return Blame.INTERRUPTED
    if _ECHOES.fullmatch(error.type):
        return Blame.ECHO
    if _MISMATCH.search(text):
        return Blame.MISMATCH
    if is_own_trouble(text) or _OWN_TROUBLE.search(text):
        return Blame.OWN
    # A data set's server can reset a connection too.
    is_back_ends = _BACK_END.search(text) or (error.type == "RuntimeError" and _is_from_torch(error.frames))
    if is_back_ends and (endings.from_peer(error) or _PEER_TROUBLE.search(text)):
        return Blame.TIMED_OUT if endings.TIMEOUT_WORDS.search(text) else Blame.LOST_PEER
    return Blame.OWN


def _is_from_torch(frames: Frames) -> bool:
    return not frames or "torch/" in frames[0].file


def real_error(chain: Sequence[Error]) -> Error:
    """The earliest that says something. What a handler then raises, even a peer's loss, only follows from it."""
    for error in chain[:-1]:
        blame = blame_of(error)
        if error.type in _CONTROL_FLOW or blame in (Blame.ECHO, Blame.CUT_OFF):
            continue
        text = f"{error.type}: {error.message}"
        in_script = any(origin(frame.file) == USER for frame in error.frames)
        if blame is not Blame.OWN or in_script or is_own_trouble(text) or NO_MEMORY.search(text):
            return error
    return chain[-1]


def telling_frames(frames: Sequence[Frame]) -> Frames:
    """Of a stack, innermost first: its innermost frame, its innermost outside torch and Python, and the script's."""
    outside = [frame for frame in frames if origin(frame.file) != MACHINERY]
    kept = {*frames[:1], *outside[:1], *own_frames(tuple(outside))[:MAX_WHERE]}
    return tuple(frame for frame in dict.fromkeys(frames) if frame in kept)
