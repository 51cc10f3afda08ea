"""The part of a dumper that numbers records and sends them on: to the writer, or to `capture_output`."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from typing import Any, TextIO

from torch.utils.data import get_worker_info

from distobs.dumper.failures import Counts
from distobs.dumper.naming import process
from distobs.dumper.settings import Setup
from distobs.dumper.sglang import console, frameworks
from distobs.dumper.storage import value_copies
from distobs.dumper.storage.folder import Folder
from distobs.dumper.storage.records import Call, Record
from distobs.dumper.storage.writer import writer
from distobs.probe.hooks import interrupts

_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=interrupts.fork_hook(_after_fork))


class Recording:
    def __init__(self) -> None:
        self.index = 0
        self.counts = Counts()
        self.folder: Folder | None = None  # None until it is needed, and after a change of place
        self.captured: dict[str, dict[str, Any]] | None = None
        self.cleaned: set[object] = set()
        self._parallel: dict[str, Any] = {}
        self._parallel_key: object = None

    def folder_for(self, setup: Setup) -> Folder:
        position, folder = process.position(), self.folder
        if folder is None or folder.position is not position:
            folder = self.folder = Folder(setup, position)
        return folder

    def add(self, setup: Setup, call: Call, value: object) -> None:
        """Never raises."""
        try:
            self._add(setup, call, value)
        except Exception as error:
            self.counts.fail_with("capture", f"cannot dump {call.name!r}", error)

    def _add(self, setup: Setup, call: Call, value: object) -> None:
        config, folder, captured, stream = setup.config, self.folder_for(setup), self.captured, sys.stdout
        with _lock:
            index = self.index = self.index + 1
        # Asked again at each step, since a script may dump before its framework is set up.
        if (key := (call.step, folder)) != self._parallel_key:
            self._parallel, self._parallel_key = frameworks.parallel_meta(setup.older), key
        if worker := get_worker_info():  # all of a loader's workers have the same rank and count alike
            call.tags = call.tags | {"loader_worker": worker.id}
        record = Record(call, value, index, setup, folder, self._parallel, self.counts, time.time(), stream)
        if call.save and captured is not None:
            copied, shard = value_copies.cloned(value)
            captured[call.name] = {"value": record.dress(copied), "meta": record.meta(shard)}
        to_disk = call.save and config.enable_output_file and captured is None
        if to_disk and folder.stopped:
            self.counts.drop()
        elif to_disk or config.enable_output_console:
            if to_disk and config.cleanup_previous and not worker:
                self._clean_once(setup, folder)
            snapshot = value_copies.take(value, config.max_memory, config.stats_only)
            writer.submit(functools.partial(record.write, snapshot, to_disk), snapshot.room)
            if config.sync or (config.enable_output_console and _is_read_at_once(stream)):
                writer.flush()

    def _clean_once(self, setup: Setup, folder: Folder) -> None:
        config = setup.config
        if (place := (setup.older, config.dir, config.partial_name, config.exp_name)) not in self.cleaned:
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
