"""Tells the script's exceptions from the probe's own, and keeps them from being lost.

Python runs a signal handler on the main thread when a function is entered, a call returns or a loop turns, so also
inside a hook. What the handler raises there belongs to the script: every guard must let it through.
"""

from __future__ import annotations

import contextlib
import ctypes
import opcode
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType, TracebackType
from typing import Any, TypeVar

from distobs.model.frames.origin import MACHINERY, origin
from distobs.probe.hooks.keep_alive import keep_forever

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_VARARGS = 0x04  # inspect.CO_VARARGS
_AFTER_YIELD_FROM = 2  # with this argument, the RESUME that opens a function looks for no signal
_sheltered: set[CodeType] = set()


def is_interruption(error: BaseException) -> bool:
    """Whether it came from a signal handler, a debugger or another thread, and not from the code that was running."""
    if not isinstance(error, Exception):
        return True
    frames = []
    trace = error.__traceback__
    while trace is not None:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    others = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PACKAGE)]
    if any(map(_is_handler, others)):
        return True
    if BaseException.__dict__["args"].__get__(error):
        return False
    # One that another thread has sent has no frame and no arguments, and is of a class that our code never raises.
    package = str(type(error).__module__).partition(".")[0]
    is_the_scripts = package not in sys.stdlib_module_names and package not in ("torch", "distobs")
    is_a_timeout = type(error) is TimeoutError
    return (is_the_scripts or is_a_timeout) and all(origin(each.f_code.co_filename) == MACHINERY for each in others)


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupted. That still shows after it has put another in its place."""
    code = frame.f_code
    variables = frame.f_locals
    names = code.co_varnames[: code.co_argcount]
    arguments = [variables.get(name) for name in names]
    if code.co_flags & _VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if type(rest) is tuple:
            arguments += rest
    if any(type(argument) is FrameType for argument in arguments):
        return True
    if origin(code.co_filename) == MACHINERY:
        return False
    # As in `del signum, frame`, or `del frame`.
    deleted_its_frame = len(names) >= 2 and names[-1] not in variables
    deleted_its_frame = deleted_its_frame and type(variables.get(names[-2], 0)) is int
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    installed = [getattr(each, "__code__", None) for each in handlers if type(each) in (FunctionType, MethodType)]
    return deleted_its_frame or code in installed


def pass_on(error: BaseException) -> None:
    """The first statement of a guard that may run on the main thread."""
    if is_interruption(error):
        raise error


class suppress(contextlib.suppress):
    """Lets interruptions through. A handler's TimeoutError is an OSError, and torch's own raises a RuntimeError."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return error is not None and not is_interruption(error) and super().__exit__(kind, error, trace)


def sheltered(function: Function) -> Function:
    """For a function that C++ calls where it would run no Python, and cannot take an exception.

    No handler runs before its first `try`, and what it hands to `postpone` is raised only after it has returned.
    Python 3.10 has no RESUME, and looks for no signal before a `try` anyway.
    """
    code = bytearray(function.__code__.co_code)
    if "RESUME" in opcode.opmap:
        code[2 * code[::2].index(opcode.opmap["RESUME"]) + 1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    _sheltered.add(function.__code__)
    return function


class _Postponed:
    """Python runs a pending call where it would run a handler. The call is `bool(self)`, which raises."""

    def __init__(self, error: BaseException) -> None:
        self._errors = [error]

    def schedule(self) -> None:
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))

    def __bool__(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code not in _sheltered:
            frame = frame.f_back
        if frame is None:
            raise self._errors.pop()
        self.schedule()
        return False


def postpone(error: BaseException) -> None:
    """Raise it in the first Python code outside a sheltered function, where the handler would have run without us."""
    if threading.get_ident() != threading.main_thread().ident:
        raise error  # another thread sent it to this one, and pending calls reach only the main thread
    postponed = _Postponed(error)
    keep_forever(postponed)
    postponed.schedule()


def fork_hook(function: Callable[[], None], repeatable: bool = True) -> Callable[[], None]:
    """For `os.register_at_fork`, which discards what a hook raises. A child is often signalled as soon as it exists."""

    @sheltered
    def hook() -> None:
        try:
            function()
        except BaseException as error:
            if not is_interruption(error):
                raise
            if repeatable:
                function()
            postpone(error)

    return hook
