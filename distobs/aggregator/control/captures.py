"""Starts, follows and cancels live captures. The ranks' part is `dumper/live/action.py`."""

from __future__ import annotations

import secrets
import time
from typing import NamedTuple, TypedDict

from distobs.aggregator.cluster.slot_reading import read_slots
from distobs.aggregator.control.coordinator import (
    ANSWER_SECONDS,
    Change,
    Coordinator,
    Proposed,
    RefusedError,
    SilenceError,
)
from distobs.aggregator.job import Job
from distobs.model.ranks import name_ranks
from distobs.model.text import duration, plural, size
from distobs.protocol import capture_limits, control, slots
from distobs.protocol.capture_limits import OPEN_STATES
from distobs.protocol.control import CaptureRequest, PatternMatches
from distobs.protocol.slots import CaptureState, CaptureStatus, DumpersReport

STALLED_SECONDS = 3.0
STALLED_STEPS = 3
# A capture is in the first of these that any of its ranks is in.
_STATE_ORDER = ("capturing", "waiting", "writing", "cancelled", "failed", "done")


class JobCapture(TypedDict):
    """One capture, over all ranks."""

    name: str
    state: CaptureState
    first_step: int | None
    steps: int
    modules: list[str] | None
    folders: list[str]
    hosts: list[str]
    dumps: int
    bytes: int
    stalled_for: float | None
    message: str
    notes: list[str]


class StartedCapture(NamedTuple):
    change: Change
    notes: list[str]  # what the user should know about it


class RepeatedError(RefusedError):
    """What is asked for has just been done, as by the first half of a double click."""


class _Stall(NamedTuple):
    seconds: float
    reason: str


async def start(job: Job, coordinator: Coordinator, request: CaptureRequest) -> StartedCapture:
    """A request with an empty name is given one. Raises RefusedError."""
    name = request["name"] or f"live_{time.strftime('%Y%m%d_%H%M%S', time.gmtime())}_{secrets.token_hex(2)}"
    request = request | {"name": name, "cancel": False}
    try:
        capture_limits.check(request)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    try:
        answers = await coordinator.ask(control.CAPTURE_MATCHES, request["modules"])
    except SilenceError as error:
        raise SilenceError(f"the job cannot reach the step: {error}.{_verdict(job)}") from None
    async with coordinator.starting_capture:
        if busy := await _open_captures(job, coordinator):
            begun = _started(coordinator).get(busy[0])
            refusal = RepeatedError if begun and begun.payload | {"name": name} == request else RefusedError
            raise refusal(f"the capture {busy[0]} is not over yet. To end it: distobs dump --cancel")
        if blind := [rank for rank, each in answers.items() if not each.position["mode"]]:
            raise RefusedError(f"a capture needs the steps source, which is off on {name_ranks(blind)}")
        notes = _check_patterns(job, request, [each.answer for each in answers.values() if each.answer])
        later = f" for step {request['at']}" if request["at"] else ""
        change = await coordinator.propose(control.CAPTURE, request, f"capture {name}{later}", now=bool(later))
    return StartedCapture(change, notes)


async def _open_captures(job: Job, coordinator: Coordinator) -> list[str]:
    reading = await read_slots(job.fan_out, slots.DUMPER, job.all_ranks, ANSWER_SECONDS)
    return [each["name"] for each in describe(job, coordinator, reading.documents) if each["state"] in OPEN_STATES]


def _check_patterns(job: Job, request: CaptureRequest, answers: list[list[PatternMatches]]) -> list[str]:
    """Returns notes for the user. One rank with a match is enough: a pipeline stage has only its own layers."""
    if not answers and request["at"] is None:
        raise RefusedError(
            "no rank has called a module with parameters yet, or it does so only inside a compiled function, "
            f"where nothing can be captured. For a job that is starting, name a step with --at.{_verdict(job)}"
        )
    notes = []
    for pattern, found in zip(request["modules"], zip(*answers, strict=True), strict=False):
        plain = max(each["plain"] for each in found)
        compiled = max(each["compiled"] for each in found)
        relevant = [each for each in found if each["compiled"] or not compiled]
        hints = list(dict.fromkeys(hint for each in relevant for hint in each["hints"]))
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
    names = await _open_captures(job, coordinator)
    if not names or (name and name not in names):
        refusal = RepeatedError if name in _started(coordinator) else RefusedError
        raise refusal(f"no capture called {name:.100} is open" if name else "no capture is open")
    name = name or names[0]
    begun = _started(coordinator).get(name)
    if begun:
        request = begun.payload | {"cancel": True}
    else:
        request = CaptureRequest(name=name, steps=1, at=None, modules=["*"], grads=False, stats_only=False, cancel=True)
    made = await coordinator.propose(control.CAPTURE, request, f"the end of capture {name}", now=True)
    if made.state == "called_off":
        raise RefusedError(made.message)
    if begun:
        await coordinator.hurry(begun.change)
    return name


