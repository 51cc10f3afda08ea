"""From py-spy's threads to those that are shown. A limit on their number or depth must never cost a relevant one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from distobs.host import source_text
from distobs.host.py_spy import SpyFrame, SpyThread
from distobs.model.frames.origin import USER, origin
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Frame, Thread

MAX_THREADS = 128
MAX_FRAMES = 256
LOADER_LOOP = "_worker_loop"  # the function that a DataLoader worker runs
_OUTER_FRAMES = 32
_BACKWARD_HOOKS = "/distobs/probe/sources/steps/backward.py"
Describe = Callable[[str, int, str, source_text.Runner], Frame]


def chosen_threads(threads: list[SpyThread], trains: Callable[[SpyThread], bool]) -> list[SpyThread]:
    """The training and main threads, then one of each different stack, and only then a pool's many equal ones."""
    if len(threads) <= MAX_THREADS:
        return threads
    seen: Counter[object] = Counter()

    def priority(thread: SpyThread) -> tuple[object, ...]:
        is_essential = trains(thread) or thread.thread_name == "MainThread" or thread.owns_gil
        stack = tuple((frame.filename, frame.line) for frame in thread.frames)
        seen[stack] += 1
        return not is_essential, seen[stack], not any(map(_is_relevant, thread.frames))

    return sorted(threads, key=priority)[:MAX_THREADS]


def chosen_frames(frames: list[SpyFrame]) -> list[SpyFrame]:
    """The innermost ones, and the user's own from under a library's deep recursion."""
    if len(frames) <= MAX_FRAMES:
        return frames
    inner = MAX_FRAMES - _OUTER_FRAMES
    return frames[:inner] + [frame for frame in frames[inner:] if _is_relevant(frame)][:_OUTER_FRAMES]


def _is_relevant(frame: SpyFrame) -> bool:
    return origin(frame.filename) == USER or frame.function == LOADER_LOOP


def engine_call(thread: SpyThread) -> int | None:
    """The place among its frames of the innermost call of autograd's engine, if it has started a backward pass."""
    for place, frame in enumerate(thread.frames):
        # A script that calls the engine itself shows only by the probe's hook.
        if frame.function == "_engine_run_backward" or frame.filename.endswith(_BACKWARD_HOOKS):
            return place
    return None


def autograds_among(threads: list[SpyThread], autograd_ids: list[int]) -> list[SpyThread]:
    """Those of autograd's own threads that are in Python code, as in a hook or a custom function."""
    running = [thread for thread in threads if thread.frames]
    if known := [thread for thread in running if thread.os_thread_id in autograd_ids]:
        return known
    # The system's id is not always known. Then a thread will do that Python has not started, if it is the only one.
    foreign = [thread for thread in running if thread.os_thread_id is None and _is_foreign(thread)]
    return foreign if autograd_ids and len({thread.thread_id for thread in foreign}) == 1 else []


def _is_foreign(thread: SpyThread) -> bool:
    has_name = thread.thread_name and not thread.thread_name.startswith("Dummy-")
    return not has_name and not thread.frames[-1].filename.endswith("/threading.py")


def on_top_of(caller: SpyThread, autograd: SpyThread) -> SpyThread:
    """The one stack that a backward pass would have if it ran on the thread that started it."""
    frames = autograd.frames + caller.frames[engine_call(caller) :]
    return replace(caller, frames=frames, active=autograd.active, owns_gil=autograd.owns_gil)


def loader_workers(threads: list[SpyThread]) -> list[SpyThread]:
    """Those that are DataLoader workers, without the frames that a forked one still has of its parent."""
    workers = []
    for thread in threads:
        functions = [frame.function for frame in thread.frames]
        if LOADER_LOOP in functions:
            own = thread.frames[: functions.index(LOADER_LOOP) + 1]
            workers.append(replace(thread, thread_name="DataLoader worker", frames=own))
    sending = [replace(each, thread_name="DataLoader worker's sender") for each in threads if _is_sending(each)]
    return workers + sending if workers else []


def _is_sending(thread: SpyThread) -> bool:
    """The thread that pickles a worker's batches and writes them to the rank, unless it waits for the next."""
    return any(frame.function == "_feed" for frame in thread.frames) and thread.frames[0].function != "wait"


def shown(thread: SpyThread, role: str, runner: source_text.Runner, describe: Describe = source_text.frame) -> Thread:
    frames = tuple(describe(frame.filename, frame.line, frame.name, runner) for frame in chosen_frames(thread.frames))
    name = mask_text(thread.thread_name or "unnamed")[:200]
    return Thread(name, frames, role, thread.pid, thread.active, thread.owns_gil)
