"""environment_mismatch: ranks that differ in versions or settings."""

from __future__ import annotations

from itertools import pairwise

from distobs.diagnosis.analysis.view import View, odd_ones, sides
from distobs.diagnosis.wording import subject, table
from distobs.model.findings import WARNING, Finding
from distobs.model.ranks import name_ranks


def environment_mismatch(view: View) -> list[Finding]:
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
    parts = sides(setups, lambda rank: tuple(sorted(setups[rank].items())))
    if len(parts) < 2:
        return []
    examples = [setups[part[0]] for part in parts]
    names = sorted(name for name in set().union(*examples) if len({setup.get(name) for setup in examples}) > 1)
    culprits = odd_ones(parts)
    rows = (
        (name_ranks(part), ", ".join(f"{name} {setups[part[0]].get(name, 'unset')}" for name in names[:4]))
        for part in parts[::-1]
    )
    return [
        Finding(
            kind="environment_mismatch",
            severity=WARNING,
            ranks=culprits,
            summary=f"{subject(culprits, 'differs', 'differ')} in {', '.join(names[:4])}.",
            evidence=table(rows),
            advice="Run every rank from the same image and with the same variables.",
        )
    ]
