"""An incident as one HTML file, to attach to a ticket. It has no script, and no link that leaves it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from distobs.aggregator.overview import overview
from distobs.diagnosis.rules import kind_of
from distobs.model.findings import Diagnosis
from distobs.model.frames.last_stacks import shown_stacks
from distobs.model.frames.stacks import group_stacks
from distobs.model.snapshot import Snapshot
from distobs.web import rendering
from distobs.web.views import rank_view
from distobs.web.views.charts import charts
from distobs.web.views.rank_map import rank_map

MOST_RANKS = 16
MOST_STACKS = 24


def incident_page(
    diagnosis: Diagnosis, snapshot: Snapshot | None, source: str, stderr: str = "", command: Sequence[str] = ()
) -> str:
    """`source` says where the evidence came from, such as a bundle's path. `stderr` is a bundle's stderr.txt."""
    values: dict[str, object] = {"verdict": diagnosis, "source": source, "snapshot": snapshot, "kind_of": kind_of}
    values |= {"stderr": stderr, "command": shlex.join(command)}
    detailed: list[int] = []
    if snapshot is not None:
        glance = overview(diagnosis, snapshot)
        detailed = _most_relevant(diagnosis, snapshot)
        named = {rank for finding in diagnosis.findings for rank in finding.ranks}
        by_rank = shown_stacks(snapshot)
        stacks = group_stacks(by_rank)
        stacks.sort(key=lambda group: named.isdisjoint(group.ranks))
        values |= {
            "overview": glance,
            "map": rank_map(glance, snapshot),
            "charts": [chart for chart in charts(glance, snapshot) if chart.value],
            "stacks": stacks[:MOST_STACKS],
            "stacks_left_out": sorted(rank for group in stacks[MOST_STACKS:] for rank in group.ranks),
            "without_stack": [rank for rank in range(snapshot.world_size) if rank not in by_rank],
        }
    template = rendering.own_templates().get_template("incident.html")
    return template.render(
        values, detailed=detailed, rank_view=rank_view, href=lambda rank: f"#rank-{rank}" if rank in detailed else None
    )


def _most_relevant(diagnosis: Diagnosis, snapshot: Snapshot) -> list[int]:
    ranks = [
        rank
        for finding in diagnosis.findings
        for rank in (*finding.ranks[:8], *(place.rank for place in finding.where), *finding.waiting_ranks[:2])
    ]
    return [rank for rank in dict.fromkeys([*ranks, *snapshot.ranks]) if rank in snapshot.ranks][:MOST_RANKS]
