"""Dumps from inside `torch.compile`. A dumper that is off is traced away; one that is on leaves the graph."""

from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.log import warn


@opaque
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it with real tensors, or not at all where leaving the graph would be an error."""
    if not is_dynamo_compiling():
        return function(*arguments)
    return _outside_the_graph(function, *arguments) if _may_break_graph() else None


@torch._disable_dynamo  # unlike the public one, it does not import the compiler before it is needed
def _outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _may_break_graph() -> bool:
    try:
        tracer = modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        strict = tracer.one_graph or tracer.export or modules["torch._dynamo.utils"]._get_error_on_graph_break()
    except Exception as error:
        interrupts.pass_on(error)
        return True
    if strict:
        warn("dumper fullgraph", "nothing is dumped inside code compiled with fullgraph=True. Training goes on.")
    return not strict


_may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]  # the compiler runs it while it traces
