"""environment_mismatch: ranks that differ in versions or settings."""

from __future__ import annotations

from itertools import pairwise

from distobs.diagnosis.analysis.view import group_by, minority
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import subject, table
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks

KIND = Kind("environment_mismatch", "the ranks' set-ups differ", Category.NOTICE, order=300)
DIFFERENT_SETUP = Cause(KIND, None, "Run every rank from the same image and with the same variables.")


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    setups = {rank: state.setup for rank, state in view.ranks.items() if state.setup}
    if all(one == other for one, other in pairwise(setups.values())):
        return []
    # Settings are read on joining and again at the first step; a script may change them in between.
    stepped = {bool(view.ranks[rank].model) for rank in setups}
    if len(setups) < len(view.ranks) or len(stepped) > 1:
        setups = {
            rank: {name: setup[name] for name in ("python", "torch", "nccl") if name in setup}
            for rank, setup in setups.items()
        }
    parts = group_by(setups, lambda rank: tuple(sorted(setups[rank].items())))
    if len(parts) < 2:
        return []
    examples = [setups[part[0]] for part in parts]
    names = sorted(name for name in set().union(*examples) if len({setup.get(name) for setup in examples}) > 1)
    culprits = minority(parts)
    rows = (
        (name_ranks(part), ", ".join(f"{name} {setups[part[0]].get(name, 'unset')}" for name in names[:4]))
        for part in parts[::-1]
    )
    summary = f"{subject(culprits, 'differs', 'differ')} in {', '.join(names[:4])}."
    return [DIFFERENT_SETUP.finding(critical=False, ranks=culprits, summary=summary, evidence=table(rows))]


RULE = Rule(KIND, _find)
