"""Starts, follows and cancels live captures. The ranks' half is `dumper/live/action.py`."""

from __future__ import annotations

import secrets
import time
from typing import Any

from distobs.aggregator.cluster import slot_reading
from distobs.aggregator.control.coordinator import Change, Coordinator, RefusedError, SilenceError
from distobs.aggregator.job import Job
from distobs.model.ranks import name_ranks
from distobs.model.text import duration, plural, size
from distobs.protocol import capture_limits as model
from distobs.protocol.wire import Answer

STALLED_SECONDS = 3.0
STALLED_STEPS = 3
Slots = dict[int, dict[str, Any]]


async def read_slots(job: Job, ranks: list[int], timeout: float) -> tuple[Slots, dict[int, Answer]]:
    slots, failures = await slot_reading.read_slots(job.fan_out, "dumper", ranks, timeout)
    return {rank: slot or {} for rank, slot in slots.items()}, failures


async def start(job: Job, coordinator: Coordinator, wish: dict[str, Any]) -> tuple[Change, list[str]]:
    """The change, and what the user should know about it. Raises RefusedError."""
    name = wish["name"] or f"live_{time.strftime('%Y%m%d_%H%M%S', time.gmtime())}_{secrets.token_hex(2)}"
    wish = wish | {"name": name, "cancel": False}
    try:
        model.check(wish)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    try:
        positions = await coordinator.ask("capture", wish["modules"])
    except SilenceError as error:
        raise SilenceError(f"the job cannot reach the step: {error}.{_verdict(job)}") from None
    slots, _ = await read_slots(job, job.all_ranks, 3.0)
    if busy := [each["name"] for each in describe(job, coordinator, slots) if each["state"] in model.OPEN_STATES]:
        raise RefusedError(f"the capture {busy[0]} is not over yet. To end it: distobs dump --cancel")
    if blind := [rank for rank, each in positions.items() if not each["mode"]]:
        raise RefusedError(f"a capture needs the steps source, which is off on {name_ranks(blind)}")
    notes = _check_patterns(job, wish, positions)
    later = f" for step {wish['at']}" if wish["at"] else ""
    return await coordinator.propose("capture", wish, f"capture {name}{later}", now=bool(later)), notes


def _check_patterns(job: Job, wish: dict[str, Any], positions: dict[int, Any]) -> list[str]:
    """One rank with a match is enough: a pipeline stage has only its own layers."""
    answers = [each["answer"] for each in positions.values() if each["answer"]]
    if not answers and wish["at"] is None:
        raise RefusedError(
            "no rank has called a module with parameters yet, or it does so only inside a compiled function, "
            f"where nothing can be captured. For a job that is starting, name a step with --at.{_verdict(job)}"
        )
    notes = []
    for pattern, found in zip(wish["modules"], zip(*answers, strict=True), strict=False):
        plain, compiled = (max(each[key] for each in found) for key in ("plain", "compiled"))
        hints = list(
            dict.fromkeys(hint for each in found if each["compiled"] or not compiled for hint in each["hints"])
        )
        if not plain and compiled:
            raise RefusedError(
                f"{pattern!r} matches only modules inside torch.compile, which cannot be captured without compiling "
                f"again. The compiled module as a whole can: try {hints[0]!r}."
            )
        if not plain:
            raise RefusedError(f"{pattern!r} matches no module on any rank. The nearest: {', '.join(hints[:5])}")
        if compiled:
            notes.append(f"Left out, as inside torch.compile: {plural(compiled, 'module')} matching {pattern!r}.")
    return notes


async def cancel(job: Job, coordinator: Coordinator, name: str | None) -> str:
    """That capture, or whichever is open. What it has written stays."""
    slots, _ = await read_slots(job, job.all_ranks, 3.0)
    names = [each["name"] for each in describe(job, coordinator, slots) if each["state"] in model.OPEN_STATES]
    if not names or (name and name not in names):
        raise RefusedError(f"no capture called {name:.100} is open" if name else "no capture is open")
    name = name or str(names[0])
    begun = _started(coordinator).get(name)
    wish = begun.payload if begun else {"name": name, "steps": 1, "at": None, "modules": ["*"]}
    made = await coordinator.propose("capture", wish | {"cancel": True}, f"the end of capture {name}", now=True)
    if made.state == "called_off":
        raise RefusedError(made.message)
    if begun:
        await coordinator.hurry(begun)
    return name


def _started(coordinator: Coordinator) -> dict[str, Change]:
    return {
        change.payload["name"]: change
        for change in coordinator.changes
        if change.action == "capture" and not change.payload["cancel"] and change.state != "called_off"
        if change.attempt == coordinator.roster.attempt
    }


