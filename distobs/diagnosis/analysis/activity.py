"""What a rank that makes no progress is doing, from its stack and the kernel's view of it."""

from __future__ import annotations

import re

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.wording import Site
from distobs.model.origin import library_path
from distobs.model.snapshot import Frame

BUSY_CPU_SHARE = 0.15
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|output_graph|symbolic_convert)|_inductor/(compile_fx|codecache|async_compile)"
    r"|_functorch/_aot_autograd/(graph_compile|graph_capture))|/triton/(compiler|runtime/autotuner)"
)
_CHECKPOINTING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)")
# Top-level names of libraries. A folder of the user's may be called the same.
_STORAGE = set("boto boto3 botocore fsspec http s3fs safetensors shutil socket ssl urllib urllib3".split())
_COORDINATION = set("asyncio concurrent multiprocessing queue subprocess threading".split())

DOING = {
    "stopped": "stopped by a signal or a debugger",
    "gil_held": "in a call that keeps the GIL",
    "busy": "busy with other work",
    "input": "waiting for input",
    "io": "waiting for a file or the network",
    "blocked": "asleep or blocked on a lock",
    "compile": "compiling",
    "device": "held up by the GPU",
    None: "making no progress",
}
ADVICE = {
    "stopped": "Resume it with `kill -CONT PID`, and find out what sent the signal.",
    "gil_held": "Look at the native code that this line calls; /pyspy_dump?native=1 shows its stack.",
    "busy": "If this is evaluation or a checkpoint, it will pass. If not, look for a loop that never ends.",
    "input": "Look at the data source. Forked workers inherit held locks: try multiprocessing_context='spawn'.",
    "io": "If this is a checkpoint, it will pass. If not, check the file system or the server, and set a timeout.",
    "blocked": "Find out what should wake it: another thread or process may have died, or may wait for this one.",
    "compile": "It will pass. To share the work, give the ranks the same shapes and a common compile cache.",
    "device": "Check that GPU (nvidia-smi, Xid errors in dmesg), and the kernels launched just before this operation.",
    "transport": (
        "Every rank has issued this operation, so check the network, and the back end's log (NCCL_DEBUG=INFO)."
    ),
    None: "Its stack could not be read; see /stacks for the reason.",
}


def activity(view: View, rank: int) -> str | None:
    state, detail = view.ranks[rank], view.snapshot.details.get(rank)
    stacks, frames = detail.stacks if detail else None, view.stack(rank)
    if state.stopped_for:
        return "stopped"
    if any(_COMPILER.search(frame.file) and frame.function != "<module>" for frame in frames):
        return "compile"
    if state.idle < 1 and state.ending is None:  # it moves, though not towards the operation
        return "busy"
    if state.phase == "input":
        return "input"
    if stacks is None or stacks.source == "crash":
        return None
    if view.is_gil_held(rank):
        return "gil_held"
    if any(_library_of(frame) in _STORAGE or _CHECKPOINTING.search(frame.file) for frame in frames[:8]):
        return "io"
    if (stacks.cpu or 0) >= BUSY_CPU_SHARE:
        return "busy"
    if stacks.in_io and not any(_library_of(frame) in _COORDINATION for frame in frames[:3]):
        return "io"
    return "blocked" if frames or stacks.cpu is not None else None


def _library_of(frame: Frame) -> str:
    return library_path(frame.file).partition("/")[0].removesuffix(".py")


def telling_stacks(view: View, rank: int, cause: str | None) -> list[Site]:
    """The training thread's stack, after those of whatever holds it up."""
    helpers = []
    if cause == "input":
        helpers = view.threads(rank, "loader")
    elif cause == "gil_held":
        helpers = [thread for thread in view.threads(rank, "other") if thread.holds_gil]
    return [*((rank, thread.frames) for thread in helpers), (rank, view.stack(rank))]
