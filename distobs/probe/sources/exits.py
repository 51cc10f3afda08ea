"""How the process ends: its exception, its call to exit, or its stack at a crash in native code."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from distobs.model.frames.origin import is_actor_runtime
from distobs.probe.attachment import attachment
from distobs.probe.hooks import passive
from distobs.probe.hooks.stand_ins import listen
from distobs.probe.shm import call_sites, unused_parameters
from distobs.probe.shm.recorder import recorder
from distobs.probe.signal_pipe import SignalPipe
from distobs.probe.sources.base import Source
from distobs.protocol import layout, slots


def _uncaught_error() -> BaseException | None:
    """At an interactive prompt, the process goes on after one."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _is_multiprocessing(caller: FrameType | None) -> bool:
    return caller is not None and "multiprocessing" in caller.f_code.co_filename


class Exits(Source):
    """Owns the ending slot and the crash file. Its hooks run on the thread that exits."""

    name = "exits"
    records = "The exception, the call to exit, or the Python stack at a native crash"

    def __init__(self) -> None:
        super().__init__()
        self.before_exit: list[Callable[[], None]] = []
        self._ending: slots.RawEnding | None = None
        self._crash_file: int | None = None
        self._signal_pipe = SignalPipe()

    def install(self) -> None:
        listen(self._uncaught, (sys, "excepthook"), (sys, "__excepthook__"))
        listen(self._exit_called, (sys, "exit"))
        listen(self._exit_called, (os, "_exit"), (sys.modules["posix"], "_exit"))
        atexit.register(self._at_exit)

    def _uncaught(self, caller: FrameType | None, arguments: tuple[Any, ...]) -> None:
        """Scripts also call the hook, to print an error that they have caught."""
        error = _uncaught_error()
        if error is not None and any(argument is error for argument in arguments):
            self._note(error, fatal=True)

    def _exit_called(self, caller: FrameType | None, arguments: tuple[Any, ...]) -> None:
        """Launchers such as mp.spawn and Hydra catch the exception, and exit from their handler."""
        if caller is not None and is_actor_runtime(caller.f_code.co_filename):
            return  # it ends its workers in this way whatever has become of their calls
        given: Any = arguments[0] if arguments else None
        code = 0 if given is None else 1
        if passive.is_a(given, int):
            code = int.__and__(given, 255)
        self._note(sys.exc_info()[1], fatal=_is_multiprocessing(caller), caller=caller, code=code)

    def resume(self) -> None:
        self._ending = None
        if attachment.folder and (self._crash_file or not faulthandler.is_enabled()):
            path = attachment.folder / f"{attachment.file_stem}.crash"
            self._crash_file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            faulthandler.enable(self._crash_file, all_threads=False)
        if attachment.folder:
            self._signal_pipe.open(attachment.folder / f"{attachment.file_stem}{layout.SIGNALS_SUFFIX}")
        if util := sys.modules.get("multiprocessing.util"):
            # A forked multiprocessing child runs these finalizers, but no atexit handlers.
            util.Finalize(None, self._at_exit, exitpriority=100)

    def after_fork(self) -> None:
        """A forked child's crash is not its parent's."""
        self._signal_pipe.close()
        if self._crash_file and faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)

    def _note(
        self, error: BaseException | None, fatal: bool, caller: FrameType | None = None, code: int | None = None
    ) -> None:
        if not self.on:
            return
        try:
            # multiprocessing ends a child with an exit call of its own, after the one that tells why. So may atexit.
            adds_to_earlier = code is not None and (caller is None or _is_multiprocessing(caller))
            if self._ending is None or not adds_to_earlier:
                self._ending = {"at": time.monotonic()}
            ending = self._ending
            if error is not None and not passive.is_a(error, SystemExit):
                ending["error"] = call_sites.describe_error(error, int(recorder.cells[layout.STEPS]), fatal=fatal)
                if fatal and (unused := unused_parameters.names_in(error, ending["error"]["message"])):
                    ending["error"]["unused"] = unused
            if code is not None:
                stack = call_sites.stack(caller)
                frames = call_sites.relevant_frames(stack) if call_sites.relevant_frames(stack[:1]) else []
                ending |= {"exit_frames": frames, "called_exit": bool(frames), "code": code}
            recorder.publish(slots.ENDING, ending)
        except Exception as failure:
            self.fail(failure)

    def _at_exit(self) -> None:
        if not self.on:
            return
        try:
            for call in self.before_exit:
                call()
            recorder.cells[layout.EXITING] = 1
            ending = self._ending
            has_error = ending is not None and "error" in ending
            if ending and not has_error and ending["at"] < recorder.cells[layout.PROGRESS_AT]:
                self._ending = None  # that exit was caught
            # A script's own excepthook may have replaced ours.
            error = _uncaught_error() if sys.exc_info()[1] is None else sys.exc_info()[1]
            if not has_error and error is not None and not passive.is_a(error, SystemExit):
                self._note(error, fatal=True)
            self._ending = self._ending or {"at": time.monotonic()}
            self._ending["orderly"] = True
            recorder.publish(slots.ENDING, self._ending)
        except Exception as failure:
            self.fail(failure)

    def announce_wait(self) -> bool:
        """After `_at_exit`: has the agent take this rank for ended. False if its ending is not known."""
        if not self.on or self._ending is None:
            return False
        self._ending["waits"] = True
        recorder.publish(slots.ENDING, self._ending)
        return True


exits = Exits()
