"""Joins the ranks' compile reports: each function once, with the ranks that fared alike as one group."""

from __future__ import annotations

import os
import re
from collections import Counter
from statistics import median
from typing import TypedDict

from distobs.protocol.compile_report import (
    CompiledFunction,
    CompileFailure,
    CompileReport,
    FailedGuard,
    GraphBreak,
    PastCompilation,
)

MAX_GROUPS = 6  # for one function
_NUMBER = re.compile(r"\d+")


class Spread(TypedDict):
    median: float
    max: float
    max_rank: int


class CompileGroup(TypedDict):
    """Ranks that fared alike with one function. The counts and lists are those of the first."""

    ranks: list[int]
    compilations: int
    recompiles: int
    failed: int
    gave_up: bool
    history: list[PastCompilation]
    guards: list[FailedGuard]
    graph_breaks: list[GraphBreak]
    failures: list[CompileFailure]
    bypasses: list[str]
    seconds: Spread
    lost_seconds: Spread
    cache_ranks: dict[str, list[int]]


class JobFunction(TypedDict):
    """One function, over all ranks."""

    name: str
    file: str
    line: int
    seconds: Spread
    lost_seconds: Spread
    differing_ranks: list[int]
    groups: list[CompileGroup]
    ungrouped_ranks: list[int]
    never_compiled_ranks: list[int]
    unknown_ranks: list[int]


def spread(seconds: dict[int, float]) -> Spread:
    slowest = max(seconds, key=seconds.__getitem__)
    return {"median": median(seconds.values()), "max": seconds[slowest], "max_rank": slowest}


def site(item: GraphBreak | CompileFailure) -> str:
    """Its file and line, without the folder, which may differ from node to node."""
    where = item["where"]
    return f"{os.path.basename(where['file'])}:{where['line']}" if where else ""


def _outcome(function: CompiledFunction) -> tuple[object, ...]:
    """What must be equal for two ranks to agree. Times, cache luck and the sizes in a guard need not be."""
    return (
        function["compilations"],
        function["recompiles"],
        function["gave_up"],
        frozenset(_NUMBER.sub("", guard["condition"]) for guard in function["guards"]),
        frozenset((site(each), each["reason"]) for each in function["graph_breaks"]),
        frozenset((site(each), each["type"]) for each in function["failures"]),
    )


def _group(by_rank: dict[int, CompiledFunction]) -> CompileGroup:
    ranks = sorted(by_rank)
    first = by_rank[ranks[0]]
    return {
        "ranks": ranks,
        "compilations": first["compilations"],
        "recompiles": first["recompiles"],
        "failed": first["failed"],
        "gave_up": first["gave_up"],
        "history": first["history"],
        "guards": first["guards"],
        "graph_breaks": first["graph_breaks"],
        "failures": first["failures"],
        "bypasses": first["bypasses"],
        "seconds": spread({rank: by_rank[rank]["seconds"] for rank in ranks}),
        "lost_seconds": spread({rank: by_rank[rank]["lost_seconds"] for rank in ranks}),
        "cache_ranks": {
            result: [rank for rank in ranks if by_rank[rank]["caches"].get(result)]
            for result in ("hit", "miss", "bypass")
        },
    }


def _function(by_rank: dict[int, CompiledFunction], reports: dict[int, CompileReport]) -> JobFunction:
    outcomes: dict[tuple[object, ...], dict[int, CompiledFunction]] = {}
    for rank, function in by_rank.items():
        outcomes.setdefault(_outcome(function), {})[rank] = function
    # The fewest first, and among equals the one that lost most.
    sides = sorted(outcomes.values(), key=lambda side: (len(side), -next(iter(side.values()))["lost_seconds"]))
    lacking = [rank for rank in reports if rank not in by_rank]
    never = [rank for rank in lacking if reports[rank]["whole"] and not reports[rank]["unreported"]]
    parts = [sorted(side) for side in sides] + ([never] if never else [])
    most = max(map(len, parts))
    tied = [len(part) for part in parts].count(most) > 1
    example = next(iter(by_rank.values()))
    return {
        "name": example["name"],
        "file": example["file"],
        "line": example["line"],
        "seconds": spread({rank: function["seconds"] for rank, function in by_rank.items()}),
        "lost_seconds": spread({rank: function["lost_seconds"] for rank, function in by_rank.items()}),
        # With no largest group, none of them is the usual one.
        "differing_ranks": sorted(rank for part in parts if tied or len(part) < most for rank in part),
        "groups": [_group(side) for side in sides[:-1][: MAX_GROUPS - 1] + sides[-1:]],
        "ungrouped_ranks": sorted(rank for side in sides[MAX_GROUPS - 1 : -1] for rank in side),
        "never_compiled_ranks": never,
        "unknown_ranks": sorted(set(lacking) - set(never)),
    }


def functions(reports: dict[int, CompileReport]) -> list[JobFunction]:
    """Each function once, those with the most trouble first."""
    found: dict[tuple[object, ...], dict[int, CompiledFunction]] = {}
    for rank, report in reports.items():
        seen: Counter[tuple[object, ...]] = Counter()
        for function in sorted(report["functions"], key=lambda function: function["file"]):
            key = (os.path.basename(function["file"]), function["line"], function["name"])
            seen[key] += 1
            found.setdefault((*key, seen[key]), {})[rank] = function

    def weight(function: JobFunction) -> tuple[object, ...]:
        broken = any(group["gave_up"] or group["failed"] for group in function["groups"])
        return broken, function["lost_seconds"]["max"], bool(function["differing_ranks"]), function["seconds"]["max"]

    return sorted((_function(by_rank, reports) for by_rank in found.values()), key=weight, reverse=True)
