"""Backward passes, the loss that they start from, and DDP's wait at their end."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import MethodType
from typing import Any, NamedTuple

import torch

from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.patching import opaque, set_on_class, wrap, wrapped
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.asides import asides
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import is_compiling, note_failure
from distobs.probe.sources.steps.loaders import loaders
from distobs.protocol import layout
from distobs.protocol.layout import BACKWARD, FORWARD, OP_WAIT_SECONDS, OTHER, PHASE_SECONDS, REDUCING_PASSES, WAIT

_ENGINE_PARAMETERS = (
    "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad",
)  # fmt: skip
_tracing = torch.compiler.is_dynamo_compiling


class _Lender(NamedTuple):
    """The training thread, while another one runs a backward pass for it."""

    ident: int | None
    native_id: float


class Backwards:
    """Times the training thread's backward passes, and hands their loss to `on_loss`.

    A training thread may leave its passes to another thread. That one is then the training thread while each lasts.
    """

    source: Source

    def __init__(self) -> None:
        self.on_loss: Callable[[Any], None] | None = None
        self.on_begin: Callable[[], None] | None = None  # of a pass that trains; set for a few steps at a time
        self.on_pass: Callable[[Any], None] | None = None  # the same, and told of its roots
        self.after_next: dict[Callable[[], None], None] = {}  # an ordered set; each is called once, after a pass
        self.passes = 0  # that train
        # Who started the latest pass that trains, and in which step.
        self._started_by = 0
        self.started_in: int | None = None
        self._lender: _Lender | None = None
        self._trains = False  # the pass that is under way

    @opaque
    def begin(self, thread: int, roots: Any, trains: bool) -> int | None:
        """`roots` holds the loss, if it holds one tensor."""
        if not self.source.on or is_compiling():
            return None
        try:
            if thread != clock.thread and not (trains and self._take_over()):
                return None
            if loaders.unsettled:
                loaders.settle()
            self._trains = trains
            if trains:
                if asides.open:
                    asides.note_training()
                self._started_by = thread
                self.started_in = clock.steps
                self.passes += 1
                if self.on_begin is not None:
                    self.on_begin()
                if self.on_pass is not None:
                    self.on_pass(roots)
                outermost = clock.phase != FORWARD or clock.steps_inside_forward
                if outermost and self.on_loss is not None and len(roots) == 1:
                    self.on_loss(roots[0])
            clock.in_backward = True
            return clock.switch(BACKWARD)
        except Exception as error:
            clock.in_backward = False
            self._hand_back()
            self.source.fail(error)
            return None

    def _take_over(self) -> bool:
        """Whether this thread's pass is the job's training, and no side line such as making adversarial data."""
        if torch._C._current_graph_task_id() != -1:  # a part of some other pass
            return False
        if clock.steps:
            starts_its_own = self._started_by == clock.thread and self.started_in in (clock.steps, clock.steps - 1)
            # BACKWARD is left over if the training thread entered a phase just as the previous pass began.
            if starts_its_own or clock.phase not in (OTHER, BACKWARD):
                return False
            self._lender = _Lender(clock.thread, recorder.cells[layout.THREAD])
            clock.phase = OTHER
        clock.adopt_thread()
        return True

    def _hand_back(self) -> None:
        if lender := self._lender:
            clock.thread = lender.ident
            recorder.cells[layout.THREAD_IDENT] = lender.ident or 0
            recorder.cells[layout.THREAD] = lender.native_id
            self._lender = None

    @opaque
    def end(self, left: int) -> None:
        try:
            clock.in_backward = False
            tail_at = clock.tail_at
            since = clock.since
            if tail_at < since:
                clock.switch(left)
            else:
                # DDP waits in C++, unseen: the time from its last bucket to here is that wait.
                cells = recorder.cells
                cells[PHASE_SECONDS + BACKWARD] += tail_at - since
                clock.phase = WAIT
                clock.since = tail_at
                recorder.event(since, tail_at - since, layout.PHASE_EVENT, BACKWARD, 0, clock.steps, 0, 0, 0)
                clock.switch(left)
                cells[OP_WAIT_SECONDS + clock.tail_op] += clock.since - tail_at
                cells[REDUCING_PASSES] += 1
            if self.after_next and self._trains:
                self._tell()
            if self._lender:
                self._hand_back()
        except Exception as failure:
            self.source.fail(failure)

    def _tell(self) -> None:
        calls = self.after_next
        self.after_next = {}
        for call in calls:
            call()

    @opaque
    def abandon(self, phase: int, error: BaseException) -> None:
        """The pass, or a signal handler inside one of the two methods above, has raised."""
        try:
            if clock.phase != phase:
                self.end(phase)
                note_failure(error)
            self._hand_back()
        except Exception as failure:
            self.source.fail(failure)


backwards = Backwards()


@opaque
def _given_loss(tensors: Any, gradients: Any) -> tuple[Any, ...]:
    """The loss among the arguments of the engine itself, which does not check that their shapes agree.

    Megatron-LM calls it so as to free each pipeline stage's output early, the last stage's loss too. What is left
    of that is a vector of one arbitrary element, so only a scalar with a scalar gradient can be believed.
    """
    if type(tensors) is not tuple or type(gradients) is not tuple or len(tensors) != 1:
        return ()
    with model_reading.unseen():
        for each in (*tensors, *gradients):
            if not passive.is_a(each, torch.Tensor) or model_reading.dimensions(each):
                return ()
    return tensors


@opaque
def _engine_pass(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], bool]:
    """The loss, and whether the pass trains, from the arguments of the engine itself."""
    given = dict(zip(_ENGINE_PARAMETERS, args, strict=False), **kwargs)
    flag = given.get("accumulate_grad")
    return _given_loss(given.get("tensors"), given.get("grad_tensors")), type(flag) in (bool, int) and bool(flag)


def _timed(original: Any, is_method: bool = False) -> Any:
    """The first argument is the engine for its own method, and the roots for torch's function around that."""

    def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _tracing() or clock.in_backward:
            return original(first, *args, **kwargs)
        phase = clock.phase
        thread = get_ident()
        try:
            if is_method:
                left = backwards.begin(thread, *_engine_pass(args, kwargs))
            else:
                left = backwards.begin(thread, first, kwargs.get("accumulate_grad", False))
            result = original(first, *args, **kwargs)
            if left is not None:
                backwards.end(left)
        except BaseException as error:
            if thread == clock.thread:
                clock.in_backward = False
                backwards.abandon(phase, error)
            raise
        return result

    return call


def hook_engine(kind: Any) -> None:
    """See the passes of those who call an engine of this class themselves.

    A pass that is already timed gets the engine's own method. So torch's functions still call that with no frame
    between, and the engine's warnings name the same file and line.
    """
    original = kind.run_backward
    hooked = wrapped(original, "run_backward", partial(_timed, is_method=True))
    vars(hooked)["_torchdynamo_disable"] = True  # the graph breaks once at its call, as at that of the original

    @opaque
    def choose(engine: Any) -> Any:
        if _tracing():  # making a method would be a second break
            return partial(hooked, engine)
        return MethodType(original if clock.in_backward else hooked, engine)

    class Method(property):
        """Can be called on the class too, as the method that it stands for."""

        __call__ = staticmethod(hooked)

    set_on_class(kind, "run_backward", Method(choose))


def install(source: Source) -> None:
    backwards.source = source
    # One level below `backward`: wrapping that adds a graph break where compiled code calls it.
    wrap(torch.autograd, "_engine_run_backward", _timed)
    hook_engine(torch._C._ImperativeEngine)
