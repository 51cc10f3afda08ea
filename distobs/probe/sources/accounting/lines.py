"""Samples of the line that the training thread is at. Unlike py-spy's, they know the phase, and need no permission."""

from __future__ import annotations

import re
from collections import deque
from functools import lru_cache
from time import monotonic

from distobs.model.frames.origin import MACHINERY, is_probe, origin, site_of
from distobs.probe.attachment import attachment
from distobs.probe.hooks import hidden_threads
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.gc_pauses import gc_pauses
from distobs.probe.sources.steps.asides import asides
from distobs.protocol import layout, slots
from distobs.protocol.shapes import RawFrame
from distobs.protocol.slots import Activity, RawSample

KEPT_SAMPLES = 4  # the agent looks once a second, and there are two in a second
_PHASE_ACTIVITIES: dict[int, Activity] = {layout.OTHER: "script", layout.INPUT: "input", layout.WAIT: "communication"}
_ASIDE_ACTIVITIES: dict[int, Activity] = {layout.EVALUATION: "evaluation", layout.CHECKPOINT: "checkpoint"}
_COMPILING = re.compile(r"/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py$")
_SAVING_FOLDER = re.compile(r"/(torch/distributed/checkpoint|safetensors)/")
_SAVING_FUNCTION = re.compile(r"_?save_(checkpoint|pretrained|state)")
# Training that is in no phase: a loss function, clipping, a step that is compiled whole, DeepSpeed's own work.
_COMPUTING = re.compile(r"/torch/(nn/(functional\.py|utils/)|optim/|amp/|_dynamo/eval_frame\.py)|/deepspeed/runtime/")
_AFTER_COLLECTION_SECONDS = 0.02


@lru_cache(maxsize=4096)
def _sign(file: str, function: str) -> Activity | None:
    if function == "<module>":  # the file is only being imported
        return None
    if _COMPILING.search(file):
        return "compile"
    is_librarys = "-packages/" in file or origin(file) == MACHINERY
    if is_librarys and (_SAVING_FOLDER.search(file) or _SAVING_FUNCTION.fullmatch(function)):
        return "saving"
    if file.startswith("<frozen importlib"):
        return "imports"
    return "computing" if _COMPUTING.search(file) else None


def _activity(frames: list[RawFrame]) -> Activity:
    cells = recorder.cells
    signs = {_sign(file, function) for file, _, function in frames}
    phase = int(cells[layout.PHASE])
    if "compile" in signs:
        return "compile"
    if not cells[layout.FIRST_STEP_AT] and phase == layout.OTHER and not cells[layout.ASIDE]:
        return "imports" if "imports" in signs else "setup"
    aside = int(cells[layout.ASIDE])
    if phase == layout.OTHER and not asides.note_sample("saving" in signs) and aside == layout.EVALUATION:
        aside = layout.NO_ASIDE
    if aside:
        return _ASIDE_ACTIVITIES[aside]
    if phase in (layout.OTHER, layout.WAIT) and "saving" in signs:
        return "saving" if phase == layout.OTHER else "gathering"
    if phase == layout.OTHER and "computing" in signs:
        return "computing"
    return _PHASE_ACTIVITIES.get(phase, "compute")


def _callers(frames: list[RawFrame]) -> list[RawFrame]:
    """Those outside the outermost hook: the line that saves or evaluates says more than the model's own."""
    hooks = [depth for depth, frame in enumerate(frames) if is_probe(frame[0])]
    return frames[hooks[-1] :] if hooks else frames


class Lines(Source):
    """Runs on the heartbeat thread, and owns the latest samples."""

    name = "lines"
    records = "The line that the training thread is at, twice a second, for [the report](report.md)"

    def install(self) -> None:
        self._latest: deque[RawSample] = deque(maxlen=KEPT_SAMPLES)
        self._count = 0
        self._sampled_at = monotonic()
        attachment.periodic_tasks.append(self._sample)

    def _sample(self) -> None:
        try:
            if self.on:
                self._take()
        except Exception as error:
            self.fail(error)

    def _take(self) -> None:
        cells = recorder.cells
        now = monotonic()
        since = self._sampled_at
        self._sampled_at = now
        if cells[layout.IDLE_SINCE] and cells[layout.IDLE_SEEN_AT] >= cells[layout.PROGRESS_AT]:
            return  # a worker between calls is at no line of the job's
        places = hidden_threads.places_of(int(cells[layout.THREAD_IDENT]))
        frames = [(code.co_filename[-400:], line or 0, code.co_name[:100]) for code, line in places]
        if not frames:
            return
        activity = _activity(frames)
        if activity == "imports" and 0 < cells[layout.TORCH_IMPORTED_AT] < now:
            cells[layout.LATER_IMPORT_SECONDS] += now - max(since, cells[layout.TORCH_IMPORTED_AT])
        # The collector keeps the GIL, so a sample that was due meanwhile is taken just after it.
        gc_pauses.record()
        if now - cells[layout.COLLECTED_AT] < _AFTER_COLLECTION_SECONDS and cells[layout.FIRST_STEP_AT]:
            activity = "gc"
        if activity in _ASIDE_ACTIVITIES.values():
            frames = _callers(frames)
        self._count += 1
        self._latest.append(RawSample(self._count, activity, site_of(frames)))
        recorder.publish(slots.SAMPLES, list(self._latest))


lines = Lines()
