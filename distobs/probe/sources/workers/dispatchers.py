"""Tells the job's own code from that of whatever calls it. It looks at code objects alone, and keeps no frame."""

from __future__ import annotations

from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType

from distobs.model.frames.origin import MACHINERY, USER, is_actor_runtime, library_path, origin
from distobs.probe.sources.workers.bytecode import RECEIVING_NAME, last_attribute, looks_up_commands, may_take_commands

Stack = list[tuple[CodeType, int | None]]  # code and line, the outermost first

MAX_LEARNED = 64
_POOLS = {("multiprocessing/pool.py", "worker"), ("concurrent/futures/process.py", "_process_worker")}
_PROCESS_START = ("multiprocessing/process.py", "_bootstrap")
_PROCESS_QUEUE = "multiprocessing/queues.py"
_QUEUES = ("queue.py", _PROCESS_QUEUE)
_PIPES = "multiprocessing/connection.py"
_EVENT_LOOP = ("selectors.py", "select")
_AFTER_A_CALL = ("concurrent/futures/_base.py", "_invoke_callbacks")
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


def _receives(stack: Stack, place: int) -> bool:
    """Whether that frame waits for a message. A `get` in another library, as of a URL, is work."""
    inner = [code for code, _ in stack[place + 1 :]]
    if any(origin(code.co_filename) == USER or "/torch/distributed/" in code.co_filename for code in inner):
        return False
    if not inner:
        return bool(RECEIVING_NAME.fullmatch(last_attribute(*stack[place])))
    file, function = _name(inner[0])
    return file in _QUEUES if function == "get" else bool(RECEIVING_NAME.fullmatch(function))


def awaits_commands(stack: Stack) -> bool:
    """Of a main thread that runs a script, while another thread does the training."""
    inner = [_name(code) for code, _ in takewhile(lambda place: _is_plumbing(place[0]), reversed(stack))]
    if _RPC_SERVER in inner or (inner[:1] == [_EVENT_LOOP] and inner[-1][0].startswith("asyncio/")):
        return True
    place = len(stack) - len(inner) - 1
    if place < 0 or not _receives(stack, place):
        return False
    file, function = inner[-1] if inner else ("", last_attribute(*stack[place]))
    # A queue that the script fills itself more often holds batches than commands.
    is_from_parent = file == _PROCESS_QUEUE and _name(stack[0][0]) == _PROCESS_START
    return function != "get" or is_from_parent or looks_up_commands(stack[place][0])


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
        self._callees: dict[tuple[CodeType, int | None], CodeType] = {}  # what a line that may be one's called first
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
        if len(libraries) < len(own) and any(map(may_take_commands, libraries)):
            self._libraries.update(libraries)
        for (caller, line), (callee, _) in pairwise(stack):
            if not _is_plumbing(caller) and not _is_plumbing(callee) and self._obeys(caller, line, callee):
                self._loops.add(caller)
        if base and _name(base[0]) == _PROCESS_START and "recv" in own[0].co_names:
            self._pipe_loops.add(own[0])

    def _obeys(self, caller: CodeType, line: int | None, callee: CodeType) -> bool:
        """Whether that line calls what a message names: it looks the function up, or has called another before."""
        names = (caller.co_names, caller.co_varnames, caller.co_freevars, caller.co_cellvars)
        if not may_take_commands(caller) or any(callee.co_name in each for each in names):
            return False
        if len(self._callees) < MAX_LEARNED:
            self._callees.setdefault((caller, line), callee)
        return looks_up_commands(caller, line) or self._callees.get((caller, line), callee) != callee

    def is_framework(self, stack: Stack) -> bool:
        """Whether an actor runtime or a process pool runs this thread, with no script under it."""
        return any(map(_is_known_dispatcher, takewhile(_is_plumbing, (code for code, _ in stack))))

    def doing(self, stack: Stack) -> Doing:
        codes = [code for code, _ in stack]
        base = list(takewhile(_is_plumbing, codes))
        # A future's callback may send the reply, upon which the driver may end the worker at once.
        if len(base) == len(codes) or _AFTER_A_CALL in map(_name, base):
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
