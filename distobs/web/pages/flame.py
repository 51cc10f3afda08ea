"""/flame: samples the training threads for a few seconds, and sets one rank against the rest."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from aiohttp import web

from distobs.diagnosis.wording import at, subject
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frame
from distobs.model.text import sentence
from distobs.protocol.wire import Answer, Profile
from distobs.web.pages.page import Asking, Result
from distobs.web.query import bad
from distobs.web.views.flame_graph import Side, boxes, costlier_line, side
from distobs.web.views.same_frames import SameFrames

MAX_RANKS = 16
MAX_SECONDS = 30
DEFAULT_SECONDS = 3
MAX_LINES = 10
LEAST_LISTED_SHARE = 0.015
_SLACK = 1.25  # a node gets only a share of the time that a fan-out has


async def flame(asking: Asking) -> Result:
    job, query = asking.job, asking.query
    seconds, full = math.ceil(query.seconds("duration", DEFAULT_SECONDS, MAX_SECONDS)), query.flag("full")
    focus = _focus(asking)
    pool = job.all_ranks if asking.ranks == [focus] else asking.ranks
    alive = {rank for rank, state in job.snapshot().ranks.items() if state.alive}
    ranks = choose(pool, focus, alive)
    if job.profiles.is_sampling:
        raise web.HTTPTooManyRequests(text="distobs: the ranks are being sampled; try again when that is done.\n")
    job.profiles.is_sampling = True
    try:
        fetched = await job.fan_out.fetch("flame", ranks, seconds * _SLACK + asking.timeout, seconds=seconds)
    finally:
        job.profiles.is_sampling = False
    taken: dict[int, Profile] = {rank: profile for result in fetched.results for rank, profile in result.items()}
    failures = fetched.failures | {rank: profile.failure for rank, profile in taken.items() if profile.failure}
    good = {rank: profile for rank, profile in taken.items() if not profile.failure}
    asked = sorted(set(ranks) & set(asking.ranks))
    replaced = Answer.failure("missing", "it has just been replaced")
    data = await asyncio.to_thread(compare, good, focus, not full) | {"duration": seconds, "focus": focus}
    shown = {"full": full, "most_seconds": MAX_SECONDS, "last_rank": job.roster.world_size - 1}
    failed = {rank: failures.get(rank, replaced) for rank in asked if rank not in good}
    return Result("flame.html", data, lambda: str(data["summary"]), asked, failed, shown)


def _focus(asking: Asking) -> int | None:
    try:
        chosen = asking.query.choice("focus", ("auto", "none", *map(str, asking.job.all_ranks)))
    except web.HTTPBadRequest:
        raise bad("focus", "it must be one of the job's ranks, auto or none") from None
    if chosen != "auto":
        return None if chosen == "none" else int(chosen)
    if len(asking.ranks) == 1:
        return asking.ranks[0]
    asked = set(asking.ranks)
    # A finding that names every rank has no rest to set one against.
    named = (finding.ranks for finding in asking.job.verdict.findings if not asked <= set(finding.ranks))
    return next((rank for ranks in named for rank in ranks if rank in asked), None)


def choose(ranks: list[int], focus: int | None, alive: set[int]) -> list[int]:
    """The rank in focus, and as many others as may be sampled, spread evenly."""
    first = [] if focus is None else [focus]
    rest, room = [rank for rank in ranks if rank != focus], MAX_RANKS - len(first)
    if len(rest) > room:
        rest = [rank for rank in rest if rank in alive] or rest
    return sorted({*first, *(rest[place * len(rest) // room] for place in range(room) if rest)})


def compare(profiles: dict[int, Profile], focus: int | None, folded: bool = True) -> dict[str, Any]:
    parts = [{r: each for r, each in profiles.items() if (r == focus) == in_focus} for in_focus in (True, False)]
    same = SameFrames()
    sides = [side(part, folded, same) for part in parts if part]
    if not sides:
        return {"summary": "No rank could be sampled.", "differs": False, "lines": [], "graphs": [], "fallback": []}
    one, other = sides[0], sides[1] if len(sides) > 1 else None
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


def _summary(one: Side, other: Side | None, line: Frame | None) -> str:
    if other and line:
        shares = f"{one.lines[line]:.0%} of its time, against {other.lines.get(line, 0):.0%} on {_name(other)}"
        return f"{subject(one.ranks)} spends more time at {at((line,))}: {shares}."
    top = max(one.own, key=one.own.__getitem__)
    busiest = f"{one.own[top]:.0%} of the time at {at((top,))}"
    if other:
        return f"No line takes clearly more time on {_name(one)} than on {_name(other)}. It spends {busiest}."
    return f"{sentence(_name(one))} {'spends' if len(one.ranks) == 1 else 'spend'} {busiest}."


def _name(one: Side) -> str:
    return name_ranks(one.ranks) if len(one.ranks) <= 8 else f"{len(one.ranks)} sampled ranks"


def _lines(one: Side, other: Side | None) -> list[dict[str, Any]]:
    """The user's lines on which the two sides differ most; with one side, those that take most time."""
    theirs = other.own if other else {}
    excess = {frame: one.own.get(frame, 0) - theirs.get(frame, 0) for frame in (*one.own, *theirs)}
    visible = (frame for frame in excess if max(one.own.get(frame, 0), theirs.get(frame, 0)) >= LEAST_LISTED_SHARE)
    largest = sorted(visible, key=lambda frame: -abs(excess[frame]))[:MAX_LINES]
    return [
        {"frame": frame, "share": one.own.get(frame, 0.0), "other_share": theirs.get(frame, 0.0) if other else None}
        for frame in sorted(largest, key=lambda frame: -excess[frame])
    ]
