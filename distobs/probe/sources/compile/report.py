"""What this rank has compiled, function by function: the document behind /compile."""

from __future__ import annotations

import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.compile.dynamo_messages import resumed_function
from distobs.protocol import layout

MAX_FUNCTIONS = 1024
MAX_HISTORY = 8  # of a function's compilations, the first and the latest
MAX_LISTED = 8  # of its guards, graph breaks, failures and cache bypasses
MAX_IN_PROGRESS = 4
_ROOM = layout.SLOTS["compile_report"][1] - 8192

Place = tuple[str, int, str]
Document = dict[str, Any]


@dataclass
class Compilation:
    id: str
    kind: str  # first, recompile, backward, runtime, or limit when torch refused to compile again
    place: Place | None
    step: int
    seconds: float
    stages: dict[str, float]
    caches: Counter[str] = field(default_factory=Counter)  # hit, miss and bypass
    guard: Document | None = None
    failure: Document | None = None
    graph_breaks: list[Document] = field(default_factory=list)
    bypasses: list[str] = field(default_factory=list)


def _counts() -> Document:
    return {"compilations": 0, "recompiles": 0, "failed": 0, "seconds": 0.0, "lost_seconds": 0.0}


def _count(counts: Document, done: Compilation) -> None:
    counts["compilations"] += done.kind in ("first", "recompile")
    counts["recompiles"] += done.kind == "recompile"
    counts["failed"] += done.failure is not None
    counts["seconds"] += done.seconds
    if done.failure or done.kind in ("recompile", "limit"):
        counts["lost_seconds"] += done.seconds


def _note(listed: list[Any], item: Any) -> None:
    if item and item not in listed:
        listed.append(item)
        del listed[:-MAX_LISTED]


class Report:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.in_progress: dict[int, Document] = {}  # by thread
        self.unreported = 0
        self._totals = _counts()
        self._stages: dict[str, float] = {}
        self._functions: dict[Place, Document] = {}
        self._sizes: dict[Place, int] = {}
        self._overflowed = False
        self._shown: list[Document] = []

    def function_at(self, place: Place) -> Place:
        """The code after a graph break belongs to the function that it carries on."""
        file, line, name = place
        if not (resumed := resumed_function(name)):
            return place
        with self.lock:
            known = [each for each in self._functions if each[::2] == (file, resumed) and each[1] <= line]
        return max(known, default=(file, line, resumed))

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

    def _add_to(self, place: Place, done: Compilation) -> None:
        lists: Document = {name: [] for name in ("history", "guards", "graph_breaks", "failures", "bypasses")}
        new = {"file": place[0], "line": place[1], "name": place[2], "gave_up": False, "caches": {}}
        function = self._functions.setdefault(place, new | _counts() | lists)
        _count(function, done)
        function["gave_up"] |= done.kind == "limit"
        function["caches"] = dict(Counter(function["caches"]) + done.caches)
        _note(function["guards"], done.guard)
        _note(function["failures"], done.failure)
        for name, items in (("graph_breaks", done.graph_breaks), ("bypasses", done.bypasses)):
            for item in items:
                _note(function[name], item)
        if done.kind != "runtime":
            entry = {"id": done.id, "kind": done.kind, "step": done.step, "seconds": round(done.seconds, 4)}
            entry["from_line"] = done.place[1] if done.place and resumed_function(done.place[2]) else None
            entry["guard"] = done.guard and done.guard["condition"]
            entry["failure"] = done.failure and done.failure["type"]
            function["history"].append(entry)
            del function["history"][1 : 1 - MAX_HISTORY]
        self._sizes[place] = len(json.dumps(function, separators=(",", ":"))) + 1

    def _choose(self) -> None:
        """As many functions as the slot holds, the troubled and the costly first."""

        def weight(place: Place) -> tuple[bool, float, float]:
            function = self._functions[place]
            return bool(function["gave_up"] or function["failed"]), function["lost_seconds"], function["seconds"]

        room, self._shown = _ROOM, []
        for place in sorted(self._functions, key=weight, reverse=True):
            if self._sizes[place] <= room:
                room -= self._sizes[place]
                self._shown.append(self._functions[place])

    def publish(self) -> None:
        with self.lock:
            document = self._totals | {
                "stages": self._stages,
                "functions": self._shown,
                "whole": len(self._shown) == len(self._functions) and not self._overflowed,
                "unreported": self.unreported,
                "in_progress": list(self.in_progress.values())[:MAX_IN_PROGRESS],
            }
            if not recorder.publish("compile_report", document):
                recorder.publish("compile_report", document | {"in_progress": []})

    def after_fork(self) -> None:
        self.lock, self.in_progress = threading.RLock(), {}
