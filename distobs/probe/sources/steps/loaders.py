"""Time spent waiting for a DataLoader, and the batches and samples drawn from it."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.utils.data import BatchSampler

from distobs.probe.hooks import model_reading, passive
from distobs.probe.hooks.patching import opaque, wrap
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import BATCH, EPOCH_SHIFT, EPOCHS, FORWARDS, INPUT, LOADER_WORKERS, SAMPLES

NO_BATCH = object()
# Prefetching draws a batch or two ahead. A loader that gave more before a backward pass was evaluating, unless the
# model has yet to see them: Hugging Face's Trainer draws all of a step's batches first.
_MOST_BATCHES_BEFORE_BACKWARD = 3
_MOST_TRAINING_SETS = 64


def leading_size(value: Any, least_dimensions: int = 1, depth: int = 3) -> int:
    """The first dimension of the first tensor in a batch, or 0."""
    kind = type(value)
    if kind is torch.Tensor:
        if model_reading.in_function_mode():
            with model_reading.unseen():
                return leading_size(value, least_dimensions)
        shape: tuple[int, ...] = () if value.is_nested else value.shape
        return shape[0] if len(shape) >= least_dimensions else 0
    if not depth:
        return 0
    for count, item in enumerate(value if kind is tuple or kind is list else passive.contents(value)):
        if count == 8:
            break
        if size := leading_size(item, least_dimensions, depth - 1):
            return size
    return 0


def _replicas_of(batch_sampler: Any) -> int:
    count = passive.fields(passive.fields(batch_sampler).get("sampler")).get("num_replicas")
    return count if type(count) is int else 0


class Loaders:
    """Owns which data sets are trained on. Only the training thread uses it.

    Batches count as training batches once a backward pass has followed a batch of their data set.
    """

    source: Source
    iterator_fields: Callable[[Any], dict[str, Any]]

    def __init__(self) -> None:
        self.counts_samples = False
        self.training: set[int] = set()
        self.unsettled: dict[int, int] = {}
        self._forwards_before: dict[int, float] = {}  # an unsettled set's first batch
        self._workers: dict[int, float] = {}  # of an unsettled set's loader
        self._samples: dict[int, int] = {}  # that an unsettled set has given
        self._shards: dict[int, int] = {}  # of an unsettled set's sampler
        self.drawn = 0  # samples of training sets, since the reader last set this to 0
        self.batch_size = 0  # of the latest loader that has given those
        self.sampler_replicas = 0  # of a training set's DistributedSampler
        self.fetching = False
        # Told of an iterator's fields with its first batch and its end, and with every batch while that is wanted.
        self.on_batch: Callable[[dict[str, Any], Any], None] | None = None
        self.wants_batches = False

    @opaque
    def begin(self) -> None:
        try:
            self.fetching = True
            clock.switch(INPUT)
        except Exception as error:
            self.source.fail(error)

    @opaque
    def end(self, left: int, iterator: Any, batch: Any) -> None:
        """`batch` is `NO_BATCH` if the loader has run out."""
        self.fetching = False
        try:
            clock.switch(left)
            own = self.iterator_fields(iterator)
            dataset = id(own.get("_dataset"))
            if dataset in self.training:
                if batch is not NO_BATCH:
                    clock.batch = recorder.cells[BATCH] = clock.batch + 1  # the measured hot path
                else:
                    recorder.cells[EPOCHS] += 1
                    clock.flags = int(recorder.cells[EPOCHS]) << EPOCH_SHIFT
            elif batch is not NO_BATCH and len(self.unsettled) < _MOST_TRAINING_SETS:
                if dataset not in self.unsettled:
                    self._forwards_before[dataset] = recorder.cells[FORWARDS]
                    self._workers[dataset] = passive.number(own.get("_num_workers")) or 0
                    self._shards[dataset] = _replicas_of(own.get("_index_sampler"))
                self.unsettled[dataset] = self.unsettled.get(dataset, 0) + 1
            elif batch is NO_BATCH:  # a pass of its own, as for statistics
                self._forwards_before.pop(dataset, None)
            if (self.wants_batches or batch is NO_BATCH or own.get("_num_yielded") == 1) and self.on_batch is not None:
                self.on_batch(own, batch)
            if batch is NO_BATCH:
                return
            sampler = own.get("_index_sampler")
            full = sampler.batch_size if type(sampler) is BatchSampler else passive.stored(sampler, "batch_size")
            if type(full) is int and own.get("_auto_collation"):
                size = leading_size(batch)
                self.counts_samples = True
                size = size if 0 < size < full else full
                recorder.cells[SAMPLES] += size
                if dataset in self.training:
                    self.drawn += size
                    self.batch_size = full
                elif dataset in self.unsettled:
                    self._samples[dataset] = self._samples.get(dataset, 0) + size
        except Exception as error:
            self.source.fail(error)

    @opaque
    def abandon(self, phase: int) -> None:
        clock.return_to(phase)

    def settle(self) -> None:
        """Called when a backward pass begins."""
        for dataset, count in self.unsettled.items():
            drawn_ahead = recorder.cells[FORWARDS] - 1 == self._forwards_before.get(dataset)
            if count <= _MOST_BATCHES_BEFORE_BACKWARD or drawn_ahead:
                if len(self.training) >= _MOST_TRAINING_SETS:
                    self.training.pop()
                # Until the first one is known, forward passes stand in for batches.
                clock.batch = clock.batch + count if self.training else max(clock.batch, count)
                recorder.cells[BATCH] = clock.batch
                self.training.add(dataset)
                self.drawn += self._samples.get(dataset, 0)
                self.batch_size = self._samples.get(dataset, 0) // count
                self.sampler_replicas = self._shards[dataset]
                recorder.cells[LOADER_WORKERS] = self._workers[dataset] + 1  # 0 says that there is no loader
        self.unsettled.clear()
        self._workers.clear()
        self._samples.clear()
        self._shards.clear()
        self._forwards_before.clear()


loaders = Loaders()


def install(source: Source) -> None:
    loaders.source = source
    tracing = torch.compiler.is_dynamo_compiling

    def timed(original: Any) -> Any:
        def call(self: Any) -> Any:
            if tracing() or not source.on or loaders.fetching:
                return original(self)
            if get_ident() != clock.thread and not clock.may_take_over():
                return original(self)
            left = clock.phase
            try:
                try:
                    loaders.begin()
                    batch = original(self)
                except StopIteration:
                    loaders.end(left, self, NO_BATCH)
                    raise
                loaders.end(left, self, batch)
            except BaseException:
                loaders.fetching = False
                loaders.abandon(left)
                raise
            return batch

        return call

    iterators = torch.utils.data.dataloader._BaseDataLoaderIter
    loaders.iterator_fields = vars(iterators)["__dict__"].__get__
    wrap(iterators, "__next__", timed)
