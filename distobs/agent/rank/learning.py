"""What a rank's file says about whether it learns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec

from distobs.agent.rank.file import RankFile
from distobs.diagnosis.learning.ranges import RangeTracker, StepValue
from distobs.model.frames.frame import Frames
from distobs.model.learning import Data, Draw, Idle, Learning, NonFinite, Repeats
from distobs.model.runs.work import Work, Workload
from distobs.protocol import layout, slots
from distobs.protocol.shapes import RawFrame

LOSS_FACTOR = 2.0
NORM_FACTOR = 10.0  # a healthy run's norm may well double
LEAST_IDLE_STEPS = 5  # fewer are not worth a place in the digest
_MOST_FLOPS = 9e23  # a digest with a larger figure is refused
_WRITER_LEAD = 16  # entries that may be overwritten while the ring is read


class _Series:
    """Reads one ring of values, and gives their tracker one for each step."""

    def __init__(self, cells: Sequence[float], ring: int, factor: float) -> None:
        self._cells = cells
        self._ring = ring
        self._factor = factor
        self._read = 0
        self._open: list[StepValue] = []  # those of the latest step, which may have more
        self.tracker = RangeTracker(factor)

    def begin_anew(self) -> None:
        self._open = []
        self.tracker = RangeTracker(self._factor)

    def read(self, now: float) -> None:
        count = int(self._cells[self._ring])
        for number in range(max(self._read, count - layout.RING_ENTRIES + _WRITER_LEAD), count):
            entry = self._ring + 1 + number % layout.RING_ENTRIES * layout.ENTRY_CELLS
            step, value, rate = self._cells[entry : entry + layout.ENTRY_CELLS]
            self._add(StepValue(max(0, int(step)), value, rate, now))
        self._read = max(0, count)

    def latest(self) -> Iterator[Sequence[float]]:
        """The steps and values that the ring holds, newest first."""
        count = int(self._cells[self._ring])
        for number in reversed(range(max(0, count - layout.RING_ENTRIES + _WRITER_LEAD), count)):
            entry = self._ring + 1 + number % layout.RING_ENTRIES * layout.ENTRY_CELLS
            yield self._cells[entry : entry + 2]

    def _add(self, reading: StepValue) -> None:
        if self._open and reading.step < self._open[0].step:  # the steps are counted anew
            self.begin_anew()
        elif self._open and reading.step > self._open[0].step:
            mean = sum(each.value for each in self._open) / len(self._open)
            self.tracker.add(self._open[0]._replace(value=mean))
            self._open = []
        if len(self._open) < layout.RING_ENTRIES:
            self._open.append(reading)


class LearningRecord:
    """Follows one rank's updates, data and losses. The agent's event loop owns it."""

    def __init__(self, file: RankFile, frames: Callable[[Sequence[RawFrame] | None], Frames]) -> None:
        self._file = file
        self._frames = frames
        self._loss = _Series(file.cells, layout.LOSS_RING, LOSS_FACTOR)
        self._norm = _Series(file.cells, layout.NORM_RING, NORM_FACTOR)
        self._models = 0.0
        self._optimizers = 0.0

    def observe(self, now: float) -> None:
        """Called once a second."""
        models = self._file.cells[layout.MODELS]
        optimizers = self._file.cells[layout.OPTIMIZERS]
        for series in (self._loss, self._norm):
            if optimizers != self._optimizers and self._optimizers:
                series.tracker.allow_a_new_start()
            series.read(now)
            if models != self._models and self._models:  # after the reading, some of which is of the old one
                series.begin_anew()
        self._models = models
        self._optimizers = optimizers

    def summary(self) -> Learning | None:
        found = Learning(self._idle(), self._data(), self._loss.tracker.excursion(), self._norm.tracker.excursion())
        trouble = self._file.slot(slots.NON_FINITE) or {}
        found.bad_gradient_step = None if trouble.get("scaler") else trouble.get("gradient_step")
        if found.idle or found.loss or found.gradient_norm or found.bad_gradient_step:
            found.frames = self._frames((self._file.slot(slots.LOSSES) or {}).get("frames"))
        elif not found.data:
            return None
        return found

    def work(self) -> Work | None:
        steps, samples, tokens, flops, passes = self._file.cells[layout.WORK : layout.WORK + layout.WORK_CELLS]
        workload = self._file.slot(slots.WORKLOAD)
        if steps <= 0 or workload is None or not self._is_on("work"):
            return None
        loss = self._step_loss(steps, passes, workload["sums_losses"])
        flops = min(flops * layout.FLOPS_UNIT, _MOST_FLOPS)
        return Work(int(steps), int(samples), int(tokens), flops, None if loss is None else repr(loss))

    def _step_loss(self, step: float, passes: float, is_sum: bool) -> float | None:
        """Of the latest step whose losses have all come: a GPU's come late. The ring has only finite ones."""
        cells = self._file.cells
        if cells[layout.LOSS_SEEN] and not math.isfinite(cells[layout.LOSS]):
            return cells[layout.LOSS]
        trouble = self._file.slot(slots.NON_FINITE) or {}
        if trouble.get("loss_step", 0) + trouble.get("streak", 0) > step:
            return math.nan
        partial = None
        for place, (number, entries) in enumerate(groupby(self._loss.latest(), key=itemgetter(0))):
            values = [value for _, value in entries]
            mean = sum(values) / len(values)
            if number <= step and (place or len(values) >= passes):
                is_cut_off = len(values) < passes and 2 * passes > layout.RING_ENTRIES - _WRITER_LEAD
                return mean * (passes if is_cut_off else len(values)) if is_sum else mean
            partial = mean * passes if is_sum else mean
        return partial

    def workload(self) -> Workload | None:
        raw = self._file.slot(slots.WORKLOAD)
        if raw is None:
            return None
        device = self._file.slot(slots.DEVICE)
        return Workload(
            raw["replicas"],
            raw["context"],
            raw["has_attention"],
            raw["has_frozen"],
            raw["precision"],
            device.get("name", "") if device else "",
            raw["peak_flops"],
        )

    def non_finite(self) -> NonFinite | None:
        raw = self._file.slot(slots.NON_FINITE)
        if not raw or not ("loss_step" in raw or "weights_step" in raw):
            return None
        frames = raw.get("frames") or (self._file.slot(slots.LOSSES) or {}).get("frames")
        return msgspec.convert({**raw, "frames": self._frames(frames)}, NonFinite)

    def _is_on(self, source: str) -> bool:
        """What a source said before it failed may no longer hold."""
        identity = self._file.slot(slots.IDENTITY)
        return identity is not None and source not in identity.get("blind", ())

    def _idle(self) -> Idle | None:
        raw = (self._file.slot(slots.UPDATES) or {}).get("idle")
        if raw is None or raw["steps"] < LEAST_IDLE_STEPS or not self._is_on("updates"):
            return None
        bad_since = (self._file.slot(slots.NON_FINITE) or {}).get("gradient_step")
        return msgspec.convert({**raw, "frames": self._frames(raw["frames"]), "bad_gradient_step": bad_since}, Idle)

    def _data(self) -> Data | None:
        raw = self._file.slot(slots.DATA)
        identity = self._file.slot(slots.IDENTITY)
        if not raw or identity is None or not self._is_on("batches"):
            return None
        data = msgspec.convert({key: raw.get(key) for key in raw.keys() - {"draws", "repeats", "frames"}}, Data)
        data.draws = [Draw(**draw) for draw in raw.get("draws", ())]
        if repeats := raw.get("repeats"):
            data.repeats = msgspec.convert({**repeats, "frames": self._frames(repeats["frames"])}, Repeats)
        # Every digest has this, and the lines are most of its size.
        if not identity["local_rank"] or data.twin_workers:
            data.frames = self._frames(raw.get("frames"))
        return data
