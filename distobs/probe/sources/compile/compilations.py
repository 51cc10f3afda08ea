"""Follows each compilation across the hooks that tell of it, and turns it into metrics, spans and the report."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from distobs.probe import spans
from distobs.probe.sources.compile import dynamo_messages as texts
from distobs.probe.sources.compile import series
from distobs.probe.sources.compile.phases import STAGES, Phase, nest, record_spans
from distobs.probe.sources.compile.report import Compilation, FunctionPlace, ReportBuilder
from distobs.probe.sources.compile.usage import instant
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.compile_report import GraphBreak

MAX_PHASES = 2048  # that wait for their compilation to end, on one thread
MAX_FRAMES = 4096
_WHOLE = ("dynamo", "entire_backward_compile")
_CACHES = {"inductor_fx": "fx_graph", "aotautograd": "aot_autograd"}
_CACHE_OF_PHASE = {"inductor_compile": "fx_graph", "backend_compile": "aot_autograd"}
_CANNOT_RESUME = "Dynamo cannot resume after a break at or below this line, so the rest runs uncompiled."


def _dynamo(name: str, default: Any) -> Any:
    return getattr(sys.modules.get("torch._dynamo.utils"), name, default)


def _unsupported() -> Counter[str]:
    return Counter(_dynamo("counters", {}).get("unimplemented", {}))


def _cache_lookups() -> Counter[tuple[str, str]]:
    """Dynamo's own running totals, by cache and result."""
    counters = _dynamo("counters", {})
    lookups = Counter[tuple[str, str]]()
    for result in ("hit", "miss"):
        lookups["fx_graph", result] = counters.get("inductor", {}).get(f"fxgraph_cache_{result}", 0)
        lookups["aot_autograd", result] = counters.get("aot_autograd", {}).get(f"autograd_cache_{result}", 0)
    return lookups


def hit_the_limit(metrics: Any) -> bool:
    """Whether Dynamo refused to compile the function once more. Older releases call the limit the cache's size."""
    failure = f"{metrics.fail_type} {str(metrics.fail_reason)[:60]}".lower().replace("_", "").replace(" ", "")
    return "recompilelimit" in failure or "cachesizelimit" in failure


def recompile_reason(metrics: Any, place: FunctionPlace | None) -> str:
    """The guard that failed. torch 2.6 leaves it out of the record, and lists it under the function's code."""
    if hasattr(metrics, "recompile_reason"):
        return str(metrics.recompile_reason or "")
    for code, reasons in reversed(list(_dynamo("guard_failures", {}).items())):
        if reasons and _place(code.co_filename, code.co_firstlineno, code.co_name) == place:
            # It tries each earlier compilation, the latest first. That one's is the reason that later releases give.
            return str(reasons[-min(metrics.cache_size or 1, len(reasons))])
    return ""


def _place(file: object, line: int | None, name: str) -> FunctionPlace:
    return FunctionPlace(str(file)[-400:], line or 0, name[:200])


class _Compiling(threading.local):
    """What is known so far of the compilations that are open on one thread."""

    def __init__(self) -> None:
        self.phases: deque[Phase] = deque(maxlen=MAX_PHASES)  # in epoch seconds
        self.open: list[str] = []
        self.bypasses: set[tuple[str, str]] = set()
        self.breaks_before: int | None = None
        self.unsupported_before: Counter[str] = Counter()
        self.reported = False