def _started(coordinator: Coordinator) -> dict[str, Proposed[CaptureRequest]]:
    return {
        each.payload["name"]: each
        for each in coordinator.changes_of(control.CAPTURE)
        if not each.payload["cancel"] and each.change.state != "called_off"
        if each.change.attempt == coordinator.roster.attempt
    }


def describe(job: Job, coordinator: Coordinator, reports: dict[int, DumpersReport | None]) -> list[JobCapture]:
    """Each capture over all of those ranks, the newest first."""
    found: dict[str, dict[int, CaptureStatus]] = {}
    for rank, report in reports.items():
        if report:
            for status in report["captures"]:
                found.setdefault(status["name"], {})[rank] = status
    started = _started(coordinator)
    found |= {name: {} for name, each in started.items() if name not in found and each.change.state == "committed"}
    return [_describe(job, name, started.get(name), found[name], list(reports)) for name in reversed(found)]


def _describe(
    job: Job, name: str, begun: Proposed[CaptureRequest] | None, by_rank: dict[int, CaptureStatus], ranks: list[int]
) -> JobCapture:
    parts = list(by_rank.values())
    states = job.roster.states().known
    planned = (begun.payload["at"] or begun.change.step + 1) if begun else None
    first = min((each["first_step"] for each in parts if each["first_step"]), default=planned)
    steps = begun.payload["steps"] if begun else parts[0]["steps"]
    dumps = sum(each["dumps"] for each in parts)
    written = sum(each["bytes"] for each in parts)

    seen = {rank: by_rank[rank]["state"] if rank in by_rank else "waiting" for rank in ranks}
    unfinished = [rank for rank, state in seen.items() if state in OPEN_STATES]
    ended = [rank for rank in unfinished if rank in states and not states[rank].alive]
    state: CaptureState = "failed" if ended else min(seen.values(), key=_STATE_ORDER.index, default="waiting")

    troubles: dict[str, list[int]] = {"it ended first": ended} if ended else {}
    for rank, status in by_rank.items():
        if trouble := _trouble(status, first):
            troubles.setdefault(trouble, []).append(rank)
    unknown = set(job.all_ranks) - set(ranks)
    if unknown and not unfinished:
        troubles["nothing is known"] = sorted(unknown)
    notes = [f"On {name_ranks(blamed)}: {text}" for text, blamed in list(troubles.items())[:8]]
    if state == "done" and (troubles or not dumps):
        state = "failed"
        notes = notes or ["None of the chosen modules was called with a tensor in those steps."]
    if never_called := _never_called(parts):
        notes.append(f"Never called, or called only inside compiled code: {never_called}.")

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
    stall = _stall(job, unfinished) if state in ("waiting", "capturing") else None
    return {
        "name": name,
        "state": state,
        "first_step": first,
        "steps": steps,
        "modules": begun.payload["modules"] if begun else None,
        "folders": sorted({each["folder"] for each in parts if each["dumps"]}),
        "hosts": sorted({states[rank].host for rank, each in by_rank.items() if each["dumps"] and rank in states}),
        "dumps": dumps,
        "bytes": written,
        "stalled_for": stall.seconds if stall else None,
        "message": f"The job cannot {goal}: {stall.reason}" if stall else messages[state],
        "notes": notes,
    }


def _trouble(status: CaptureStatus, first_step: int | None) -> str:
    if status["trouble"]:
        return status["trouble"]
    if status["first_step"] not in (first_step, None):
        return f"it began late, at step {status['first_step']}"
    return f"{plural(status['errors'], 'tensor')} could not be recorded" if status["errors"] else ""


def _never_called(parts: list[CaptureStatus]) -> str:
    """The chosen modules that were not called, on the rank that has the most of them."""
    worst = max(parts, key=lambda each: each["not_called"], default=None)
    if not worst or not worst["not_called_names"]:
        return ""
    listed = ", ".join(worst["not_called_names"])
    more = worst["not_called"] - len(worst["not_called_names"])
    return f"{listed} and {more} more" if more else listed


def _stall(job: Job, ranks: list[int]) -> _Stall | None:
    """How long, and in words, if some of those ranks have ended no step for much longer than their steps take."""
    states = job.roster.states().known
    ages = {}
    for rank in states.keys() & set(ranks):
        state = states[rank]
        age = state.uptime if state.step_age is None else state.step_age
        if age > max(STALLED_SECONDS, STALLED_STEPS * (state.step_seconds or 0.0)):
            ages[rank] = age
    if not ages:
        return None
    step = min(states[rank].steps for rank in ages) + 1
    seconds = min(ages.values())
    where = f"{name_ranks(ages)} {'has' if len(ages) == 1 else 'have'} been in step {step} for {duration(seconds)}"
    return _Stall(seconds, f"{where}.{_verdict(job) or ' It hangs, is idle, or does something other than steps.'}")


def _verdict(job: Job) -> str:
    halting = [finding for finding in job.verdict.findings if finding.costs_everything]
    return f" {halting[0].summary}" if halting else ""
