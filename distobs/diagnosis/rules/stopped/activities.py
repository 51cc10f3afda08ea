"""The causes of rank_stuck: what a rank that makes no progress is doing, by its stack and the kernel's view of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise

from distobs.diagnosis.analysis.at_work import CHECKPOINTING
from distobs.diagnosis.analysis.unseen_waits import SPINNING_SHARE, is_gpu_at_work, is_in_sync
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Kind
from distobs.diagnosis.wording import Site
from distobs.model.frames.origin import library_path
from distobs.model.snapshot import Frame, Frames, Stacks


@dataclass(frozen=True, eq=False)
class Activity(Cause):
    """What a rank that makes no progress is doing."""

    doing: str  # follows "Rank 2 is "


KIND = Kind("rank_stuck", "a rank is stuck", Category.STOPPED, order=50)
STOPPED = Activity(
    KIND,
    "stopped",
    "Resume it with `kill -CONT PID`, and find out what sent the signal.",
    doing="stopped by a signal or a debugger",
)
GIL_HELD = Activity(
    KIND,
    "gil_held",
    "Look at the native code that this line calls; /pyspy_dump?native=1 shows its stack.",
    doing="in a call that keeps the GIL",
)
BUSY = Activity(
    KIND,
    "busy",
    "If this is evaluation or a checkpoint, it will pass. If not, look for a loop that never ends.",
    doing="busy with other work",
)
STEPPING = Activity(
    KIND,
    "busy",
    "If the others are meant to wait for it, it will pass. If not, find out why its loop is longer.",
    doing="still taking steps",
)
INPUT = Activity(
    KIND,
    "input",
    "Look at the data source, and at the dataset's code that reads it.",
    doing="waiting for input",
)
SHARED_MEMORY = Activity(
    KIND,
    "shared_memory",
    "The worker's traceback in the rank's log says why. Most often /dev/shm is too small (docker's --shm-size, or a "
    "memory-backed emptyDir); else too many files are open, or the batch cannot be pickled.",
    doing="waiting for a batch that its loader's worker could not hand over",
)
IO = Activity(
    KIND,
    "io",
    "If this is a checkpoint, it will pass. If not, check the file system or the server, and set a timeout.",
    doing="waiting for a file or the network",
)
BLOCKED = Activity(
    KIND,
    "blocked",
    "Find out what should wake it: another thread or process may have died, or may wait for this one.",
    doing="asleep or blocked on a lock",
)
COMPILE = Activity(
    KIND,
    "compile",
    "It will pass. To share the work, give the ranks the same shapes and a common compile cache.",
    doing="compiling",
)
DEVICE = Activity(
    KIND,
    "device",
    "Look at the kernels launched just before this line, and at that GPU (nvidia-smi, Xid errors in dmesg). If they "
    "communicate outside torch.distributed, a peer that skipped its part looks the same.",
    doing="held up by the GPU",
)
AWAITING_GPU = Activity(
    KIND,
    None,
    "This does not yet show a bad GPU: it may have much to do, or wait for another rank in communication that bypasses "
    "torch.distributed. Compare the ranks' stacks at /stacks.",
    doing="waiting for the GPU",
)
OUTSIDE = Activity(
    KIND,
    "io",
    "Look at the other processes of that group, such as an inference engine that receives the weights.",
    doing="waiting for processes outside this job",
)
UNRECORDED = Activity(
    KIND,
    None,
    "These ranks wait in calls that are not recorded, such as gloo's send and recv: compare their lines.",
    doing="waiting in an unrecorded call",
)
IDLE = Activity(
    KIND,
    "idle",
    "Nothing has called it, or its call has returned early. Call the same method on every rank of the group before "
    "waiting for any result.",
    doing="idle, with no call to run",
)
UNKNOWN = Activity(KIND, None, "Its stack could not be read; see /stacks for the reason.", doing="making no progress")
NOT_ARRIVED = Cause(KIND, None, "Look at its log, and at what the script does after its last operation.")

_LONG_WORK = "If it is meant to take this long, raise the group's timeout, or share the work among the ranks."
RUNNING_MODEL = Activity(KIND, "busy", _LONG_WORK, doing="still running its model")
WRITING = Activity(KIND, "io", _LONG_WORK, doing="still writing files")
AT_WORK = (STEPPING, RUNNING_MODEL, WRITING)

BUSY_CPU_SHARE = SPINNING_SHARE
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|output_graph|symbolic_convert)|_inductor/(compile_fx|codecache|async_compile)"
    r"|_functorch/_aot_autograd/(graph_compile|graph_capture))|/triton/(compiler|runtime/autotuner)"
)
_LOADER_LOOPS = re.compile(r"/torch/utils/data/_utils/(worker|pin_memory)\.py$")
_LOCKING_LINE = re.compile(r"\.acquire\(|^with .*(lock|mutex)", re.I)
# Top-level names of libraries. A folder of the user's may be called the same.
_STORAGE = set("boto boto3 botocore fsspec http s3fs safetensors shutil socket ssl urllib urllib3".split())
_COORDINATION = set("asyncio concurrent multiprocessing queue subprocess threading".split())


def activity(stacks: Stacks | None, *, moving: bool = False, loading: bool = False, gil_held: bool = False) -> Activity:
    """What the training thread is doing. `moving`: the probe sees it work. `loading`: it is in its DataLoader."""
    frames = stacks.training_frames if stacks else ()
    if any(_COMPILER.search(frame.file) and frame.function != "<module>" for frame in frames):
        return COMPILE
    if moving:
        return BUSY
    if loading:
        return INPUT
    if stacks is None or stacks.source == "crash":
        return UNKNOWN
    if gil_held:
        return GIL_HELD
    if any(_library_of(frame) in _STORAGE or CHECKPOINTING.search(frame.file) for frame in frames[:8]):
        return IO
    if (stacks.cpu or 0) >= BUSY_CPU_SHARE:
        return BUSY
    if stacks.in_io and not any(_library_of(frame) in _COORDINATION for frame in frames[:3]):
        return IO
    return BLOCKED if frames or stacks.cpu is not None else UNKNOWN


def activity_of(view: View, graph: WaitGraph, rank: int) -> Activity:
    state = view.ranks[rank]
    if state.stopped_for:
        return STOPPED
    if state.between_calls and not state.gpu_has_work:
        return IDLE
    if rank in graph.waits_outside:
        return OUTSIDE
    moving = (state.idle < 1 or is_gpu_at_work(state)) and state.ending is None
    if not moving and is_in_sync(view, rank):
        return AWAITING_GPU
    loading = state.phase == "input"
    if loading and not moving and _has_lost_a_batch(view, rank):
        return SHARED_MEMORY
    return activity(view.detail(rank).stacks, moving=moving, loading=loading, gil_held=view.is_gil_held(rank))


def _has_lost_a_batch(view: View, rank: int) -> bool:
    """The rank waits for its workers, and each of them has done all that it was given."""
    workers = view.threads(rank, "loader")
    if not workers or not any(frame.function == "_try_get_data" for frame in view.stack(rank)):
        return False
    pinning = [each for each in view.threads(rank, "other") if any("pin_memory" in frame.file for frame in each.frames)]
    return all(_is_reading_its_queue(thread.frames) for thread in (*workers, *pinning))


def _is_reading_its_queue(frames: Frames) -> bool:
    """In a `get` of torch's own loop, and not in one that the dataset has called."""
    callers = [caller for frame, caller in pairwise(frames) if library_path(frame.file) == "multiprocessing/queues.py"]
    is_waiting = bool(frames) and library_path(frames[0].file) == "selectors.py"
    return is_waiting and bool(callers) and bool(_LOADER_LOOPS.search(callers[-1].file))


