"""How the set-ups of two runs differ."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from distobs.model.runs.comparison import Difference
from distobs.model.runs.report import Report
from distobs.model.text import first_few

SAME_BATCH = 0.03  # an epoch's ragged end, or sequences of varying length, move the mean by less
MOST_HOSTS = 4


def batches(run: Report, against: Report) -> dict[str, float]:
    """By `token` and `sample`, where both runs counted them: the size of this run's steps, in the other's."""
    counts = {"token": (run.tokens, against.tokens), "sample": (run.samples, against.samples)}
    return {
        unit: (after / run.steps) / (before / against.steps)
        for unit, (after, before) in counts.items()
        if after and before and min(after, before, run.steps, against.steps) > 0
    }


def differences(run: Report, against: Report) -> list[Difference]:
    found = _unequal("world_size", {"world size": str(against.world_size)}, {"world size": str(run.world_size)})
    for unit, ratio in batches(run, against).items():
        if abs(ratio - 1) > SAME_BATCH:
            found += _unequal("batch", _batch(against, unit), _batch(run, unit))
    found += _unequal("version", against.versions, run.versions)
    if set(run.hosts) != set(against.hosts):
        found.append(Difference(kind="hosts", name="hosts", before=_hosts(against, run), after=_hosts(run, against)))
    if run.command and against.command:
        found += _unequal("command", {"command": shlex.join(against.command)}, {"command": shlex.join(run.command)})
    return found + _unequal("variable", against.variables, run.variables)


def _unequal(kind: str, before: Mapping[str, str], after: Mapping[str, str]) -> list[Difference]:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [Difference(kind=kind, name=name, before=before.get(name), after=after.get(name)) for name in names]


def _batch(run: Report, unit: str) -> dict[str, str]:
    count = run.tokens if unit == "token" else run.samples
    return {f"{unit}s a step": f"{(count or 0) / run.steps:,.1f}".removesuffix(".0")}


def _hosts(run: Report, other: Report) -> str | None:
    """Those that the other run lacks, as they are the ones to look at."""
    own = sorted(set(run.hosts) - set(other.hosts))
    shared = len(set(run.hosts)) - len(own)
    words = [first_few(own, MOST_HOSTS), f"{shared} in both runs" if shared else ""]
    return " and ".join(filter(None, words)) or None