class CompileFollower:
    """Owns the report and each thread's open compilations. `hooks` take the arguments of torch's of the same names."""

    def __init__(self) -> None:
        self.report = ReportBuilder()
        self._thread = _Compiling()
        self._lookups_seen = _cache_lookups()
        self._places: dict[str, FunctionPlace] = {}  # by frame number: only a first forward compilation names its code

    @property
    def hooks(self) -> tuple[Callable[..., None], ...]:
        return (
            self.signpost_event, self.record_chromium_event_internal, self.log_chromium_event_internal,
            self.log_cache_bypass, self.log_compilation_event,
        )  # fmt: skip

    def forget_unfinished(self) -> None:
        self._thread = _Compiling()
        self.report.in_progress = {}
        self._lookups_seen = _cache_lookups()

    def signpost_event(self, category: str = "", name: str = "", parameters: Any = None, *_: Any, **__: Any) -> None:
        if name == "_convert_frame_assert._compile" and parameters:
            self.place(parameters.get("compile_id"), parameters.get)
            self._thread.breaks_before = len(_dynamo("graph_break_reasons", ()))
            self._thread.unsupported_before = _unsupported()

    def place(self, compile_id: object, fact: Callable[[str], Any]) -> FunctionPlace | None:
        frame = str(compile_id).rpartition("/")[0]
        if fact("co_name"):
            self._places.pop(frame, None)
            self._places[frame] = _place(fact("co_filename"), fact("co_firstlineno"), fact("co_name"))
            if len(self._places) > MAX_FRAMES:
                self._places.pop(next(iter(self._places)), None)
        return self._places.get(frame)

    def record_chromium_event_internal(self, event: Any, *_: Any, **__: Any) -> None:
        """Keeps the report's word on what is being compiled now, for a rank that never finishes."""
        name = event.get("name")
        thread = self._thread
        report = self.report
        if not (name in _WHOLE or (thread.open and name in STAGES)):
            return
        with report.lock:
            if event.get("ph") == "B":
                if not thread.open:
                    place = self.place((event.get("args") or {}).get("compile_id"), lambda _: None)
                    function = report.function_at(place).name if place else None
                    report.in_progress[get_ident()] = {"function": function, "since": time.time(), "phase": "dynamo"}
                    thread.reported = False
                thread.open.append(name)
            elif name in thread.open:
                while thread.open.pop() != name:
                    pass
                if name == "dynamo" and not thread.reported:
                    report.unreported += 1
            if not thread.open:
                report.in_progress.pop(get_ident(), None)
            elif now := report.in_progress.get(get_ident()):
                now["phase"] = STAGES.get(thread.open[-1], "dynamo")
            report.publish()

    def log_chromium_event_internal(
        self, event: Any, stack: Any = None, logger_uuid: Any = None, start_time_ns: int = 0, *_: Any, **__: Any
    ) -> None:
        name = str(event.get("name"))
        facts = event.get("args") or {}
        if event.get("ph") != "E" or name == "dynamo" or not start_time_ns:
            return
        cache = str(facts.get("cache_state") or "")[:20]
        self._thread.phases.append(Phase(name, start_time_ns / 1e9, event["ts"] / 1e6, cache))
        # Torch calls log_cache_bypass for a look-up only if a remote cache is on.
        if cache == "bypass" and name in _CACHE_OF_PHASE:
            self.log_cache_bypass(_CACHE_OF_PHASE[name], facts.get("cache_bypass_reason"))

    def log_cache_bypass(self, cache: object = "", reason: object = "", *_: Any, **__: Any) -> None:
        bypass = str(cache).removeprefix("bypass_")[:40], texts.short(reason or "no reason given")
        if bypass not in self._thread.bypasses:
            instant("compile.cache_bypass", series.CACHE, cache=bypass[0], result="bypass")
            if self._thread.open:
                self._thread.bypasses.add(bypass)

    def log_compilation_event(self, metrics: Any, *_: Any, **__: Any) -> None:
        def fact(name: str) -> Any:
            return getattr(metrics, name, None)

        kind = "limit" if hit_the_limit(metrics) else _kind(fact)
        compile_id = str(fact("compile_id") or "")
        seconds = max(0, fact("duration_us") or 0) / 1e6
        # One reading of both clocks for the whole compilation, so that its phases stay where they were in it.
        now = time.monotonic()
        wall = time.time()
        start = (fact("start_time_us") or 0) / 1e6 or wall - seconds
        began = now - max(wall - start, seconds)
        phases, stages = nest(self._take_phases(start), seconds, kind if kind in ("backward", "runtime") else "dynamo")
        done = Compilation(compile_id, kind, self.place(compile_id, fact), clock.steps, seconds, stages)
        if kind in ("recompile", "limit"):
            done.guard = texts.guard(recompile_reason(metrics, done.place))
        if kind in ("first", "recompile"):
            done.graph_breaks = self._graph_breaks()
        if fact("fail_type") and kind != "limit":
            _note_failure(done, fact)
        if not hasattr(metrics, "inductor_fx_local_cache_hit_count"):  # before torch 2.11
            self._note_counted_lookups(done)
        self._note_caches(done, fact)
        self._thread.reported = True
        _count(done)
        record_spans(phases, began)
        spans.record("compile", began, seconds, self._attributes(done), failed=done.failure is not None)
        self.report.add(done)

    def _take_phases(self, start: float) -> list[Phase]:
        """Those that began earlier belong to a compilation around this one, or to none."""
        waiting = self._thread.phases
        taken = []
        while waiting and waiting[-1].began >= start - 1e-5:
            phase = waiting.pop()
            taken.append(phase._replace(began=phase.began - start, ended=phase.ended - start))
        return taken

    def _graph_breaks(self) -> list[GraphBreak]:
        """The hook's own figures have no lines and miss branches on data, so this reads Dynamo's list."""
        thread = self._thread
        if thread.breaks_before is None:
            return []
        known = _dynamo("graph_break_reasons", ())
        found: list[GraphBreak] = []
        for each in known[thread.breaks_before :]:
            item = texts.graph_break(str(each.reason), texts.innermost(each.user_stack))
            if item["reason"] == "step_unsupported":
                causes = list(_unsupported() - thread.unsupported_before)
                item["reason"] = texts.graph_break(causes[0])["reason"] if len(causes) == 1 else "Cannot resume"
                item["explanation"] = _CANNOT_RESUME
            if item not in found:
                found.append(item)
        thread.breaks_before = len(known)
        return found

    def _note_counted_lookups(self, done: Compilation) -> None:
        lookups = _cache_lookups()
        for (cache, result), count in (lookups - self._lookups_seen).items():
            series.CACHE.add(count, cache=cache, result=result)
            done.caches[result] += count
        self._lookups_seen = lookups

    def _note_caches(self, done: Compilation, fact: Callable[[str], Any]) -> None:
        for prefix, cache in _CACHES.items():
            for tier, suffix in (("local", ""), ("remote", "_remote")):
                for result in ("hit", "miss"):
                    if count := fact(f"{prefix}_{tier}_cache_{result}_count"):
                        series.CACHE.add(count, cache=cache + suffix, result=result)
                        done.caches[result] += count
        bypasses = self._thread.bypasses
        self._thread.bypasses = set()
        done.caches["bypass"] += len(bypasses)
        done.bypasses = [f"{cache}: {reason}" for cache, reason in sorted(bypasses)]

    def _attributes(self, done: Compilation) -> spans.Attributes:
        function = self.report.function_at(done.place) if done.place else None
        attributes = {
            "code.function.name": function and function.name,
            "code.file.path": function and function.file,
            "code.line.number": done.place and done.place.line,
            "distobs.compile.id": done.id,
            "distobs.compile.kind": done.kind,
            "distobs.compile.reason": done.guard and done.guard["condition"],
            "distobs.compile.graph_breaks": len(done.graph_breaks),
            "error.type": done.failure and done.failure["type"],
        }
        return {key: value for key, value in attributes.items() if value and isinstance(value, str | int)}


