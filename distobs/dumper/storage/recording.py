"""The part of a dumper that numbers records and sends them on: to the writer, or to `capture_output`."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any, TextIO

from torch.utils.data import get_worker_info

from distobs.dumper import metrics
from distobs.dumper.failures import Counts
from distobs.dumper.naming import process
from distobs.dumper.settings import Setup
from distobs.dumper.sglang import console, frameworks
from distobs.dumper.storage import value_copies
from distobs.dumper.storage.folder import Folder
from distobs.dumper.storage.records import DumpCall, PendingRecord
from distobs.dumper.storage.shards import place_of
from distobs.dumper.storage.writer import writer


class Recording:
    """Owns one dumper's count of records, its totals and its folder. Any thread that dumps uses it."""

    def __init__(self) -> None:
        self.index = 0
        self.counts = Counts()
        self.folder: Folder | None = None  # None until it is needed, and after a change of place
        self.captured: dict[str, dict[str, Any]] | None = None
        self.cleaned: set[object] = set()
        self._parallel: dict[str, Any] = {}
        self._parallel_key: object = None

    def folder_for(self, setup: Setup) -> Folder:
        position = process.position()
        folder = self.folder
        if folder is None or folder.position is not position:
            folder = Folder(setup, position)
            self.folder = folder
            metrics.start_at_zero()
        return folder

    def add(self, setup: Setup, call: DumpCall, value: object) -> None:
        """Never raises."""
        try:
            self._add(setup, call, value)
        except Exception as error:
            self.counts.fail_with("capture", f"cannot dump {call.name!r}", error)

    def _add(self, setup: Setup, call: DumpCall, value: object) -> None:
        config = setup.config
        folder = self.folder_for(setup)
        captured = self.captured
        with writer.lock:  # a lock of our own would have to be renewed after a fork too
            self.index += 1
            index = self.index
        # Asked again at each step, since a script may dump before its framework is set up.
        if self._parallel_key != (call.step, folder):
            self._parallel = frameworks.parallel_meta(setup.older)
            self._parallel_key = (call.step, folder)
        if worker := get_worker_info():  # all of a loader's workers have the same rank and count alike
            call.tags = call.tags | {"loader_worker": worker.id}
        record = PendingRecord(call, index, setup, folder, self._parallel, self.counts, time.time(), sys.stdout)
        record.describe(value)
        if call.save and captured is not None:
            with value_copies.unobserved():
                copied = record.dress(value_copies.cloned(value))
                captured[call.name] = {"value": copied, "meta": record.meta(place_of(value) or call.shard)}
        to_disk = call.save and config.enable_output_file and captured is None
        if to_disk and folder.stopped:
            self.counts.drop()
        elif to_disk or config.enable_output_console:
            if to_disk and config.cleanup_previous and not worker:
                self._clean_once(setup, folder)
            copy = value_copies.take(value, config.max_memory, config.stats_only)
            writer.submit(functools.partial(record.write, copy, to_disk), copy.reservation)
            if config.sync or (config.enable_output_console and _is_read_at_once(record.stream)):
                writer.flush()

    def _clean_once(self, setup: Setup, folder: Folder) -> None:
        place = (setup.older, setup.config.dir, setup.config.partial_name, setup.config.exp_name)
        if place not in self.cleaned:
            self.cleaned.add(place)
            writer.submit(functools.partial(self._clean, folder))

    def _clean(self, folder: Folder) -> None:
        try:
            folder.clean()
        except OSError as error:
            self.counts.fail_with("cleanup", f"cannot delete the earlier dumps in {folder.path}", error)

    def announce(self, setup: Setup, step: int) -> None:
        """In its place among the records' lines. It also has the run named while every rank is still there."""
        stream = sys.stdout
        line = console.step_line(setup.older, self.folder_for(setup).position.rank, time.time(), step)
        if not writer.queued:
            console.say(stream, line)
            return
        writer.submit(functools.partial(console.say, stream, line), writer.reserve((), 0, setup.config.max_memory))
        if _is_read_at_once(stream):
            writer.flush()


def _is_read_at_once(stream: TextIO | None) -> bool:
    """Whoever collects the output in memory expects it there when the call returns."""
    return hasattr(stream, "getvalue")
