"""The script's own dumper, the live captures, and the tensors of one of them with their statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distobs.aggregator.control import captures
from distobs.aggregator.control.coordinator import Coordinator
from distobs.web.pages.page import Asking, Result

ARGUMENTS = ("capture", "name")
MAX_LISTED_RANKS = 8
OWN = "-"  # in place of a capture's name, which cannot begin with a dash


async def dumper(
    coordinator: Coordinator, arguments: Mapping[str, str], shown: dict[str, Any], asking: Asking
) -> Result:
    job = asking.job
    slots, silent = await captures.read_slots(job, job.all_ranks, asking.timeout)
    failures = {rank: answer for rank, answer in silent.items() if rank in asking.ranks}
    found = captures.describe(job, coordinator, slots)
    own = _own({rank: slots[rank]["own"] for rank in asking.ranks if slots.get(rank, {}).get("own")})
    chosen = arguments.get("capture") or next((each["name"] for each in found if each["dumps"]), OWN)
    listed, containing = [rank for rank in asking.ranks if rank in slots][:MAX_LISTED_RANKS], arguments.get("name", "")
    fetched = await job.fan_out.fetch(
        "dumps", listed, asking.timeout, capture=None if chosen == OWN else chosen, containing=containing
    )
    listings = sorted(pair for result in fetched.results for pair in result.items())
    data = {
        "dumper": own,
        "captures": found,
        "listed": chosen,
        "dumps": [{"rank": rank, **listing} for rank, listing in listings],
        "ranks_not_listed": len(asking.ranks) - len(failures) - len(listed),
    }
    shown = shown | {"containing": containing, "own_name": OWN}
    return Result("dumper.html", data, lambda: "", asking.ranks, failures | fetched.failures, shown)


def _own(statuses: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
    """Ranks in the same state make one row."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for rank, status in statuses.items():
        groups.setdefault((status["enabled"], status["folder"], status["stopped"]), []).append(rank)
    return [
        {
            "ranks": ranks,
            "enabled": enabled,
            "folder": folder,
            "stopped": stopped,
            "step": min(statuses[rank]["step"] for rank in ranks),
            **{key: sum(statuses[rank][key] for rank in ranks) for key in ("dumps", "bytes", "queued", "errors")},
        }
        for (enabled, folder, stopped), ranks in groups.items()
    ]
