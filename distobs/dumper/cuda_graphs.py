"""Dumps from CUDA graphs, whose replays run no Python.

A dump during a capture adds a copy of its tensor to the graph. After each replay those copies are dumped like any
other tensor, in the order of the same stream, so nothing waits for the device.
"""

from __future__ import annotations

import dataclasses
import sys
import traceback
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from distobs.dumper.context import ThreadTags
from distobs.dumper.stats import is_dense
from distobs.dumper.storage import value_copies
from distobs.dumper.storage.records import DumpCall
from distobs.dumper.storage.shards import local_part, place_of
from distobs.model.dump_format import Tags
from distobs.probe.hooks import device, interrupts
from distobs.probe.hooks.patching import opaque, wrap

_LEAST_BYTES = 512  # what torch's allocator gives the smallest tensor


class _GraphUser(Protocol):
    """The part of `Dumper` that the graphs use."""

    _context: ThreadTags

    def _replayed(self, call: DumpCall, value: torch.Tensor) -> None:
        """Never raises."""


class _GraphCopy(NamedTuple):
    dumper: _GraphUser
    call: DumpCall
    tensor: torch.Tensor


@dataclass
class _CapturedGraph:
    """The graph writes to its copies, so they live as long as it does, whatever becomes of the dumper."""

    stream: Any
    outer_tags: dict[_GraphUser, Tags]  # each dumper's context as the capture began
    is_inductors: bool
    copies: list[_GraphCopy] = field(default_factory=list)
    bytes: int = 0


class GraphDumps:
    """Owns the hooks on torch's graphs, and each graph's copies. The threads that capture and replay use it."""

    def __init__(self) -> None:
        self._dumpers: weakref.WeakSet[_GraphUser] = weakref.WeakSet()
        self._hooked: set[type] = set()
        self._graphs: weakref.WeakKeyDictionary[object, _CapturedGraph] = weakref.WeakKeyDictionary()
        self._open: dict[int, _CapturedGraph] = {}  # by the graph's id

    def serve(self, dumper: _GraphUser) -> None:
        """From the next capture on."""
        self._dumpers.add(dumper)
        for kind in set(device.runtime.graph_types()) - self._hooked:
            self._hooked.add(kind)
            wrap(kind, "capture_begin", lambda original: _then(original, self._began))
            # From torch 2.14 on, `capture_end` has two halves, which a script may call by themselves.
            wrap(kind, "capture_end_pre" if hasattr(kind, "capture_end_pre") else "capture_end", self._ending)
            wrap(kind, "replay", lambda original: _then(original, self._replayed))
            if hasattr(kind, "reset"):
                wrap(kind, "reset", lambda original: _then(original, self._forget))

    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a graph."""
        if self._open:
            with interrupts.suppress(Exception):  # the GPU has failed, which the script will hear by itself
                return device.runtime.is_capturing()
        return False

    def keep(self, dumper: _GraphUser, call: DumpCall, value: object, budget: int) -> bool:
        """Has the graph copy the value. False if it is no tensor of a graph; raises if it cannot be copied."""
        if not (isinstance(value, torch.Tensor) and self.is_capturing()):
            return False
        local = local_part(value)
        if device.runtime.is_cpu(local):
            return False
        stream = device.runtime.current_stream(device.runtime.device_of(local))
        graph = next((each for each in list(self._open.values()) if each.stream == stream), None)
        if graph is None:  # a copy on a stream that the script does not join again would fail the capture
            raise ValueError("it is dumped on another stream than the one on which the capture began")
        if graph.is_inductors:  # which frees whatever it does not know in its graphs' memory
            raise ValueError("the graph is torch.compile's own")
        if not is_dense(local):
            raise ValueError("it is not a dense tensor")
        size = max(local.nbytes, _LEAST_BYTES)
        if size + sum(each.bytes for each in list(self._graphs.values())) > budget:
            raise MemoryError("the graphs' copies have used up cuda_graph_budget_mb. Raise it, or narrow the filter")
        outer = graph.outer_tags.get(dumper, {})
        inner = {key: tag for key, tag in call.context.items() if key not in outer or outer[key] != tag}
        call = dataclasses.replace(call, context=inner, shard=place_of(value) or call.shard)
        graph.copies.append(_GraphCopy(dumper, call, value_copies.cloned_in_graph(local)))
        graph.bytes += size
        return True

    def _began(self, graph: object) -> None:
        stream = device.runtime.current_stream(torch.device("cuda"))
        outer_tags = {dumper: dumper._context.get() for dumper in self._dumpers}
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        captured = _CapturedGraph(stream, outer_tags, is_inductors="torch._inductor.cudagraph_trees" in callers)
        self._graphs[graph] = captured
        self._open[id(graph)] = captured

    def _ending(self, original: Any) -> Any:
        open_captures = self._open

        def call(self: object, *args: Any, **kwargs: Any) -> Any:
            open_captures.pop(id(self), None)
            return original(self, *args, **kwargs)

        return call

    def _replayed(self, graph: object) -> None:
        if captured := self._graphs.get(graph):
            for dumper, call, tensor in captured.copies:
                dumper._replayed(call, tensor)

    def _forget(self, graph: object) -> None:
        self._open.pop(id(graph), None)
        self._graphs.pop(graph, None)


def _then(original: Any, hook: Any) -> Any:
    def call(self: object, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _quietly(hook, self)
        return result

    return call


@opaque
def _quietly(hook: Any, graph: object) -> None:
    """What can fail is another accelerator's graph, which has no CUDA stream. It then has no copies either."""
    with interrupts.suppress(Exception):
        hook(graph)


graphs = GraphDumps()
