"""Time that is set aside from the steps: start-up, evaluation, checkpoints and compilation.

The phases go on counting all of it. This only notes how much of each was no training, so it costs a plain step nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic

from distobs.model.frames.origin import site_of
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.gc_pauses import gc_pauses
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout, slots
from distobs.protocol.layout import (
    ASIDE,
    ASIDE_FROM,
    CHECKPOINT,
    COMPILATION,
    EVALUATION,
    INPUT,
    NO_ASIDE,
    OTHER,
    PHASE_SECONDS,
    PHASES,
    START_UP,
    WAIT,
    aside_cell,
)
from distobs.protocol.slots import RawAsideSites, RawSite

MOST_SAVERS = 4
_HALF_A_SAMPLE = layout.HEARTBEAT_SECONDS / 2  # what a sample shows has, on average, begun this much earlier


def _totals() -> list[float]:
    """The seconds of each phase until this moment."""
    totals = list(recorder.cells[PHASE_SECONDS : PHASE_SECONDS + len(PHASES)])
    if clock.since:
        totals[clock.phase] += monotonic() - clock.since
    return totals


def _set_aside(phase: int) -> float:
    return sum(recorder.cells[aside_cell(kind, phase)] for kind in range(len(layout.ASIDES)))


def _site() -> RawSite:
    return site_of(call_sites.stack(sys._getframe()))


class Asides:
    """Owns the cells of the time that is set aside. The training thread calls all but `note_sample`."""

    def __init__(self) -> None:
        self.open = NO_ASIDE
        self._before_checkpoint = NO_ASIDE
        self._from = [0.0] * len(PHASES)  # the totals up to which the time has been booked
        self._sites: RawAsideSites = {"savers": []}
        self._evaluated_after = -1  # which step
        self._saved_after = -1
        self._usual_gap = 0.0  # what a step spends outside any phase, and has yet to be left to it
        self.is_in_eval_mode: Callable[[], bool] = bool  # the model, at this moment
        self._has_eval_mode = False  # the latest evaluation
        # When a sample last showed that no evaluation had begun, and first showed that one was over.
        self._not_begun_at = 0.0
        self._over_at = 0.0

    def _enter(self, kind: int, totals: list[float]) -> None:
        self._from = totals
        for phase, total in enumerate(totals):
            recorder.cells[ASIDE_FROM + phase] = total
        self.open = kind
        recorder.cells[ASIDE] = kind

    def _book(self, then: int, totals: list[float]) -> None:
        """Gives the time since the last booking to the aside that is open, and goes on with another."""
        kind = self.open
        earlier = self._from
        self._enter(then, totals)  # first, so that a signal handler's exception has no time booked twice
        if kind != NO_ASIDE:
            for phase in range(len(PHASES)):
                recorder.cells[aside_cell(kind, phase)] += totals[phase] - earlier[phase]

    def note_sample(self, is_saving: bool) -> bool:
        """On the heartbeat thread, outside the phases. True if an evaluation is under way.

        No hook sees `eval()` and `train()`, which some trainers call on every layer in every step.
        """
        if is_saving and self.open != CHECKPOINT:
            self._count_checkpoint()
        if self.open != EVALUATION:
            if is_saving or not self.is_in_eval_mode():
                self._not_begun_at = monotonic()
            return False
        if not self._over_at and (is_saving or (self._has_eval_mode and not self.is_in_eval_mode())):
            self._over_at = monotonic()
        return not self._over_at

    def note_evaluation(self, has_own_loader: bool, in_eval_mode: bool) -> None:
        """A forward pass of an evaluation begins. The first one takes the time since the step's end with it."""
        self._end_if_over()
        totals = _totals()
        if self.open == NO_ASIDE:
            start = totals.copy()
            if clock.steps and self._evaluated_after != clock.steps:
                start[OTHER] = max(self._from[OTHER], clock.other_at_step)
                if has_own_loader:
                    start[INPUT] = max(self._from[INPUT], clock.input_at_step)
                if in_eval_mode and self._not_begun_at > recorder.cells[layout.STEP_AT]:
                    since = max(0.0, monotonic() - self._not_begun_at - _HALF_A_SAMPLE)
                    start[OTHER] = max(start[OTHER], totals[OTHER] - since)
            self._usual_gap = max(0.0, start[OTHER] - _set_aside(OTHER)) / clock.steps if clock.steps else 0.0
            self._has_eval_mode = in_eval_mode
            self._over_at = 0.0
            self._enter(EVALUATION, start)
            self._count_evaluation()
        if self.open == EVALUATION:
            self._book(EVALUATION, totals)

    def _end_if_over(self) -> None:
        if self.open == EVALUATION and self._over_at:
            totals = _totals()
            totals[INPUT] = self._from[INPUT]
            totals[OTHER] = max(self._from[OTHER], totals[OTHER] - (monotonic() - self._over_at) - _HALF_A_SAMPLE)
            self._book(NO_ASIDE, totals)

    def _count_evaluation(self) -> None:
        if self._evaluated_after != clock.steps:
            self._evaluated_after = clock.steps
            recorder.cells[layout.EVALUATIONS] += 1
            if "evaluation" not in self._sites or self._is_rare(layout.EVALUATIONS):
                self._sites["evaluation"] = _site()
                recorder.publish(slots.ASIDE_SITES, self._sites)

    @staticmethod
    def _is_rare(counter: int) -> bool:
        """True at each power of two: walking the stack is too dear for a script that does this in every step."""
        return int(recorder.cells[counter]).bit_count() == 1

    def note_training(self) -> None:
        """A pass that trains begins. Its own batch, and what every step does outside the phases, were no evaluation."""
        self._end_if_over()
        if self.open != EVALUATION:
            return
        totals = _totals()
        booked = recorder.cells[aside_cell(EVALUATION, OTHER)]
        totals[INPUT] = self._from[INPUT]
        totals[OTHER] = max(totals[OTHER] - self._usual_gap, self._from[OTHER] - booked)
        if not clock.steps:  # start-up may have gone on since
            totals[OTHER] = self._from[OTHER]
            totals[WAIT] = self._from[WAIT]
        self._book(NO_ASIDE, totals)

    def _count_checkpoint(self) -> None:
        if self._saved_after != clock.steps:
            self._saved_after = clock.steps
            recorder.cells[layout.CHECKPOINTS] += 1

    def begin_checkpoint(self, saver: str) -> None:
        self._end_if_over()
        self._before_checkpoint = self.open
        self._book(CHECKPOINT, _totals())
        self._count_checkpoint()
        savers = self._sites["savers"]
        if (saver not in savers and len(savers) < MOST_SAVERS) or self._is_rare(layout.CHECKPOINTS):
            self._sites["savers"] = list(dict.fromkeys([*savers, saver]))[:MOST_SAVERS]
            self._sites["checkpoint"] = _site()
            recorder.publish(slots.ASIDE_SITES, self._sites)

    def end_checkpoint(self, worked: bool) -> None:
        if self.open == CHECKPOINT:
            self._book(self._before_checkpoint, _totals())
            if worked:
                recorder.cells[layout.SAVED_STEP] = clock.steps

    def note_compilation(self, seconds: float) -> None:
        """One has just ended, within the current phase."""
        if not clock.since:
            recorder.cells[layout.EARLY_COMPILE_SECONDS] += seconds
            return
        gc_pauses.take_back(monotonic() - seconds)
        recorder.cells[aside_cell(COMPILATION, clock.phase)] += seconds
        if self.open != NO_ASIDE:
            self._from[clock.phase] += seconds
            recorder.cells[ASIDE_FROM + clock.phase] += seconds

    def begin_again(self) -> None:
        """The passes that were taken for steps have trained nothing: an optimizer has only now turned up."""
        cells = recorder.cells
        totals = _totals()
        gc_pauses.take_back(0.0)
        for phase in range(len(PHASES)):
            cells[aside_cell(layout.COLLECTION, phase)] = 0
        for phase in (layout.FORWARD, INPUT):
            cells[aside_cell(EVALUATION, phase)] += totals[phase] - _set_aside(phase)
        cells[layout.EVALUATIONS] += 1
        cells[layout.FIRST_STEP_AT] = 0
        cells[layout.SAVED_STEP] = 0

    def end_start_up(self, mark: slots.RawMark) -> None:
        """Until the first step ends, whatever is outside the passes is start-up, and so is waiting for other ranks."""
        if mark["step"] != 1:
            return
        totals = _totals()
        for phase in (OTHER, WAIT):
            recorder.cells[aside_cell(START_UP, phase)] += totals[phase] - _set_aside(phase)
        recorder.cells[layout.FIRST_STEP_AT] = clock.since


asides = Asides()
