"""What this rank has compiled, function by function: the document behind /compile."""

from __future__ import annotations

import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.compile.dynamo_messages import resumed_function
from distobs.protocol import slots
from distobs.protocol.compile_report import (
    CompileCosts,
    CompiledFunction,
    CompileFailure,
    CompileReport,
    FailedGuard,
    GraphBreak,
    OpenCompilation,
    PastCompilation,
)

MAX_FUNCTIONS = 1024
MAX_HISTORY = 8  # of a function's compilations, the first and the latest
MAX_LISTED = 8  # of its guards, graph breaks, failures and cache bypasses
MAX_IN_PROGRESS = 4
_BYTES_FOR_FUNCTIONS = slots.COMPILE_REPORT.size - 8192

Item = TypeVar("Item")


class FunctionPlace(NamedTuple):
    file: str
    line: int
    name: str


@dataclass
class Compilation:
    id: str
    kind: str  # first, recompile, backward, runtime, or limit when torch refused to compile again
    place: FunctionPlace | None
    step: int
    seconds: float
    stages: dict[str, float]
    caches: Counter[str] = field(default_factory=Counter)  # hit, miss and bypass
    guard: FailedGuard | None = None
    failure: CompileFailure | None = None
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    bypasses: list[str] = field(default_factory=list)


def _no_costs() -> CompileCosts:
    return {"compilations": 0, "recompiles": 0, "failed": 0, "seconds": 0.0, "lost_seconds": 0.0}


def _count(counts: CompileCosts, done: Compilation) -> None:
    if done.kind in ("first", "recompile"):
        counts["compilations"] += 1
    if done.kind == "recompile":
        counts["recompiles"] += 1
    if done.failure:
        counts["failed"] += 1
    counts["seconds"] += done.seconds
    if done.failure or done.kind in ("recompile", "limit"):
        counts["lost_seconds"] += done.seconds


def _note(listed: list[Item], *items: Item | None) -> None:
    for item in items:
        if item and item not in listed:
            listed.append(item)
            del listed[:-MAX_LISTED]


class ReportBuilder:
    """Owns the report's slot. Any thread that compiles may add to it, under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.in_progress: dict[int, OpenCompilation] = {}  # by thread
        self.unreported = 0
        self._totals = _no_costs()
        self._stages: dict[str, float] = {}
        self._functions: dict[FunctionPlace, CompiledFunction] = {}
        self._sizes: dict[FunctionPlace, int] = {}
        self._overflowed = False
        self._shown: list[CompiledFunction] = []

    def function_at(self, place: FunctionPlace) -> FunctionPlace:
        """The code after a graph break belongs to the function that it carries on."""
        file, line, name = place
        resumed = resumed_function(name)
        if not resumed:
            return place
        with self.lock:
            known = [each for each in self._functions if each.file == file and each.name == resumed]
        return max((each for each in known if each.line <= line), default=FunctionPlace(file, line, resumed))

    def add(self, done: Compilation) -> None:
        with self.lock:
            _count(self._totals, done)
            for stage, seconds in done.stages.items():
                self._stages[stage] = self._stages.get(stage, 0.0) + seconds
            if done.place:
                place = self.function_at(done.place)
                if place in self._functions or len(self._functions) < MAX_FUNCTIONS:
                    self._add_to(place, done)
                    self._choose()
                else:
                    self._overflowed = True
            self.publish()

    def _add_to(self, place: FunctionPlace, done: Compilation) -> None:
        if place not in self._functions:
            self._functions[place] = {
                "file": place.file, "line": place.line, "name": place.name, "gave_up": False, "caches": {},
                **_no_costs(), "history": [], "guards": [], "graph_breaks": [], "failures": [], "bypasses": [],
            }  # fmt: skip
        function = self._functions[place]
        _count(function, done)
        function["gave_up"] |= done.kind == "limit"
        function["caches"] = dict(Counter(function["caches"]) + done.caches)
        _note(function["guards"], done.guard)
        _note(function["failures"], done.failure)
        _note(function["graph_breaks"], *done.graph_breaks)
        _note(function["bypasses"], *done.bypasses)
        if done.kind != "runtime":
            entry = PastCompilation(
                id=done.id,
                kind=done.kind,
                step=done.step,
                seconds=round(done.seconds, 4),
                from_line=done.place.line if done.place and resumed_function(done.place.name) else None,
                guard=done.guard["condition"] if done.guard else None,
                failure=done.failure["type"] if done.failure else None,
            )
            function["history"].append(entry)
            del function["history"][1 : 1 - MAX_HISTORY]
        self._sizes[place] = len(json.dumps(function, separators=(",", ":"))) + 1

    def _choose(self) -> None:
        """As many functions as the slot holds, the troubled and the costly first."""

        def weight(place: FunctionPlace) -> tuple[bool, float, float]:
            function = self._functions[place]
            return bool(function["gave_up"] or function["failed"]), function["lost_seconds"], function["seconds"]

        free_bytes = _BYTES_FOR_FUNCTIONS
        self._shown = []
        for place in sorted(self._functions, key=weight, reverse=True):
            if self._sizes[place] <= free_bytes:
                free_bytes -= self._sizes[place]
                self._shown.append(self._functions[place])

    def publish(self) -> None:
        with self.lock:
            document: CompileReport = {
                **self._totals,
                "stages": self._stages,
                "functions": self._shown,
                "whole": len(self._shown) == len(self._functions) and not self._overflowed,
                "unreported": self.unreported,
                "in_progress": list(self.in_progress.values())[:MAX_IN_PROGRESS],
            }
            if not recorder.publish(slots.COMPILE_REPORT, document):
                recorder.publish(slots.COMPILE_REPORT, document | {"in_progress": []})

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self.in_progress = {}
