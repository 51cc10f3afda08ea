"""Follows the passes over a loader: whether a sampler repeats its order, and whether workers repeat each other."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from distobs.probe.hooks import passive
from distobs.probe.shm import call_sites
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.learning.batch_reading import Sampling, checksum, sampling_of
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.loaders import loaders
from distobs.protocol.layout import FORWARDS, OPTIMIZERS
from distobs.protocol.learning import RawRepeats
from distobs.protocol.shapes import RawFrame

MOST_BATCHES_AHEAD = 3  # of the first backward pass, unless the model has yet to see them
WORKER_ROUNDS = 3
MOST_WORKERS = 64
MOST_LOADERS = 4
_LARGEST_EPOCH = 1 << 62


@dataclass(eq=False)
class Pass:
    """One iteration over a loader, from its first batch on."""

    iterator: int  # the id of its fields
    sampler: weakref.ref[Any] | None  # a DistributedSampler that shuffles
    order: tuple[int, int] | None  # its seed and epoch
    is_torchs: bool  # nothing but those two decides its order
    first_batch: int | None  # a checksum
    workers: int  # of an IterableDataset
    frames: list[RawFrame]
    step: int
    forwards: float
    optimizers: float = 0.0  # how many had been created
    repeated: RawRepeats | None = None
    has_advanced: bool = False  # the order has changed before
    drawn: int = 0
    ran_out: bool = False
    had_twin_workers: bool = False  # in the pass before, which holds until this one has shown otherwise
    by_workers: list[int | None] = field(default_factory=list)  # the first two workers' batches, round by round

    @property
    def wants_batches(self) -> bool:
        is_open = self.iterator != 0 and not self.ran_out
        return is_open and self.workers > 1 and self.drawn < (WORKER_ROUNDS - 1) * self.workers + 2

    @property
    def could_train(self) -> bool:
        """Asked at the first backward pass since it began."""
        return self.drawn <= MOST_BATCHES_AHEAD or recorder.cells[FORWARDS] - self.forwards <= 1

    @property
    def has_twin_workers(self) -> bool:
        if len(self.by_workers) < 2 * WORKER_ROUNDS:
            return self.had_twin_workers
        firsts = self.by_workers[::2]
        return firsts == self.by_workers[1::2] and None not in firsts and len(set(firsts)) == WORKER_ROUNDS

    def note(self, batch: Any) -> None:
        if self.wants_batches and self.drawn % self.workers < 2:
            self.by_workers.append(checksum(batch))
        self.drawn += 1

    def has_sampler_of(self, other: Pass) -> bool:
        own = self.sampler() if self.sampler else None
        return own is not None and other.sampler is not None and own is other.sampler()

    def follow(self, earlier: Pass) -> None:
        """A new optimizer is a new trial, which rightly begins with the same order."""
        self.had_twin_workers = self.workers > 1 and earlier.has_twin_workers
        if self.order is None or self.optimizers != earlier.optimizers:
            return
        self.has_advanced = earlier.has_advanced or self.order != earlier.order
        # A new sampler may be one for other data, and a subclass may shuffle in its own way. Then the batch tells.
        same_batch = self.first_batch is not None and self.first_batch == earlier.first_batch
        if self.order != earlier.order or not (same_batch or (self.is_torchs and self.has_sampler_of(earlier))):
            return
        if len(loaders.training) > 1 and not earlier.ran_out:  # it may be a peek at the evaluation's loader
            return
        before = earlier.repeated
        self.repeated = {
            "passes": before["passes"] + 1 if before else 2,
            "step": before["step"] if before else self.step,
            "epoch": self.order[1],
            "ran_out": earlier.ran_out or (before is not None and before["ran_out"]),
            "has_advanced": self.has_advanced,
            "frames": self.frames,
        }


def loader_frames() -> list[RawFrame]:
    return call_sites.relevant_frames(call_sites.stack(sys._getframe()))[:5]


def _order_of(sampling: Sampling) -> tuple[int, int] | None:
    own = passive.fields(sampling.distributed)
    seed = own.get("seed")
    epoch = own.get("epoch")
    if own.get("shuffle") is True and type(seed) is int and type(epoch) is int and abs(epoch) < _LARGEST_EPOCH:
        return seed, epoch
    return None


def begin_pass(iterator: dict[str, Any], batch: Any) -> Pass | None:
    """None if there is nothing to follow in this one."""
    sampling = sampling_of(iterator)
    order = _order_of(sampling)
    workers = iterator.get("_num_workers")
    if sampling.kind != "iterable" or type(workers) is not int or not 1 < workers <= MOST_WORKERS:
        workers = 0
    if order is None and not workers:
        return None
    return Pass(
        iterator=id(iterator),
        sampler=weakref.ref(sampling.distributed) if order else None,
        order=order,
        is_torchs=sampling.is_torchs,
        first_batch=checksum(batch),
        workers=workers,
        frames=loader_frames(),
        step=clock.steps + 1,
        forwards=recorder.cells[FORWARDS],
    )


class Passes:
    """Owns the passes that have just begun, and the latest one of each training loader. For the training thread.

    A pass trains if a backward pass follows its first batches, and the model is not first called without gradients.
    """

    def __init__(self) -> None:
        self.undecided: list[Pass] = []
        self._training: list[Pass] = []

    @property
    def wants_batches(self) -> bool:
        return bool(self.undecided) or any(each.wants_batches for each in self._training)

    @property
    def twins(self) -> Pass | None:
        return next((each for each in self._training if each.has_twin_workers), None)

    @property
    def repeats(self) -> RawRepeats | None:
        found = [each.repeated for each in self._training if each.repeated]
        return max(found, key=lambda repeats: repeats["passes"], default=None)

    def note_batch(self, iterator: dict[str, Any], batch: Any) -> None:
        if iterator.get("_num_yielded") == 1:
            for ended in self._of(iterator):
                ended.iterator = 0  # its workers persist, or this one has got its address
            if new := begin_pass(iterator, batch):
                others = [each for each in self.undecided if not new.has_sampler_of(each)]  # that one was a peek
                self.undecided = [*others[1 - MOST_LOADERS :], new]
        for each in self._of(iterator):
            each.note(batch)

    def note_end(self, iterator: dict[str, Any]) -> None:
        for each in self._of(iterator):
            each.ran_out = True
        self.undecided = [each for each in self.undecided if not each.ran_out]

    def note_backward(self) -> None:
        begun = self.undecided
        self.undecided = []
        for new in filter(lambda each: each.could_train, begun):
            new.optimizers = recorder.cells[OPTIMIZERS]
            same_sampler = [each for each in self._training if new.has_sampler_of(each)]
            earlier = next(iter(same_sampler or [each for each in self._training if each.frames == new.frames]), None)
            if earlier is not None:
                new.follow(earlier)
            others = [each for each in self._training if each is not earlier]
            self._training = [*others[1 - MOST_LOADERS :], new]

    def _of(self, iterator: dict[str, Any]) -> list[Pass]:
        return [each for each in (*self.undecided, *self._training) if each.iterator == id(iterator)]
