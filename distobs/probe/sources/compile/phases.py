"""Turns the nested phases of one compilation into spans, and into seconds that add up."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from distobs.probe import spans

MAX_SPANS = 64  # for one compilation, the longest
MAX_NAMES = 100
# Torch's name of a phase, and the stage that its time counts for. Any other phase belongs to the one around it.
STAGES = {
    "bytecode_tracing": "dynamo",
    "build_guards": "guards",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "aot_autograd",
    "inductor_compile": "inductor",
    "code_gen": "code_gen",
    "entire_backward_compile": "backward",
}
_MARGIN = 1e-6  # keeps a phase strictly inside its parent, whatever the rounding

_names: set[str] = set()


class Phase(NamedTuple):
    name: str
    began: float  # seconds from any one origin
    ended: float
    cache: str = ""


class NestedPhases(NamedTuple):
    phases: list[Phase]
    stages: dict[str, float]  # each one's seconds, less those of the stages inside it


def nest(phases: list[Phase], seconds: float, stage: str) -> NestedPhases:
    """Fits phases into a compilation that runs from 0 to `seconds`."""
    kept = sorted(phases, key=lambda phase: (phase.name in STAGES, phase.ended - phase.began))[-MAX_SPANS:]
    around = [(Phase("", 0.0, seconds), stage)]
    fitted: list[Phase] = []
    times: dict[str, float] = defaultdict(float, {stage: seconds})
    closed = 0.0  # the end of the last phase that is over
    for phase in sorted(kept, key=lambda phase: (phase.began, -phase.ended)):
        while len(around) > 1 and (phase.began + phase.ended) / 2 >= around[-1][0].ended:
            closed = around.pop()[0].ended
        parent, outer = around[-1]
        phase = phase._replace(
            began=max(phase.began, closed, parent.began + _MARGIN), ended=min(phase.ended, parent.ended - _MARGIN)
        )
        if phase.ended > phase.began:
            own = STAGES.get(phase.name, outer)
            times[outer] -= phase.ended - phase.began
            times[own] += phase.ended - phase.began
            around.append((phase, own))
            fitted.append(phase)
    return NestedPhases(fitted, {name: time for name, time in times.items() if time > 0})


def record_spans(phases: list[Phase], origin: float) -> None:
    for phase in phases:
        name = "compile." + re.sub(r"_\d+$", "", phase.name)[:100]
        if len(_names) < MAX_NAMES:
            _names.add(name)
        attributes = {"distobs.compile.cache": phase.cache} if phase.cache else None
        spans.record(
            name if name in _names else "compile.other", origin + phase.began, phase.ended - phase.began, attributes
        )
