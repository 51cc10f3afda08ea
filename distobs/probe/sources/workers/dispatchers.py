"""Tells the job's own code from that of whatever calls it. It looks at code objects alone, and keeps no frame."""

from __future__ import annotations

import dis
import re
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType

from distobs.model.frames.origin import MACHINERY, USER, is_actor_runtime, library_path, origin

Stack = list[tuple[CodeType, int | None]]  # code and line, the outermost first

MAX_LEARNED = 64
_POOLS = {("multiprocessing/pool.py", "worker"), ("concurrent/futures/process.py", "_process_worker")}
_PROCESS_START = ("multiprocessing/process.py", "_bootstrap")
_RECEIVING_NAME = re.compile(r"recv\w*|get|poll|accept|dequeue")
_QUEUES = ("queue.py", "multiprocessing/queues.py")
_PIPES = "multiprocessing/connection.py"
_EVENT_LOOP = ("selectors.py", "select")
_RPC_SERVER = ("torch/distributed/rpc/api.py", "shutdown")


class Doing(Enum):
    """What a thread's stack shows."""

    NOTHING = auto()  # it has none of the job's code, or waits in a command loop
    CALL = auto()  # the job's code, which a dispatcher has called
    SCRIPT = auto()  # the job's code, which runs of its own accord


def _name(code: CodeType) -> tuple[str, str]:
    return _library_path(code.co_filename), code.co_name


_library_path = lru_cache(maxsize=4096)(library_path)


def _package(code: CodeType) -> str:
    return _library_path(code.co_filename).partition("/")[0]


def _is_plumbing(code: CodeType) -> bool:
    return origin(code.co_filename) == MACHINERY or is_actor_runtime(code.co_filename)


def _is_known_dispatcher(code: CodeType) -> bool:
    return is_actor_runtime(code.co_filename) or _name(code) in _POOLS


def own_part(stack: Stack) -> Stack:
    """Without the frames that a forked process still has of its parent."""
    starts = [place for place, (code, _) in enumerate(stack) if _name(code) == _PROCESS_START]
    return stack[starts[-1] :] if starts else stack