def _kind(fact: Callable[[str], Any]) -> str:
    if fact("is_runtime"):
        return "runtime"
    if fact("is_forward") is False:
        return "backward"
    return "recompile" if fact("cache_size") or fact("recompile_reason") else "first"


def _note_failure(done: Compilation, fact: Callable[[str], Any]) -> None:
    message = str(fact("fail_reason") or "")
    where = texts.place(fact("fail_user_frame_filename"), fact("fail_user_frame_lineno"))
    if fact("fail_type") == "Unsupported":  # a graph break in a loop, or under fullgraph=True
        done.graph_breaks.append(texts.graph_break(message, where))
        reason = done.graph_breaks[-1]["reason"]
    else:
        reason = texts.short(" ".join(message[:2000].split("\n\n")[0].split()))
    done.failure = {"type": texts.short(fact("fail_type"), 100), "message": reason, "where": where}


def _count(done: Compilation) -> None:
    # These start at 0 with the first compilation, so that a rank which never compiles is spared their series.
    for stage, seconds in (dict.fromkeys(STAGES.values(), 0.0) | done.stages).items():
        series.PHASE_SECONDS.add(seconds, phase=stage)
    for outcome in ("ok", "failed"):
        series.TRITON_BUILDS.add(0, outcome=outcome)
    for each in done.graph_breaks:
        series.GRAPH_BREAKS.add(reason=each["reason"])
    if done.failure:
        series.FAILURES.add(type=done.failure["type"])
    if done.kind == "recompile":
        series.RECOMPILE_SECONDS.add(done.seconds)
    elif done.kind == "limit":
        series.LIMIT_HITS.add()
