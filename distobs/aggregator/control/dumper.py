"""Changes the script's own dumper on every rank between two steps. Its other half is `dumper/sglang/remote.py`."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from distobs.aggregator.control.coordinator import Change, Coordinator, RefusedError
from distobs.host import tasks
from distobs.model.ranks import name_ranks

# A job is idle after twice its usual step with no step, within these bounds.
LEAST_IDLE_SECONDS, MOST_IDLE_SECONDS = 1.0, 5.0
_POLL_SECONDS = 0.1


async def states(coordinator: Coordinator) -> list[Any]:
    return [position["answer"] for _, position in sorted((await coordinator.ask("dumper", "state")).items())]


async def change(coordinator: Coordinator, method: str, fields: dict[str, Any], seconds: float) -> tuple[Change, bool]:
    """The change, and whether it is in effect yet. Raises RefusedError if nothing has changed or will."""
    deadline = time.monotonic() + seconds
    first = positions = await coordinator.ask("dumper", {"method": method, "fields": fields})
    while not (idle := _is_idle(coordinator, positions)) and not _is_moving(first, positions):
        if time.monotonic() > deadline:
            busy = [rank for rank, each in positions.items() if each["answer"]["mid_step"]] or list(positions)
            raise RefusedError(
                f"nothing has changed: {name_ranks(busy)} did not come to the end of a step within {seconds:g} s. "
                "The job hangs, or its steps need a longer ?timeout=."
            )
        await asyncio.sleep(_POLL_SECONDS)
        positions = await coordinator.ask("dumper", "activity")
    title = f"dumper {method}" + (f" ({', '.join(fields):.100})" if fields else "")
    made = await coordinator.propose("dumper", {"method": method, "fields": fields}, title, now=idle)
    if made.state == "called_off":
        raise RefusedError(made.message)
    landing = tasks.spawn(_land(coordinator, made))
    await asyncio.wait([landing], timeout=max(deadline - time.monotonic(), LEAST_IDLE_SECONDS))
    return made, landing.done()


async def _land(coordinator: Coordinator, made: Change) -> None:
    """A server may run out of requests before the agreed step."""
    pause = _POLL_SECONDS
    while coordinator.roster.attempt == made.attempt and made.state in ("committed", "applied"):
        await made.wait(pause := min(1.0, 1.2 * pause))
        applied = made.state == "applied"
        try:
            positions = await coordinator.ask("dumper", "activity")
            if applied and not any(each["answer"]["deferred"] for each in positions.values()):
                return
            if _is_idle(coordinator, positions):
                await coordinator.hurry(made)
                await coordinator.ask("dumper", "settle")
        except RefusedError:
            if applied:
                return
        await asyncio.sleep(pause * applied)


def _is_idle(coordinator: Coordinator, positions: dict[int, Any]) -> bool:
    """Ranks that count no steps have none to wait for."""
    paces = [state.step_seconds or 0.0 for state in coordinator.roster.states()[0].values()]
    enough = min(MOST_IDLE_SECONDS, max(LEAST_IDLE_SECONDS, 2 * max(paces, default=0.0)))
    answers = [each["answer"] for each in positions.values() if each["mode"]]
    return all(not answer["mid_step"] and answer["quiet"] > enough for answer in answers)


def _is_moving(before: dict[int, Any], after: dict[int, Any]) -> bool:
    return any(each["steps"] != before.get(rank, each)["steps"] for rank, each in after.items())
