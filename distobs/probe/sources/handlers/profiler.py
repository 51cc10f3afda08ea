"""Runs torch's profiler for /profile. A process has only one, so ours gives way whenever the script wants it."""

from __future__ import annotations

import contextlib
import ctypes
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from distobs.probe.attachment import attachment
from distobs.probe.hooks.patching import wrap
from distobs.probe.sources.handlers.handler_server import HandlerReply, HandlerRequest

MAX_SECONDS = 60.0
_GIVE_WAY_SECONDS = 60.0  # the longest that the script waits for ours to write its trace
_SETTLE_SECONDS = 0.05
_ERRORS_ONLY = 2  # of c10's log levels


class Profiler:
    """Owns our use of the profiler. It records on a handler's thread, and the script's threads can end it early."""

    def __init__(self) -> None:
        self._running = threading.Lock()
        self._end_early = threading.Event()
        self._wanted_by_script = False
        self._closed = False

    def install(self) -> None:
        # With a schedule, the script's profiler is prepared steps before it starts, and torch has no flag for that.
        wrap(torch.autograd.profiler, "_prepare_profiler", self._giving_way)
        wrap(torch.autograd.profiler, "_run_on_profiler_start", self._giving_way)
        wrap(torch.autograd.profiler, "_run_on_profiler_stop", self._noting_the_end)

    def _giving_way(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._wanted_by_script = True
            self._end_ours(_GIVE_WAY_SECONDS)
            return original(*args, **kwargs)

        return wrapper

    def _noting_the_end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._wanted_by_script = False
            return original(*args, **kwargs)

        return wrapper

    def _end_ours(self, seconds: float) -> None:
        """Takes no lock, which an exception from a signal's handler could leave held."""
        deadline = time.monotonic() + seconds
        while self._running.locked() and time.monotonic() < deadline:
            self._end_early.set()
            time.sleep(0.01)

    def close(self, seconds: float) -> None:
        self._closed = True
        self._end_ours(seconds)

    def after_fork(self) -> None:
        self._running = threading.Lock()
        self._end_early = threading.Event()

    def take(self, request: HandlerRequest) -> HandlerReply:
        """On a handler's thread."""
        seconds = min(float(request.arguments.get("duration") or 1), MAX_SECONDS)
        if not self._running.acquire(blocking=False):
            return HandlerReply(409, b"a profiler is already running in this rank")
        try:
            if self._wanted_by_script or self._closed or torch.autograd.profiler._is_profiler_enabled:
                return HandlerReply(409, b"a profiler is already running in this rank")
            self._end_early.clear()
            return HandlerReply(200, self._record(seconds))
        finally:
            self._running.release()

    def _record(self, seconds: float) -> bytes:
        """Not through `torch.profiler`, which imports Inductor, sets flags that the script can read, and ends with a
        sync of this thread's device: GPU 0, in every rank."""
        api: Any = torch._C._profiler
        config = api.ProfilerConfig(
            state=api.ProfilerState.KINETO,
            report_input_shapes=True,
            profile_memory=False,
            with_stack=False,
            with_flops=False,
            with_modules=False,
            experimental_config=api._ExperimentalConfig(profile_all_threads=True),
        )
        activities = {api.ProfilerActivity.CPU}
        if torch.cuda.is_initialized():
            activities.add(api.ProfilerActivity.CUDA)
        torch.autograd._prepare_profiler(config, activities)
        torch.autograd._enable_profiler(config, activities)
        try:
            identity = attachment.identity
            place = {"rank": attachment.rank, "world_size": identity["world_size"] if identity else None}
            torch.autograd._add_metadata_json("distributedInfo", json.dumps(place))
            self._end_early.wait(seconds)
            # torch reads the threads' records without a lock, so those must first have stopped writing them.
            with without_cpp_warnings():
                torch.autograd._toggle_collection_dynamic(False, {api.ProfilerActivity.CPU})
            time.sleep(_SETTLE_SECONDS)
        finally:
            result = torch.autograd._disable_profiler()
        with tempfile.TemporaryDirectory(prefix="distobs-") as folder:
            result.save(f"{folder}/trace.json")
            return Path(folder, "trace.json").read_bytes()


@contextlib.contextmanager
def without_cpp_warnings() -> Iterator[None]:
    """For a call of ours that would print one on the script's stderr."""
    c10 = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in the libraries that this one needs
    if not hasattr(c10, "FLAGS_caffe2_log_level"):  # a build that logs through glog
        yield
        return
    level = ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level")
    before = level.value
    try:
        level.value = max(before, _ERRORS_ONLY)
        yield
    finally:
        level.value = before