@lru_cache(maxsize=256)
def _last_attribute(code: CodeType, line: int | None) -> str:
    """Of those that the line reads. A method that is written in C leaves no frame, and shows only by this name."""
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    reads = (each for each in dis.get_instructions(code) if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return ["", *(each.argval for each in reads if any(each.offset in span for span in spans))][-1]


@lru_cache(maxsize=256)
def _calls_what_it_is_told(code: CodeType) -> bool:
    """As in `getattr(worker, name)()` or `function(*arguments)`, in a function that also receives something."""
    if not any(map(_RECEIVING_NAME.fullmatch, code.co_names)):
        return False
    return "getattr" in code.co_names or dis.opmap["CALL_FUNCTION_EX"] in code.co_code[::2]


def _receives(stack: Stack, place: int) -> bool:
    """Whether that frame waits for a message. A `get` in another library, as of a URL, is work."""
    inner = [code for code, _ in stack[place + 1 :]]
    if any(origin(code.co_filename) == USER or "/torch/distributed/" in code.co_filename for code in inner):
        return False
    if not inner:
        return bool(_RECEIVING_NAME.fullmatch(_last_attribute(*stack[place])))
    file, function = _name(inner[0])
    return file in _QUEUES if function == "get" else bool(_RECEIVING_NAME.fullmatch(function))


def awaits_commands(stack: Stack) -> bool:
    """Of a main thread that runs a script, while another thread does the training."""
    inner = [_name(code) for code, _ in takewhile(lambda place: _is_plumbing(place[0]), reversed(stack))]
    if _RPC_SERVER in inner or (inner[:1] == [_EVENT_LOOP] and inner[-1][0].startswith("asyncio/")):
        return True
    return len(inner) < len(stack) and _receives(stack, len(stack) - len(inner) - 1)


class Dispatchers:
    """Owns the code that has been seen to call the job's. Any thread may use it.

    Actor runtimes and the standard library's process pools are known by their files. Any other is learned from the
    stack on which the rank joins its group or takes a step.
    """

    def __init__(self) -> None:
        self._pools: set[CodeType] = set()  # what calls the job's code on a thread of a pool
        self._libraries: set[CodeType] = set()  # all of an installed package's frames under the user's first
        self._loops: set[CodeType] = set()  # the job's own functions that take commands
        self._pipe_loops: set[CodeType] = set()  # a child process's first function, which may do so over a pipe
        self._packages: set[str] = set()  # that the job's own code is in, if it is installed

    @property
    def has_loops(self) -> bool:
        return bool(self._libraries or self._loops or self._pipe_loops)

    def learn(self, stack: Stack) -> None:
        if sum(map(len, (self._pools, self._libraries, self._loops, self._pipe_loops))) >= MAX_LEARNED:
            return
        codes = [code for code, _ in stack]
        base = list(takewhile(_is_plumbing, codes))
        own = [code for code in codes if not _is_plumbing(code)]
        if len(self._packages) < MAX_LEARNED:
            self._packages.update(map(_package, own))
        if not own or any(map(_is_known_dispatcher, base)):
            return
        if base and _name(base[-1])[0].startswith(("concurrent/futures/", "torch/distributed/rpc/")):
            self._pools.add(base[-1])
            return
        libraries = list(takewhile(lambda code: origin(code.co_filename) != USER, own))
        if len(libraries) < len(own) and any(map(_calls_what_it_is_told, libraries)):
            self._libraries.update(libraries)
        for caller, callee in pairwise(codes):
            is_direct = not _is_plumbing(caller) and not _is_plumbing(callee)
            is_named = callee.co_name in caller.co_names or callee.co_name in caller.co_varnames
            if is_direct and not is_named and _calls_what_it_is_told(caller):
                self._loops.add(caller)
        if base and _name(base[0]) == _PROCESS_START and "recv" in own[0].co_names:
            self._pipe_loops.add(own[0])

    def is_framework(self, stack: Stack) -> bool:
        """Whether an actor runtime or a process pool runs this thread, with no script under it."""
        return any(map(_is_known_dispatcher, takewhile(_is_plumbing, (code for code, _ in stack))))

    def doing(self, stack: Stack) -> Doing:
        codes = [code for code, _ in stack]
        base = list(takewhile(_is_plumbing, codes))
        if len(base) == len(codes):
            return Doing.NOTHING
        if any(_is_known_dispatcher(code) or code in self._pools for code in base):
            return Doing.CALL
        loops = [place for place, code in enumerate(codes) if self.is_loop(code)]
        if not loops:
            return Doing.SCRIPT
        last = loops[-1]
        is_at_pipe = any(_name(code)[0] == _PIPES for code in codes[last + 1 : last + 2])
        if _receives(stack, last) and (is_at_pipe or codes[last] not in self._pipe_loops - self._loops):
            return Doing.NOTHING
        return Doing.CALL

    def has_jobs_code(self, stack: Stack) -> bool:
        """A framework also runs libraries for ends of its own, as on a thread that reports metrics."""
        own = (code for code, _ in stack if not _is_plumbing(code))
        return any(origin(code.co_filename) == USER or _package(code) in self._packages for code in own)

    def is_call(self, stack: Stack) -> bool:
        return self.doing(stack) is Doing.CALL and self.has_jobs_code(stack)

    def is_loop(self, code: CodeType) -> bool:
        return code in self._loops or code in self._libraries or code in self._pipe_loops

    def is_outside_the_call(self, frame: FrameType | None) -> bool:
        """Whether the innermost code that is no plumbing, if there is any, is a command loop."""
        while frame is not None and _is_plumbing(frame.f_code):
            if _name(frame.f_code) == _PROCESS_START:
                return True
            frame = frame.f_back
        return frame is None or self.is_loop(frame.f_code)

    def may_catch_for_a_caller(self, code: CodeType) -> bool:
        return _is_plumbing(code) or self.is_loop(code)

    def takes_commands(self, main: Stack, has_replied: bool) -> bool:
        """Whether the main thread's stack shows beyond doubt that the process only does what it is told."""
        if has_replied:
            return any(code in self._loops for code, _ in main)
        if any(self.is_loop(code) for code, _ in main):
            return self.doing(main) is Doing.NOTHING
        return bool(main) and _name(main[0][0]) == _PROCESS_START and awaits_commands(main)
