"""The training thread's position: its phase, its step, and which steps are sampled."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from threading import get_ident, get_native_id, main_thread
from time import monotonic
from typing import Any

from distobs.model.catalogue import STEP_BUCKETS
from distobs.probe.shm.recorder import EVENT_SIZE, event_indexes, pack_event, recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.gc_pauses import gc_pauses
from distobs.protocol import layout, slots
from distobs.protocol.layout import (
    HEAD,
    OTHER,
    PHASE,
    PHASE_EVENT,
    PHASE_SECONDS,
    PROGRESS_AT,
    RING_AT,
    RING_EVENTS,
    STEP_AT,
    STEP_COUNTS,
    STEP_EVENT,
    STEP_SECONDS,
    STEPS,
)

SAMPLE_SECONDS = 2.0
KEPT_MARKS = 6
_OTHER_SECONDS = PHASE_SECONDS + OTHER
_INPUT_SECONDS = PHASE_SECONDS + layout.INPUT


class Clock:
    """Owns the cells of phases and steps, and the marks: what is noted of a sampled step. The training thread moves it.

    `switch` and `end_step` are the measured hot path: they write events themselves, and store a value twice in a line.
    """

    def __init__(self) -> None:
        self.source: Source | None = None  # that of the steps, once it is installed
        self.thread = main_thread().ident
        # Asked on any other thread; True if that has become the training one. Set in a worker, whose calls may move.
        self.may_take_over: Callable[[], bool] = bool
        self.phase = OTHER
        self.since = 0.0
        self.mode = layout.BY_FORWARD
        self.steps = 0
        self.batch = 0
        self.flags = 0
        self.in_backward = False
        self.steps_inside_forward = False  # as under Lightning's manual optimization, where DDP wraps the whole step
        # The last asynchronous operation of this backward pass: from then on, DDP only waits.
        self.tail_at = 0.0
        self.tail_op = 0
        self.on_switch: Callable[[int], None] | None = None  # set while the GPU times a step
        self.on_other_wait: Callable[[bool], None] | None = None  # another thread begins (True) or ends a wait
        self.on_tail: Callable[[], None] | None = None
        # Told of the training's operations before they are issued: the place in COLLECTIVES, and the first tensor.
        self.before_operation: Callable[[int, Any], None] | None = None
        self.on_step: Callable[[], None] | None = None
        self.on_recount: Callable[[], None] | None = None
        self.after_step: dict[Callable[[], None], None] = {}  # an ordered set
        self.on_mark: list[Callable[[slots.RawMark], None]] = []
        # The seconds of these two phases when the latest step ended: an evaluation is known only at its first pass.
        self.other_at_step = 0.0
        self.input_at_step = 0.0
        self._step_began = 0.0
        self._step_event = 0
        self._restart_sampling()

    def _restart_sampling(self) -> None:
        self.mark: slots.RawMark | None = {"step": 1}  # set during a sampled step
        self._marks: list[slots.RawMark] = []
        self._next_mark = 1
        self._marked_step = 0
        self._marked_at = 0.0

    @property
    def is_counting(self) -> bool:
        return self.source is not None and self.source.on

    def switch(self, phase: int) -> int:
        """Enter a phase, and return the one that is left. Only the training thread may call this."""
        now = monotonic()
        cells = recorder.cells
        left = self.phase
        since = self.since
        # Before any call, at which a signal handler could raise and have this time counted twice.
        self.phase = cells[PHASE] = phase
        self.since = cells[PROGRESS_AT] = now
        if since:
            cells[PHASE_SECONDS + left] += now - since
            if left:
                # Recorder.event, written out: between torch's operations, each call costs a round of cache misses.
                index = next(event_indexes)
                if not index & 7:  # readers look 16 events past the head
                    cells[HEAD] = index
                offset = RING_AT + index % RING_EVENTS * EVENT_SIZE
                pack_event(
                    recorder.memory, offset, since, now - since, PHASE_EVENT, left, 0, self.steps, 0, 0, 0, index
                )
        else:
            self._step_began = cells[layout.FIRST_PHASE_AT] = now
        if self.on_switch is not None:
            self.on_switch(phase)
        return left

    def return_to(self, phase: int) -> None:
        """After an exception, which may have come at any moment between a hook's start and its end."""
        if get_ident() != self.thread:
            return
        recorder.cells[layout.WAIT_CALL] = 0  # no hook hears of an operation that raises in C++
        if self.phase != phase:
            self.switch(phase)

    def adopt_thread(self) -> None:
        if self.thread != get_ident():
            self.thread = get_ident()
            recorder.cells[layout.THREAD_IDENT] = self.thread
            recorder.cells[layout.THREAD] = get_native_id()

    def count_by(self, mode: int) -> None:
        """A better definition of a step has turned up, so what was counted under the old one is void."""
        if mode > self.mode:
            self.mode = mode
            recorder.cells[layout.STEP_MODE] = mode
            self.count_again()

    def count_again(self) -> None:
        cells = recorder.cells
        if self.steps:
            if self.on_recount is not None:
                self.on_recount()
            self.steps = 0
            self.batch = 0
            for cell in (STEPS, STEP_AT, STEP_SECONDS, layout.BATCH, *range(STEP_COUNTS, layout.OP_COUNTS)):
                cells[cell] = 0
            self._restart_sampling()

    def end_step(self) -> None:
        """Call it right after a `switch`, whose time it takes."""
        if gc_pauses.unrecorded:
            gc_pauses.record()
        now = self.since
        began = self._step_began
        cells = recorder.cells
        seconds = now - began
        bucket = bisect_left(STEP_BUCKETS, seconds)
        index = cells[HEAD] = next(event_indexes)
        offset = RING_AT + index % RING_EVENTS * EVENT_SIZE
        # From here to the event there is no call, so a signal handler's exception leaves the step counted or not.
        self.steps = steps = self.steps + 1
        earlier = self._step_event
        self._step_event = index
        mark = self.mark
        self.mark = None
        try:
            pack_event(recorder.memory, offset, began, seconds, STEP_EVENT, 0, 0, steps, 0, 0, earlier, index)
        finally:
            cells[STEP_COUNTS + bucket] += 1
            cells[STEP_SECONDS] += seconds
            cells[STEP_AT] = self._step_began = now
            cells[STEPS] = steps
        self.other_at_step = cells[_OTHER_SECONDS]
        self.input_at_step = cells[_INPUT_SECONDS]
        if mark is not None:
            self._finish_mark(mark, now)
        if steps + 1 >= self._next_mark:
            self.mark = {"step": steps + 1}
        if self.on_step is not None:
            self.on_step()
        if self.after_step:
            for call in list(self.after_step):
                call()

    def _finish_mark(self, mark: slots.RawMark, now: float) -> None:
        for call in self.on_mark:
            call(mark)
        self._marks = [*self._marks[:1], *self._marks[1:][-KEPT_MARKS:], mark]
        self.publish_marks()
        # Periods are powers of two, so ranks that choose different ones still meet on common steps.
        pace = (now - self._marked_at) / (self.steps - self._marked_step)
        period = 1
        while period * pace < SAMPLE_SECONDS and 2 * period <= self.steps:
            period *= 2
        self._next_mark = (self.steps // period + 1) * period
        self._marked_step = self.steps
        self._marked_at = now

    def publish_marks(self) -> None:
        recorder.publish(slots.MARKS, self._marks)


clock = Clock()
