"""Checksums of a few training batches, which show whether replicas read the same samples, and the samplers' orders."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from distobs.probe.hooks import model_reading, passive
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.learning import batch_reading, replicas
from distobs.probe.sources.learning.passes import Passes, loader_frames
from distobs.probe.sources.numerics import Numerics, numerics
from distobs.probe.sources.steps.backward import backwards
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.probe.sources.steps.loaders import NO_BATCH, loaders
from distobs.protocol import layout, slots
from distobs.protocol.learning import RawData, RawDraw

DRAW_STEPS = 3
KEPT_DRAWS = 4
MOST_BATCHES = 16  # of one draw
SCALAR_BYTES = 64  # a forward pass may well reduce a loss or a count
_GATHERED_BYTES = layout.OP_BYTES + layout.COLLECTIVES.index("all_gather")
_EXCHANGED_BYTES = [
    layout.OP_BYTES + layout.COLLECTIVES.index(name) for name in ("all_reduce", "reduce_scatter", "all_to_all")
]
_REDUCED_BYTES = layout.OP_BYTES + layout.COLLECTIVES.index("all_reduce")
_LARGEST_RANK = 1 << 62


@dataclass
class _Draw:
    """A few steps in a row, from the first one's start until the last one's loss is known."""

    step: int
    batches: list[int] = field(default_factory=list)
    losses: int = 0
    loaded: list[batch_reading.Shape] = field(default_factory=list)
    is_altered: bool = False

    def result(self) -> RawDraw:
        return {
            "step": self.step,
            "batches": zlib.crc32(repr(self.batches).encode()),
            "losses": self.losses,
            "is_varied": len(set(self.batches)) > 1,
            "is_altered": self.is_altered,
        }


class Batches(Source):
    """Owns the draws and the passes. The steps' hooks call it on the training thread, and only when it has asked."""

    name = "batches"
    records = "Checksums of a few training batches, and the seed and epoch of a `DistributedSampler`"
    needs = Numerics.needs

    def __init__(self) -> None:
        super().__init__()
        self._passes = Passes()
        self._drawing: _Draw | None = None
        self._awaiting_losses: list[_Draw] = []
        self._data: RawData = {}
        self._published: RawData | None = None
        self._described_model = -1.0
        self._traits = replicas.ModelTraits()
        self._sent_before_call: float | None = None
        self._reduced_by_backward: float | None = None

    def install(self) -> None:
        loaders.on_batch = self._guarded(self._note_batch)
        self._on_call = self._guarded(self._note_call)
        self._on_backward_begin = self._guarded(self._note_backward_begin)
        self._on_backward = self._guarded(self._note_backward)
        self._on_step = self._guarded(self._note_step)
        self._on_loss = self._guarded(self._note_loss)
        clock.on_mark.append(self._guarded(self._begin_draw))

    def _guarded(self, method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            try:
                if self.on:
                    with model_reading.unseen():
                        method(*args)
                    self._ask_for_what_is_needed()
            except Exception as error:
                self.fail(error)

        return call

    def _ask_for_what_is_needed(self) -> None:
        is_watching = self._drawing is not None or bool(self._passes.undecided)
        loaders.wants_batches = is_watching or self._passes.wants_batches
        forwards.on_model_call = self._on_call if is_watching else None
        backwards.on_begin = self._on_backward_begin if self._drawing else None
        numerics.on_loss = self._on_loss if self._awaiting_losses else None
        if is_watching:
            backwards.after_next[self._on_backward] = None
        if self._drawing is None:
            clock.after_step.pop(self._on_step, None)
        else:
            clock.after_step[self._on_step] = None

    def _begin_draw(self, mark: slots.RawMark) -> None:
        """After a sampled step, so that the ranks agree. In a slow job every step is one, and only some will do."""
        if mark["step"] == 1:  # the steps may have been counted anew
            self._data["draws"] = []
            self._awaiting_losses = []
        has_peers = any(len(members) > 1 for members in channels.members.values())
        if has_peers and loaders.training and (mark["step"] == 1 or mark["step"] % (DRAW_STEPS + 1) == 0):
            self._describe_model()
            self._sent_before_call = None
            self._drawing = _Draw(mark["step"] + 1)
            self._awaiting_losses = [*self._awaiting_losses[1 - KEPT_DRAWS :], self._drawing]

    def _note_batch(self, iterator: dict[str, Any], batch: Any) -> None:
        if batch is NO_BATCH:
            self._passes.note_end(iterator)
            return
        was_comparing_workers = self._passes.wants_batches
        self._passes.note_batch(iterator, batch)
        if self._published is None or (was_comparing_workers and not self._passes.wants_batches):
            self._publish()
        draw = self._drawing
        if draw is None or id(iterator.get("_dataset")) not in loaders.training or len(draw.batches) >= MOST_BATCHES:
            return
        if (found := batch_reading.checksum(batch)) is not None:
            if not draw.batches:
                self._describe_loader(iterator)
            draw.batches.append(found)
            draw.loaded += batch_reading.shapes_in(batch)

    def _note_call(self, inputs: Any) -> None:
        if not torch.is_grad_enabled():
            self._passes.undecided = []
        elif draw := self._drawing:
            draw.is_altered |= batch_reading.is_altered(batch_reading.shapes_in(inputs), draw.loaded)
            self._sent_before_call = self._bytes_sent()

    def _note_backward_begin(self) -> None:
        if self._sent_before_call is not None:
            self._data["exchanges"] = self._bytes_sent() - self._sent_before_call > SCALAR_BYTES
            self._sent_before_call = None

    def _bytes_sent(self) -> float:
        """In the operations by which ranks could share the work on one batch."""
        gathers_anyway = self._data.get("groups") or self._traits.gathers_statistics
        gathered = 0.0 if gathers_anyway else recorder.cells[_GATHERED_BYTES]
        return gathered + sum(recorder.cells[cell] for cell in _EXCHANGED_BYTES)

    def _note_backward(self) -> None:
        self._reduced_by_backward = recorder.cells[_REDUCED_BYTES]
        if self._passes.undecided:
            self._passes.note_backward()
            self._publish()

    def _note_step(self) -> None:
        draw = self._drawing
        if draw is None or draw.step - 1 <= clock.steps < draw.step + DRAW_STEPS - 1:
            return
        self._drawing = None
        if self._reduced_by_backward is not None:
            reduced = recorder.cells[_REDUCED_BYTES] - self._reduced_by_backward
            self._data["averages_gradients"] = reduced >= channels.weight_count > 0

    def _note_loss(self, step: int, value: float) -> None:
        """A GPU's losses come late, but in order."""
        for draw in list(self._awaiting_losses):
            if step >= draw.step + DRAW_STEPS:
                self._awaiting_losses.remove(draw)
                self._finish(draw)
            elif step >= draw.step:
                draw.losses = zlib.crc32(struct.pack("d", value), draw.losses)

    def _finish(self, draw: _Draw) -> None:
        self._data["draws"] = [*self._data.get("draws", [])[1 - KEPT_DRAWS :], draw.result()]
        self._publish()

    def _describe_model(self) -> None:
        if self._described_model != recorder.cells[layout.MODELS]:
            self._described_model = recorder.cells[layout.MODELS]
            self._traits = replicas.model_traits()
        self._data["groups"] = replicas.fsdp_groups()
        if self._traits.has_dropout:
            self._data["noise"] = replicas.seed_checksum()

    def _describe_loader(self, iterator: dict[str, Any]) -> None:
        sampling = batch_reading.sampling_of(iterator)
        own = passive.fields(sampling.distributed)
        self._data["sampler"] = sampling.kind
        self._data["frames"] = loader_frames()
        self._data.pop("shard", None)
        if all(type(own.get(name)) is int and abs(own[name]) < _LARGEST_RANK for name in ("rank", "num_replicas")):
            self._data["shard"] = (own["rank"], own["num_replicas"])

    def _publish(self) -> None:
        data = self._data.copy()
        if twins := self._passes.twins:
            data["twin_workers"] = twins.workers
            data["frames"] = twins.frames
        if repeats := self._passes.repeats:
            data["repeats"] = repeats
        if data != self._published:
            self._published = data
            recorder.publish(slots.DATA, data)


batches = Batches()
