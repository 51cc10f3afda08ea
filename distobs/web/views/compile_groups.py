"""Joins the ranks' compile reports: each function once, with the ranks that fared alike as one group."""

from __future__ import annotations

import os
import re
from collections import Counter
from statistics import median
from typing import Any

MAX_GROUPS = 6  # for one function

Document = dict[str, Any]
_NUMBER = re.compile(r"\d+")
_DETAILS = ("history", "guards", "graph_breaks", "failures", "bypasses")


def spread(seconds: dict[int, float]) -> Document:
    slowest = max(seconds, key=seconds.__getitem__)
    return {"median": median(seconds.values()), "max": seconds[slowest], "max_rank": slowest}


def site(item: Document) -> tuple[str, int]:
    """Without its folder, which may differ from node to node."""
    where = item["where"]
    return (os.path.basename(where["file"]), where["line"]) if where else ("", 0)


def _story(function: Document) -> tuple[object, ...]:
    """What must be equal for two ranks to agree. Times, cache luck and the sizes in a guard need not be."""
    return (
        function["compilations"],
        function["recompiles"],
        function["gave_up"],
        frozenset(_NUMBER.sub("", guard["condition"]) for guard in function["guards"]),
        frozenset((site(each), each["reason"]) for each in function["graph_breaks"]),
        frozenset((site(each), each["type"]) for each in function["failures"]),
    )


def _group(by_rank: dict[int, Document]) -> Document:
    ranks = sorted(by_rank)
    example = by_rank[ranks[0]]
    return {
        "ranks": ranks,
        **{name: example[name] for name in ("compilations", "recompiles", "failed", "gave_up", *_DETAILS)},
        **{name: spread({rank: by_rank[rank][name] for rank in ranks}) for name in ("seconds", "lost_seconds")},
        "cache_ranks": {
            result: [rank for rank in ranks if by_rank[rank]["caches"].get(result)]
            for result in ("hit", "miss", "bypass")
        },
    }


def _function(by_rank: dict[int, Document], reports: dict[int, Document]) -> Document:
    stories: dict[tuple[object, ...], dict[int, Document]] = {}
    for rank, function in by_rank.items():
        stories.setdefault(_story(function), {})[rank] = function
    # The fewest first, and among equals the one that lost most.
    sides = sorted(stories.values(), key=lambda side: (len(side), -next(iter(side.values()))["lost_seconds"]))
    lacking = [rank for rank in reports if rank not in by_rank]
    never = [rank for rank in lacking if reports[rank]["whole"] and not reports[rank]["unreported"]]
    parts = [sorted(side) for side in sides] + ([never] if never else [])
    most = max(map(len, parts))
    tied = sum(len(part) == most for part in parts) > 1
    example = next(iter(by_rank.values()))
    return {
        **{name: example[name] for name in ("name", "file", "line")},
        **{name: spread({rank: by_rank[rank][name] for rank in by_rank}) for name in ("seconds", "lost_seconds")},
        # With no largest group, none of them is the usual one.
        "differing_ranks": sorted(rank for part in parts if tied or len(part) < most for rank in part),
        "groups": [_group(side) for side in sides[:-1][: MAX_GROUPS - 1] + sides[-1:]],
        "ungrouped_ranks": sorted(rank for side in sides[MAX_GROUPS - 1 : -1] for rank in side),
        "never_compiled_ranks": never,
        "unknown_ranks": sorted(set(lacking) - set(never)),
    }


def functions(reports: dict[int, Document]) -> list[Document]:
    """Those with the most trouble first."""
    found: dict[tuple[object, ...], dict[int, Document]] = {}
    for rank, report in reports.items():
        seen: Counter[tuple[object, ...]] = Counter()
        for function in sorted(report["functions"], key=lambda function: function["file"]):
            key = (os.path.basename(function["file"]), function["line"], function["name"])
            seen[key] += 1
            found.setdefault((*key, seen[key]), {})[rank] = function

    def weight(function: Document) -> tuple[object, ...]:
        broken = any(group["gave_up"] or group["failed"] for group in function["groups"])
        return broken, function["lost_seconds"]["max"], bool(function["differing_ranks"]), function["seconds"]["max"]

    return sorted((_function(by_rank, reports) for by_rank in found.values()), key=weight, reverse=True)
