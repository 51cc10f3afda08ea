"""The categories that a run's wall time is split into, and their parts. Every second is in exactly one part."""

from __future__ import annotations

from collections.abc import Mapping

Split = dict[str, float]  # seconds by part

CATEGORIES = {
    "training": ("compute", "communication"),
    "startup": ("launch", "imports", "rendezvous", "setup"),
    "compile": ("compile",),
    "input": ("input",),
    "checkpoint": ("checkpoint",),
    "evaluation": ("evaluation",),
    "stalled": ("stalled",),
    "restart": ("restart",),
    "repeated": ("repeated",),
    "other": ("script", "gc", "exit", "unseen", "idle"),
}
PARTS = tuple(part for parts in CATEGORIES.values() for part in parts)
# What the time from one step to the next is made of.
STEP_PARTS = (
    "compute", "communication", "input", "checkpoint", "evaluation", "compile", "gc", "script", "stalled", "idle",
)  # fmt: skip
STEADY_PARTS = ("communication", "compute", "script", "input", "gc")  # every step has its usual amount of these

# For people. A category of one part has that part's name.
LABELS = {
    "training": "training",
    "compute": "compute",
    "communication": "communication",
    "startup": "start-up",
    "launch": "launcher",
    "imports": "imports",
    "rendezvous": "rendezvous",
    "setup": "the rest",
    "compile": "compilation",
    "input": "input",
    "checkpoint": "checkpoints",
    "evaluation": "evaluation",
    "stalled": "stalls",
    "restart": "restarts",
    "repeated": "repeated work",
    "other": "other",
    "script": "lines outside any phase",
    "gc": "garbage collection",
    "exit": "shutting down",
    "unseen": "not seen",
    "idle": "idle between calls",
}


def by_category(split: Mapping[str, float]) -> dict[str, float]:
    return {category: sum(split.get(part, 0.0) for part in parts) for category, parts in CATEGORIES.items()}
