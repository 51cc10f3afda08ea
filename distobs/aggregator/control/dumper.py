"""Changes the script's own dumper on every rank between two steps. The ranks' part is `dumper/sglang/remote.py`."""

from __future__ import annotations

import asyncio
import time
from typing import Any, NamedTuple

from distobs.aggregator.control.coordinator import Change, Coordinator, RankAnswer, RefusedError
from distobs.host import tasks
from distobs.model.ranks import name_ranks
from distobs.protocol import control
from distobs.protocol.control import DumperActivity, DumperChange

# A job is idle after twice its usual step with no step, within these bounds.
LEAST_IDLE_SECONDS = 1.0
MOST_IDLE_SECONDS = 5.0
_POLL_SECONDS = 0.1

_Activities = dict[int, RankAnswer[DumperActivity]]


class DumperChanged(NamedTuple):
    change: Change
    in_effect: bool


async def states(coordinator: Coordinator) -> list[dict[str, Any]]:
    """What each rank's `get_state()` returns, in the order of the ranks."""
    return [each.answer for each in (await coordinator.ask(control.DUMPER_STATE, "state")).values()]


async def change(coordinator: Coordinator, method: str, fields: dict[str, Any], seconds: float) -> DumperChanged:
    """Raises RefusedError if nothing has changed or will."""
    deadline = time.monotonic() + seconds
    payload = DumperChange(method=method, fields=fields)
    first = await coordinator.ask(control.DUMPER_ACTIVITY, payload)
    latest = first
    while not _is_idle(coordinator, latest) and not _is_moving(first, latest):
        if time.monotonic() > deadline:
            busy = [rank for rank, each in latest.items() if each.answer["mid_step"]] or list(latest)
            raise RefusedError(
                f"nothing has changed: {name_ranks(busy)} did not come to the end of a step within {seconds:g} s. "
                "The job hangs, or its steps need a longer ?timeout=."
            )
        await asyncio.sleep(_POLL_SECONDS)
        latest = await coordinator.ask(control.DUMPER_ACTIVITY, "activity")
    title = f"dumper {method} ({', '.join(fields):.100})" if fields else f"dumper {method}"
    made = await coordinator.propose(control.DUMPER, payload, title, now=_is_idle(coordinator, latest))
    if made.state == "called_off":
        raise RefusedError(made.message)
    landing = tasks.spawn(_land(coordinator, made))
    await asyncio.wait([landing], timeout=max(deadline - time.monotonic(), LEAST_IDLE_SECONDS))
    return DumperChanged(made, landing.done())


async def _land(coordinator: Coordinator, made: Change) -> None:
    """Waits until it is in effect, and hurries it in an idle job: a server may run out of requests before the step."""
    pause = _POLL_SECONDS
    while coordinator.roster.attempt == made.attempt and made.state in ("committed", "applied"):
        pause = min(1.0, 1.2 * pause)
        await made.wait(pause)
        applied = made.state == "applied"
        try:
            activities = await coordinator.ask(control.DUMPER_ACTIVITY, "activity")
            if applied and not any(each.answer["deferred"] for each in activities.values()):
                return
            if _is_idle(coordinator, activities):
                await coordinator.hurry(made)
                await coordinator.ask(control.DUMPER_ACTIVITY, "settle")
        except RefusedError:
            if applied:
                return
        await asyncio.sleep(pause if applied else 0)


def _is_idle(coordinator: Coordinator, activities: _Activities) -> bool:
    """Ranks that count no steps have none to wait for."""
    paces = [state.step_seconds or 0.0 for state in coordinator.roster.states().known.values()]
    enough = min(MOST_IDLE_SECONDS, max(LEAST_IDLE_SECONDS, 2 * max(paces, default=0.0)))
    answers = [each.answer for each in activities.values() if each.position["mode"]]
    return all(not answer["mid_step"] and answer["quiet"] > enough for answer in answers)


def _is_moving(before: _Activities, after: _Activities) -> bool:
    return any(each.position["steps"] != before.get(rank, each).position["steps"] for rank, each in after.items())
