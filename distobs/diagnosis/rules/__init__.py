"""The list of rules. Each is one file here, which declares it as `RULE` with the classes of `diagnosis/rule.py`."""

from __future__ import annotations

import sys
from importlib import import_module

from distobs.diagnosis.rule import Category, Kind, Rule
from distobs.model.findings import Finding

MODULES = [
    "distobs.diagnosis.rules.stopped.rank_died",
    "distobs.diagnosis.rules.stopped.rendezvous",
    "distobs.diagnosis.rules.stopped.group_creation",
    "distobs.diagnosis.rules.stopped.collective_mismatch",
    "distobs.diagnosis.rules.stopped.deadlock",
    "distobs.diagnosis.rules.stopped.left_early",
    "distobs.diagnosis.rules.stopped.rank_stuck",
    "distobs.diagnosis.rules.stopped.node_unreachable",
    "distobs.diagnosis.rules.stopped.rank_missing",
    "distobs.diagnosis.rules.stopped.stuck_at_exit",
    "distobs.diagnosis.rules.stopped.job_stalled",
    "distobs.diagnosis.rules.stopped.unexplained_death",
    "distobs.diagnosis.rules.running.non_finite",
    "distobs.diagnosis.rules.running.replica_divergence",
    "distobs.diagnosis.rules.running.not_learning",
    "distobs.diagnosis.rules.running.duplicate_data",
    "distobs.diagnosis.rules.running.loss_spike",
    "distobs.diagnosis.rules.running.recompile_storm",
    "distobs.diagnosis.rules.running.straggler",
    "distobs.diagnosis.rules.running.job_slowed",
    "distobs.diagnosis.rules.running.memory_growth",
    "distobs.diagnosis.rules.running.gpu_fault",
    "distobs.diagnosis.rules.running.environment_mismatch",
]
RULES: list[Rule] = [import_module(module).RULE for module in MODULES]


def all_kinds() -> dict[str, Kind]:
    """By name."""
    return {rule.kind.name: rule.kind for rule in RULES}


def kind_of(finding: Finding) -> Kind:
    """A finding that another release made may be of a kind that this one lacks. It gets a stand-in."""
    return all_kinds().get(finding.kind) or Kind(finding.kind, finding.kind, Category.NOTICE, order=sys.maxsize)
