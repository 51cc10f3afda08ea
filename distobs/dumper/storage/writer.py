"""The process's one background writer, and the bound on what waits for it."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from distobs.dumper import metrics
from distobs.dumper.storage.buffers import Buffer, PinnedBuffer, Pool
from distobs.model.text import plural
from distobs.probe.hooks import hidden_threads, interrupts
from distobs.probe.hooks.keep_alive import keep_forever
from distobs.probe.log import warn

MAX_QUEUED = 10_000
RECORD_BYTES = 1024  # what a record weighs without its value
IDLE_SECONDS = 60.0  # after which unused buffers are given up
EXIT_PATIENCE_SECONDS = 30.0  # without progress; a dead disk or GPU must not keep the process for ever
FORK_PATIENCE_SECONDS = 10.0

Work = Callable[[], object]


@dataclass(slots=True)
class Reservation:
    """A record's share of the memory, from before its value is copied until it is written."""

    bytes: int
    limit: int
    buffers: list[Buffer]


class Writer:
    """Owns the queue, the buffers and the thread that writes. Any thread may reserve, submit and flush."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self.queued = 0
        self.queued_bytes = 0
        self.progress = 0  # changes while anything is being written
        self.pool = Pool()
        self.lock = threading.RLock()
        self._freed = threading.Condition(self.lock)
        self._jobs: queue.SimpleQueue[tuple[Work, Reservation | None]] = queue.SimpleQueue()
        self._thread: int | None = None
        self._bell = hidden_threads.Bell(IDLE_SECONDS)
        self._exiting = False
        # A fork passes the turnstile first, so that a long queue cannot keep it from `_working`.
        self._turnstile = threading.RLock()
        self._working = threading.RLock()
        self._held_for_fork = threading.local()

    def before_fork(self) -> None:
        """Between records, or a child would inherit locks that saving takes, those of lazy imports among them."""
        locks = (self._turnstile, self._working)
        self._held_for_fork.locks = [lock for lock in locks if lock.acquire(timeout=FORK_PATIENCE_SECONDS / 2)]

    def after_fork_in_parent(self) -> None:
        for lock in vars(self._held_for_fork).pop("locks", ()):
            lock.release()

    def after_fork(self) -> None:
        """What is queued is the parent's to write. It is kept, since freeing pinned memory here would call CUDA."""
        keep_forever((self.pool, self._jobs))
        self._begin()

    def reserve(self, needs: Sequence[tuple[int, bool]], other_bytes: int, limit: int) -> Reservation:
        """Waits until buffers of these capacities, pinned or not, fit. A record above the limit goes alone."""
        reserved = Reservation(RECORD_BYTES + other_bytes, limit, [])
        for capacity, _ in needs:
            reserved.bytes += capacity
        with self.lock:
            if not self._fits(reserved):
                self._wait_for(reserved)
            self.queued += 1
            self.queued_bytes += reserved.bytes
            reused = [self.pool.take(capacity, pinned) for capacity, pinned in needs]
            if self.queued_bytes + self.pool.bytes > limit:
                self.pool.shrink(limit - self.queued_bytes, pinned_too=bool(needs))
        try:
            for buffer, (capacity, pinned) in zip(reused, needs, strict=True):
                reserved.buffers.append(buffer or (PinnedBuffer if pinned else Buffer)(capacity))
        except BaseException:
            self.cancel(reserved)
            raise
        if self.queued % 16 == 2:  # the writer keeps it exact, but may be stuck
            metrics.QUEUE_DEPTH.set(self.queued)
        return reserved

    def _fits(self, reserved: Reservation) -> bool:
        return not self.queued or (self.queued < MAX_QUEUED and self.queued_bytes + reserved.bytes <= reserved.limit)

    def _wait_for(self, reserved: Reservation) -> None:
        metrics.QUEUE_DEPTH.set(self.queued)
        while not self._fits(reserved) and threading.get_ident() != self._thread:
            began = monotonic()
            self._freed.wait(1.0)
            metrics.WAITED.add(monotonic() - began)

    def cancel(self, reserved: Reservation) -> None:
        reserved.buffers.clear()  # not for reuse: a copy into them may be under way
        self._release(reserved)

    def _release(self, reserved: Reservation) -> None:
        with self.lock:
            self.queued -= 1
            self.queued_bytes -= reserved.bytes
            while reserved.buffers:
                self.pool.give(reserved.buffers.pop())
            if self.queued_bytes + self.pool.bytes > reserved.limit:
                self.pool.shrink(reserved.limit - self.queued_bytes, pinned_too=False)
            metrics.QUEUE_DEPTH.set(self.queued)
            self._freed.notify_all()

    def submit(self, work: Work, reserved: Reservation | None = None) -> None:
        if self._thread is None and not self._start():
            self._do(work, reserved)
            return
        self._jobs.put((work, reserved))
        self._bell.ring()
        if self._exiting:
            self.finish()

    def _start(self) -> bool:
        with self.lock, interrupts.suppress(RuntimeError):  # no more threads, or none while the interpreter ends
            if self._thread is None:
                self._thread = hidden_threads.repeat_hidden(self._bell.wait, self._serve)
                # A forked multiprocessing child runs these finalizers, but no atexit handlers.
                multiprocessing.util.Finalize(None, self.finish, exitpriority=200)
        return self._thread is not None

    def _serve(self, called: bool) -> bool:
        with contextlib.suppress(queue.Empty):
            while True:
                self._do(*self._jobs.get_nowait())
        if not called:
            with self.lock:
                self.pool.shrink(0, pinned_too=False)
        hidden_threads.unlist()
        return True

    def _do(self, work: Work, reserved: Reservation | None) -> None:
        try:
            if reserved:
                for buffer in reserved.buffers:
                    buffer.wait()
            with self._turnstile:
                pass
            with self._working:
                work()
        except BaseException as error:  # callers wait for this thread, so nothing may end it
            if threading.get_ident() != self._thread:
                interrupts.pass_on(error)
            warn("dumper writer", f"the dumper's writer met {type(error).__name__}: {error}. Training goes on.")
        finally:
            self.progress += 1
            if reserved:
                self._release(reserved)

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for everything submitted so far. False if the time ran out."""
        if self._thread is None or self._thread == threading.get_ident():
            return True
        done = threading.Event()
        self._jobs.put((done.set, None))
        self._bell.ring()
        return done.wait(timeout)

    def finish(self) -> None:
        """At exit. Later dumps, from other exit handlers, are written before their call returns."""
        self._exiting = True
        while not self._jobs.empty() or self.queued:
            before = self.progress
            if self.flush(EXIT_PATIENCE_SECONDS):
                return
            if self.progress == before:
                lost = plural(self.queued, "record")
                warn("dumper exit", f"gave up on {lost}: nothing was written for {EXIT_PATIENCE_SECONDS:.0f} s.")
                keep_forever(self._jobs)
                self._jobs = queue.SimpleQueue()
                self._thread = None
                self.queued = 0
                self.queued_bytes = 0
                return


writer = Writer()
atexit.register(writer.finish)
os.register_at_fork(
    before=interrupts.fork_hook(writer.before_fork, repeatable=False),
    after_in_parent=interrupts.fork_hook(writer.after_fork_in_parent),
    after_in_child=interrupts.fork_hook(writer.after_fork),
)