def advice_for(view: View, rank: int, cause: Activity) -> str:
    """The cause's own, unless the stacks allow better."""
    stacks = view.detail(rank).stacks
    workers = [each.frames for each in view.threads(rank, "loader") if not _is_reading_its_queue(each.frames)]
    if cause is INPUT and any(map(_waits_for_a_lock, workers)):
        return (
            "Its DataLoader worker waits for a lock. A forked worker inherits held locks: "
            "try multiprocessing_context='spawn'."
        )
    if cause is IO and stacks and stacks.file:
        return f"It is blocked on {stacks.file}. Check that file system, or whatever is at the other end."
    if cause is BLOCKED and view.is_asleep(rank):
        return "It sleeps. If it polls, look at what it waits for; if it pauses on purpose, this will pass."
    return cause.advice.replace("PID", str(view.ranks[rank].pid))


def _waits_for_a_lock(frames: Frames) -> bool:
    if not frames:
        return False
    return _library_of(frames[0]) in ("threading", "logging") or bool(_LOCKING_LINE.search(frames[0].text))


def _library_of(frame: Frame) -> str:
    return library_path(frame.file).partition("/")[0].removesuffix(".py")


def relevant_stacks(view: View, rank: int, cause: Activity) -> list[Site]:
    """The training thread's stack, after those of whatever holds it up."""
    helpers = []
    if cause is INPUT:
        helpers = view.threads(rank, "loader")
    elif cause is GIL_HELD:
        helpers = [thread for thread in view.threads(rank, "other") if thread.holds_gil]
    return [*((rank, thread.frames) for thread in helpers), (rank, view.stack(rank))]
