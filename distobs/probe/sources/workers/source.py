"""Whether a worker is in a call or idle, which thread runs the call, and the exception that has left one."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator
from threading import get_ident, get_native_id
from time import monotonic

from distobs.model.frames.origin import is_actor_runtime
from distobs.probe.attachment import attachment
from distobs.probe.hooks import hidden_threads, interrupts, passive
from distobs.probe.hooks.patching import opaque
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.ray.worker import learn_group
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.exits import exits
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.workers import hand_overs
from distobs.probe.sources.workers.coroutines import Coroutines
from distobs.probe.sources.workers.dispatchers import Dispatchers, Doing, Stack, awaits_commands, own_part
from distobs.protocol import layout, slots
from distobs.protocol.layout import IDLE_SEEN_AT, IDLE_SINCE, PROGRESS_AT, RAISED_AT, WORKER
from distobs.protocol.shapes import RawFrame

MAX_THREADS = 256
MAX_CAUSES = 4
SHORT_MESSAGE = 300
CLEAN_UP_SECONDS = 30.0
SUSPENDED_FRAMES = 6
# A framework asks a call to stop with these, or a call says that it has no more to give.
_NO_FAILURES = ("StopIteration", "StopAsyncIteration", "GeneratorExit", "CancelledError", "TaskCancelledError")


def _stack_of(thread: int | None) -> Stack:
    return own_part(hidden_threads.places_of(thread or 0)[::-1])


def _native_id(thread: int | None) -> int | None:
    native: int | None = passive.fields(vars(threading)["_active"].get(thread)).get("_native_id")
    return native


def _passed_through(error: BaseException) -> Stack:
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(call_sites.traceback_of(error))]


def _is_failure(error: BaseException) -> bool:
    if passive.is_a(error, SystemExit):
        code = passive.stored(error, "code")
        return code is not None and passive.number(code) != 0
    return type(error).__name__ not in (*_NO_FAILURES, "AsyncioActorExit")


class Workers(Source):
    """Owns the cells that say whether the rank is idle. It does nothing in a rank that no dispatcher has called.

    The heartbeat thread looks twice a second, and a thread that hands over a result looks at once.
    """

    name = "workers"
    records = "Whether an actor or another worker is idle, and an exception that has left one of its calls"
    needs = HIDING

    def install(self) -> None:
        self._dispatchers = Dispatchers()
        self._coroutines = Coroutines()
        self._is_listening = False
        self._native_ids: dict[int, int] = {}  # of threads that `threading` may not know
        # Calls that were under way during another's step, such as a loop that monitors: by thread, or by task.
        self._beside: set[int] = set()
        self._looks = 0
        self._suspended: list[RawFrame] = []
        self._error_ended_work = False
        clock.on_mark.append(self._stepped)

    def resume(self) -> None:
        for cell in (WORKER, IDLE_SINCE, IDLE_SEEN_AT, RAISED_AT):
            recorder.cells[cell] = 0
        self._learn(trains=False)

    @opaque
    def _stepped(self, mark: slots.RawMark) -> None:
        try:
            if self.on:
                task = self._learn(trains=True)
                if recorder.cells[WORKER]:
                    self._beside = set(self._calls()) - {get_ident(), task}
        except Exception as error:
            self.fail(error)

    def _learn(self, trains: bool) -> int:
        """From the stack of this thread. Returns the id of its asyncio task, if any."""
        stack = _stack_of(get_ident())
        main = threading.main_thread().ident
        self._dispatchers.learn(stack)
        on_other_thread = get_ident() != main and (trains or self._dispatchers.doing(stack) is Doing.CALL)
        if self._dispatchers.is_framework(stack if get_ident() == main else _stack_of(main)):
            recorder.cells[WORKER] = layout.KEPT_ALIVE
        elif on_other_thread or self._dispatchers.has_loops:
            recorder.cells[WORKER] = recorder.cells[WORKER] or layout.OWN_SCRIPT
        else:
            return 0
        self._note_thread()
        if not self._is_listening:
            self._is_listening = True
            hand_overs.install(self._call_begins, self._result_handed_over, self._error_handed_over)
            attachment.periodic_tasks.append(self._beat)
            exits.before_exit.append(self._beat)
            clock.may_take_over = self._take_over
        return self._coroutines.learn()

    def _note_thread(self) -> None:
        if len(self._native_ids) >= MAX_THREADS:
            self._native_ids = {}
        self._native_ids[get_ident()] = get_native_id()

    @opaque
    def _call_begins(self) -> None:
        try:
            if self.on:
                self._note_thread()
                if self._was_idle():
                    self._note_idle(monotonic())
        except Exception as error:
            self.fail(error)

    @opaque
    def _take_over(self) -> bool:
        """A call makes its thread the training one, unless that is in the job's code itself."""
        try:
            if not self.on or clock.phase != layout.OTHER or self._is_busy(clock.thread):
                return False
            if not self._dispatchers.is_call(_stack_of(get_ident())):
                return False
            self._note_thread()
            clock.adopt_thread()
            return True
        except Exception as error:
            self.fail(error)
            return False

    def _is_busy(self, thread: int | None) -> bool:
        """Of the training thread. Once that has ended, any new thread may get its identifier."""
        native = _native_id(thread)
        if native and native != self._native_ids.get(thread or 0, native):
            return False
        return self._dispatchers.doing(_stack_of(thread)) is not Doing.NOTHING

    def _calls(self) -> Iterator[int]:
        """The threads that are in a call, and then the ids of the tasks that are."""
        for thread in hidden_threads.running_threads()[:MAX_THREADS]:
            if self._dispatchers.is_call(_stack_of(thread)):
                yield thread
        for task, stack in self._coroutines.stacks().items():
            if self._dispatchers.is_call(stack):
                yield task

    def _beat(self) -> None:
        try:
            if self.on and recorder.cells[WORKER]:
                self._look()
        except Exception as error:
            self.fail(error)

    def _look(self, returned: int | None = None) -> None:
        """`returned` is a thread that is known to be out of its call."""
        learn_group()
        self._looks = look = self._looks + 1
        now = monotonic()
        at_work = self._at_work(returned)
        if look != self._looks and (returned is None or at_work is not None):
            return  # another thread has looked meanwhile, and knows better
        cells = recorder.cells
        self._show_suspended(at_work)
        if at_work is not None:
            cells[IDLE_SINCE] = 0
            self._show(at_work)
            return
        main = threading.main_thread().ident
        may_tell = cells[WORKER] != layout.KEPT_ALIVE and (returned is not None or self._was_idle())
        if may_tell and self._dispatchers.takes_commands(_stack_of(main), has_replied=returned == main):
            cells[WORKER] = layout.KEPT_ALIVE
        self._note_idle(now)

    def _was_idle(self) -> bool:
        return recorder.cells[IDLE_SINCE] > 0 and recorder.cells[IDLE_SEEN_AT] >= recorder.cells[PROGRESS_AT]

    def _note_idle(self, now: float) -> None:
        cells = recorder.cells
        if not self._was_idle():
            cells[IDLE_SINCE] = now
        elif cells[layout.FIRST_STEP_AT]:
            cells[layout.IDLE_SECONDS] += max(0.0, now - cells[IDLE_SEEN_AT])
        cells[IDLE_SEEN_AT] = now

    def _at_work(self, returned: int | None) -> int | None:
        """A thread or task that does the job's work; None if the rank is idle."""
        main = threading.main_thread().ident
        cells = recorder.cells
        if cells[layout.PHASE] != layout.OTHER or cells[layout.WAIT_CALL]:
            return clock.thread
        if clock.thread != returned and self._is_busy(clock.thread):
            return clock.thread
        calls = set(self._calls()) - {returned}
        self._beside &= calls
        if own := calls - self._beside:
            return min(own)
        # A main thread that runs a script is at work too, unless it only waits for what to call next.
        if cells[WORKER] == layout.KEPT_ALIVE or main in (clock.thread, returned) or self._has_error():
            return None
        return None if awaits_commands(_stack_of(main)) else main

    def _show_suspended(self, at_work: int | None) -> None:
        """A call that waits in an `await` is on no stack that the agent can read."""
        stack = self._coroutines.stacks().get(at_work, []) if at_work and at_work != clock.thread else []
        places = [(code.co_filename[-400:], line or 0, code.co_name[:100]) for code, line in reversed(stack)]
        frames = call_sites.relevant_frames(places)
        if frames != self._suspended:
            self._suspended = frames
            recorder.publish(slots.SUSPENDED, frames[:SUSPENDED_FRAMES])

    def _show(self, thread: int) -> None:
        """Has the agent read that thread's stack as the training one's, though no hook may have run on it yet."""
        if native := _native_id(thread) or self._native_ids.get(thread):
            recorder.cells[layout.THREAD_IDENT] = thread
            recorder.cells[layout.THREAD] = native

    @opaque
    def _result_handed_over(self) -> None:
        try:
            if self.on and self._dispatchers.is_outside_the_call(sys._getframe()):
                self._note_error()
                self._look(returned=get_ident())
        except Exception as error:
            self.fail(error)

    @opaque
    def _error_handed_over(self) -> None:
        try:
            if self.on and self._dispatchers.is_outside_the_call(sys._getframe()) and self._note_error():
                self._look(returned=get_ident())
        except RecursionError as error:  # the script reports its own, with no room left for ours
            interrupts.pass_on(error)
        except Exception as error:
            self.fail(error)

    def _has_error(self) -> bool:
        return recorder.cells[RAISED_AT] > recorder.cells[PROGRESS_AT]

    def _note_error(self) -> bool:
        """Writes down the exception that this thread is handling, if that has left a call."""
        cells = recorder.cells
        error = self._escaped(sys.exc_info()[1])
        # One that has cut the training short says more than those of the clean-up that follows.
        is_clean_up = self._has_error() and self._error_ended_work and monotonic() - cells[RAISED_AT] < CLEAN_UP_SECONDS
        if error is None or is_clean_up:
            return False
        described = call_sites.describe_error(error, int(cells[layout.STEPS]))
        frames = described["frames"]
        while frames and is_actor_runtime(frames[-1][0]):
            frames.pop()
        if not recorder.publish(slots.FAILURE, described):
            described.update({"message": described["message"][:SHORT_MESSAGE], "causes": [], "frames": frames[:4]})
            described.pop("cause_frames", None)
            recorder.publish(slots.FAILURE, described)
        self._error_ended_work = cells[IDLE_SEEN_AT] < cells[PROGRESS_AT]
        cells[IDLE_SINCE] = 0  # the call may have been too short to be seen
        cells[RAISED_AT] = monotonic()
        return True

    def _escaped(self, error: BaseException | None) -> BaseException | None:
        """That one, or the one which a framework has wrapped in it, if it came out of the job's code."""
        if error is None:
            return None
        stack = _stack_of(get_ident())
        is_dispatched = self._dispatchers.doing(stack + _passed_through(error)) is Doing.CALL
        if not is_dispatched and get_ident() != clock.thread and not self._dispatchers.is_framework(stack):
            return None
        for _ in range(MAX_CAUSES):
            if error is None:
                break
            passed = _passed_through(error)
            if self._dispatchers.has_jobs_code(passed[1:]) and self._dispatchers.may_catch_for_a_caller(passed[0][0]):
                return error if _is_failure(error) else None
            error = call_sites.cause_of(error)
        return None


workers = Workers()
