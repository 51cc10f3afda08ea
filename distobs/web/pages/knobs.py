"""Each knob that was read, with its value and source on each rank."""

from __future__ import annotations

from typing import Any

from distobs.aggregator.control import knobs as job_knobs
from distobs.aggregator.control.coordinator import Coordinator
from distobs.web.pages.page import Asking, Result


async def knobs(coordinator: Coordinator, shown: dict[str, Any], asking: Asking) -> Result:
    changes = [change for change in coordinator.changes if change.action == "knob"]
    # Ranks are not read at one instant, so around a change's step they differ without disagreeing.
    changing = {change.payload["name"] for change in changes if change.state == "committed" and not change.ranks}
    found, failures, left_out = await job_knobs.survey(asking.job, asking.ranks, asking.timeout)
    for knob in found:
        knob["differs"] &= knob["name"] not in changing
    data = {
        "knobs": found,
        "knobs_left_out": left_out,
        "changes": [{"name": change.payload["name"], **change.document()} for change in reversed(changes)],
    }
    return Result("knobs.html", data, lambda: "", asking.ranks, failures, shown)
