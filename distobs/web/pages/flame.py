"""/flame: samples the training threads for a few seconds, and sets one rank against the rest."""

from __future__ import annotations

import asyncio
import math

from aiohttp import web

from distobs.diagnosis.wording import at, subject
from distobs.model.frames.stacks import SameFrames
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frame
from distobs.model.text import sentence
from distobs.protocol.requests import Flame
from distobs.protocol.wire import Profile
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.query import bad
from distobs.web.views.flame_graph import SampledRanks, boxes, costlier_line, side

MAX_RANKS = 16
MAX_SECONDS = 30
DEFAULT_SECONDS = 3
MAX_LINES = 10
LEAST_LISTED_SHARE = 0.015
_SLACK = 1.25  # a node gets only a share of the time that a fan-out has


async def flame(request: PageRequest) -> PageResult:
    job = request.job
    seconds = math.ceil(request.query.seconds("duration", DEFAULT_SECONDS, MAX_SECONDS))
    full = request.query.flag("full")
    focus = _focus(request)
    # The rank in the address is never all of "the rest", whichever rank is in focus.
    pool = job.all_ranks if len(request.ranks) == 1 and focus is not None else request.ranks
    states = job.snapshot().ranks
    alive = {rank for rank, state in states.items() if state.alive}
    ranks = choose(pool, focus, alive)
    if job.profiles.is_sampling:
        raise web.HTTPTooManyRequests(text="distobs: the ranks are being sampled; try again when that is done.\n")
    job.profiles.is_sampling = True
    try:
        gathered = await job.fan_out.ask(Flame(seconds), ranks, seconds * _SLACK + request.timeout)
    finally:
        job.profiles.is_sampling = False
    data = await asyncio.to_thread(compare, gathered.result, focus, not full) | {"duration": seconds, "focus": focus}
    step_seconds = max((states[rank].step_seconds or 0.0 for rank in ranks if rank in states), default=0.0)
    shown = {
        "full": full,
        "most_seconds": MAX_SECONDS,
        "last_rank": job.roster.world_size - 1,
        "stopped": [rank for rank in sorted(gathered.result) if rank in states and states[rank].stopped_for],
        "longer_step": step_seconds if step_seconds > seconds else None,
    }
    return PageResult("flame.html", data, ranks, gathered.failures, shown)


def _focus(request: PageRequest) -> int | None:
    try:
        chosen = request.query.choice("focus", ("auto", "none", *map(str, request.job.all_ranks)))
    except web.HTTPBadRequest:
        raise bad("focus", "it must be one of the job's ranks, auto or none") from None
    if chosen != "auto":
        return None if chosen == "none" else int(chosen)
    if len(request.ranks) == 1:
        return request.ranks[0]
    asked = set(request.ranks)
    # A finding that names every rank has no rest to set one against.
    named = (finding.ranks for finding in request.job.verdict.findings if not asked <= set(finding.ranks))
    return next((rank for ranks in named for rank in ranks if rank in asked), None)


def choose(ranks: list[int], focus: int | None, alive: set[int]) -> list[int]:
    """The rank in focus, and as many others as may be sampled, spread evenly."""
    first = [] if focus is None else [focus]
    rest = [rank for rank in ranks if rank != focus]
    count = MAX_RANKS - len(first)
    if len(rest) > count:
        rest = [rank for rank in rest if rank in alive] or rest
    return sorted({*first, *(rest[place * len(rest) // count] for place in range(count) if rest)})


def compare(profiles: dict[int, Profile], focus: int | None, collapsed: bool = True) -> dict[str, object]:
    in_focus = {rank: profile for rank, profile in profiles.items() if rank == focus}
    rest = {rank: profile for rank, profile in profiles.items() if rank != focus}
    same = SameFrames()
    sides = [side(part, collapsed, same) for part in (in_focus, rest) if part]
    if not sides:
        return {"summary": "No rank could be sampled.", "differs": False, "lines": [], "graphs": [], "fallback": []}
    one = sides[0]
    other = sides[1] if len(sides) > 1 else None
    line = costlier_line(one, other) if other else None
    unseen = f"Rank {focus} could not be sampled. " if focus is not None and focus not in profiles else ""
    return {
        "summary": unseen + _summary(one, other, line),
        "differs": line is not None,
        "lines": _lines(one, other),
        "graphs": [
            {"ranks": each.ranks, "samples": each.samples, "boxes": boxes(each, opposite)}
            for each, opposite in ((one, other), (other, one))
            if each
        ],
        "fallback": sorted(rank for rank, profile in profiles.items() if profile.source == "handler"),
    }


def _summary(one: SampledRanks, other: SampledRanks | None, line: Frame | None) -> str:
    if other and line:
        shares = f"{one.lines[line]:.0%} of its time, against {other.lines.get(line, 0):.0%} on {_name(other)}"
        return f"{subject(one.ranks)} spends more time at {at((line,))}: {shares}."
    top = max(one.own, key=one.own.__getitem__)
    busiest = f"{one.own[top]:.0%} of the time at {at((top,))}"
    if other:
        return f"No line takes clearly more time on {_name(one)} than on {_name(other)}. It spends {busiest}."
    return f"{sentence(_name(one))} {'spends' if len(one.ranks) == 1 else 'spend'} {busiest}."


def _name(one: SampledRanks) -> str:
    return name_ranks(one.ranks) if len(one.ranks) <= 8 else f"{len(one.ranks)} sampled ranks"


def _lines(one: SampledRanks, other: SampledRanks | None) -> list[dict[str, object]]:
    """The user's lines on which the two sides differ most; with one side, those that take most time."""
    theirs = other.own if other else {}
    excess = {frame: one.own.get(frame, 0) - theirs.get(frame, 0) for frame in (*one.own, *theirs)}
    visible = (frame for frame in excess if max(one.own.get(frame, 0), theirs.get(frame, 0)) >= LEAST_LISTED_SHARE)
    largest = sorted(visible, key=lambda frame: -abs(excess[frame]))[:MAX_LINES]
    return [
        {"frame": frame, "share": one.own.get(frame, 0.0), "other_share": theirs.get(frame, 0.0) if other else None}
        for frame in sorted(largest, key=lambda frame: -excess[frame])
    ]


_MENU = MenuEntry(Heading.CAUSE, "Flame graph", "a few seconds, sampled")
ROUTES = [
    Page("/flame", "Flame graph", flame, Level.PROFILE, _MENU, arguments=("duration", "focus", "full"), most_ranks=None)
]