def describe(job: Job, coordinator: Coordinator, slots: Slots) -> list[dict[str, Any]]:
    """Each capture over all of those ranks, the newest first."""
    found: dict[str, dict[int, dict[str, Any]]] = {}
    for rank, slot in slots.items():
        for each in slot.get("captures", ()):
            found.setdefault(each["name"], {})[rank] = each
    started = _started(coordinator)
    found |= {name: {} for name, change in started.items() if name not in found and change.state == "committed"}
    return [_describe(job, name, started.get(name), found[name], list(slots)) for name in reversed(found)]


def _describe(
    job: Job, name: str, change: Change | None, by_rank: dict[int, dict[str, Any]], ranks: list[int]
) -> dict[str, Any]:
    parts, states = list(by_rank.values()), job.roster.states()[0]
    planned = change and (change.payload["at"] or change.step + 1)
    first = min((each["first_step"] for each in parts if each["first_step"]), default=planned)
    steps = change.payload["steps"] if change else parts[0]["steps"]
    seen = {rank: by_rank[rank]["state"] if rank in by_rank else "waiting" for rank in ranks}
    unfinished = [rank for rank, state in seen.items() if state in model.OPEN_STATES]
    ended = [rank for rank in unfinished if rank in states and not states[rank].alive]
    troubles: dict[str, list[int]] = {"it ended first": ended} if ended else {}
    for rank, each in by_rank.items():
        late = each["first_step"] not in (first, None) and f"it began late, at step {each['first_step']}"
        errors = each["errors"] and f"{plural(each['errors'], 'tensor')} could not be recorded"
        if trouble := each["trouble"] or late or errors:
            troubles.setdefault(trouble, []).append(rank)
    if not unfinished and (unknown := set(job.all_ranks) - set(ranks)):
        troubles["nothing is known"] = sorted(unknown)
    order = ("capturing", "waiting", "writing", "cancelled", "failed", "done")
    state = "failed" if ended else min(seen.values(), key=order.index, default="waiting")
    dumps, written = (sum(each[key] for each in parts) for key in ("dumps", "bytes"))
    notes = [f"On {name_ranks(blamed)}: {text}" for text, blamed in list(troubles.items())[:8]]
    if state == "done" and (troubles or not dumps):
        state, notes = "failed", notes or ["None of the chosen modules was called with a tensor in those steps."]
    if quiet := max(parts, key=lambda each: each["not_called"], default={}).get("not_called_names"):
        more = max(each["not_called"] for each in parts) - len(quiet)
        listed = ", ".join(quiet) + f" and {more} more" * bool(more)
        notes.append(f"Never called, or called only inside compiled code: {listed}.")
    span = f"step {first}" if steps == 1 else f"steps {first}-{(first or 0) + steps - 1}"
    amount = f"{plural(dumps, 'tensor')}, {size(written)}"
    messages = {
        "waiting": f"Waiting for step {first}.",
        "capturing": f"Capturing {span}: {amount} so far.",
        "writing": f"Writing {span}: {amount} so far.",
        "done": f"Captured {span} on {name_ranks(ranks)}: {amount}.",
        "cancelled": f"Cancelled, after {amount}.",
        "failed": f"The capture of {span} is incomplete: {amount}.",
    }
    goal = f"reach step {first}" if state == "waiting" else f"finish {span}"
    stalled_for, why = _stall(job, unfinished) if state in ("waiting", "capturing") else (None, "")
    return {
        "name": name,
        "state": state,
        "first_step": first,
        "steps": steps,
        "modules": change.payload["modules"] if change else None,
        "folders": sorted({each["folder"] for each in parts if each["dumps"]}),
        "hosts": sorted({states[rank].host for rank, each in by_rank.items() if each["dumps"] and rank in states}),
        "dumps": dumps,
        "bytes": written,
        "stalled_for": stalled_for,
        "message": f"The job cannot {goal}: {why}" if why else messages[state],
        "notes": notes,
    }


def _stall(job: Job, ranks: list[int]) -> tuple[float | None, str]:
    """How long, and in words, if some of those ranks have ended no step for much longer than their steps take."""
    states, ages = job.roster.states()[0], {}
    for rank in states.keys() & set(ranks):
        state = states[rank]
        age = state.uptime if state.step_age is None else state.step_age
        if age > max(STALLED_SECONDS, STALLED_STEPS * (state.step_seconds or 0.0)):
            ages[rank] = age
    if not ages:
        return None, ""
    step = min(states[rank].steps for rank in ages) + 1
    seconds = min(ages.values())
    where = f"{name_ranks(ages)} {'has' if len(ages) == 1 else 'have'} been in step {step} for {duration(seconds)}"
    return seconds, f"{where}.{_verdict(job) or ' It hangs, is idle, or does something other than steps.'}"


def _verdict(job: Job) -> str:
    halting = [finding for finding in job.verdict.findings if finding.costs_everything]
    return f" {halting[0].summary}" if halting else ""
