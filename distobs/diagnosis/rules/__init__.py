"""The list of rules. Each is one file here, which declares it with the classes of `diagnosis/rule.py`."""

from __future__ import annotations

import sys

from distobs.diagnosis.rule import Category, Kind
from distobs.diagnosis.rules.running import (
    environment_mismatch,
    memory_growth,
    non_finite,
    recompile_storm,
    replica_divergence,
    straggler,
)
from distobs.diagnosis.rules.stopped import (
    collective_mismatch,
    deadlock,
    group_creation,
    job_stalled,
    left_early,
    node_unreachable,
    rank_died,
    rank_missing,
    rank_stuck,
    unexplained_death,
)
from distobs.model.findings import Finding

RULES = [
    rank_died.RULE,
    group_creation.RULE,
    collective_mismatch.RULE,
    deadlock.RULE,
    left_early.RULE,
    rank_stuck.RULE,
    node_unreachable.RULE,
    rank_missing.RULE,
    job_stalled.RULE,
    unexplained_death.RULE,
    non_finite.RULE,
    replica_divergence.RULE,
    recompile_storm.RULE,
    straggler.RULE,
    memory_growth.RULE,
    environment_mismatch.RULE,
]


def all_kinds() -> dict[str, Kind]:
    """By name."""
    return {rule.kind.name: rule.kind for rule in RULES}


def kind_of(finding: Finding) -> Kind:
    """A finding that another release made may be of a kind that this one lacks. It gets a stand-in."""
    return all_kinds().get(finding.kind) or Kind(finding.kind, finding.kind, Category.NOTICE, order=sys.maxsize)
