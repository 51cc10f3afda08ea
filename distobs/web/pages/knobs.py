"""/knobs: each knob that was read, with its value and source on each rank, and the routes that change one."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from aiohttp import web

from distobs.aggregator.control import knobs
from distobs.aggregator.control.coordinator import Change, Proposed, RefusedError
from distobs.aggregator.job import Job
from distobs.aggregator.overview import stands_still
from distobs.model.knobs import MAX_TEXT, check_name
from distobs.model.masking.secrets import mask_value
from distobs.model.text import duration
from distobs.protocol import control
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult, ranks_query, refresh_seconds
from distobs.web.query import MAX_TIMEOUT_SECONDS, Query
from distobs.web.responses import as_json
from distobs.web.routes.control import command, decode, job_to_change

WAIT_SECONDS = 10.0
_FORM_WAIT_SECONDS = 3.0


class _KnobBody(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: bool | int | float | str | None  # None unsets it
    force: bool = False


class _ComingValue(NamedTuple):
    """Of a change that waits for its step."""

    name: str
    text: str | None  # None unsets it
    when: str


async def _build(request: PageRequest) -> PageResult:
    proposed = request.job.coordinator.changes_of(control.KNOB)
    # Ranks are not read at one instant, so around a change's step they differ without disagreeing.
    changing = {each.payload["name"] for each in proposed if each.change.state == "committed" and not each.change.ranks}
    # Before the values: a change that lands meanwhile must not show as applied beside the old value.
    changes = [{"name": each.payload["name"], **each.change.document()} for each in reversed(proposed)]
    coming = [_coming(request.job, each) for each in proposed if each.change.state == "committed"]
    listing = await knobs.read_knobs(request.job, request.ranks, request.timeout)
    for knob in listing.knobs:
        if knob["name"] in changing:
            knob["differs"] = False
    data = {"knobs": listing.knobs, "knobs_left_out": listing.left_out, "changes": changes}
    shown = {"coming": coming, "refresh": refresh_seconds(len(request.ranks)) if coming else None}
    return PageResult("knobs.html", data, request.ranks, listing.failures, shown)


def _coming(job: Job, proposed: Proposed[control.KnobChange]) -> _ComingValue:
    name = proposed.payload["name"]
    text = proposed.payload["text"]
    step = proposed.change.step
    when = f"from step {step + 1}"
    if last := min(job.snapshot().ranks.values(), key=lambda state: state.steps, default=None):
        left = (step - last.steps) * (last.step_seconds or 0.0) - (last.step_age or 0.0)
        if stands_still(last):
            when += f", but the job has stood still in step {last.steps + 1} for {duration(last.idle)}"
        elif left >= 1:
            when += f", in about {duration(left)}"
    return _ComingValue(name, None if text is None else mask_value(name, text), when)


async def _change(job: Job, body: _KnobBody, seconds: float) -> Change:
    text = body.value if body.value is None or isinstance(body.value, str) else str(body.value).lower()
    try:
        check_name(body.name)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if len(text or "") > MAX_TEXT:
        raise RefusedError(f"the value of knob {body.name} is longer than {MAX_TEXT} characters")
    change = await knobs.change(job, job.coordinator, body.name, text, body.force)
    await change.wait(seconds)
    return change


async def _post_json(request: web.Request) -> web.Response:
    seconds = Query(request.query, ("timeout",)).seconds("timeout", WAIT_SECONDS, MAX_TIMEOUT_SECONDS)
    body = decode(await request.read(), _KnobBody, '{"name": "lr", "value": 0.1}')
    change = await _change(job_to_change(request), body, seconds)
    return as_json({"name": body.name, **change.document()}, 409 if change.state == "called_off" else 200)


async def _post_form(request: web.Request) -> web.Response:
    try:
        form = await request.post()
        body = _KnobBody(str(form["name"]), None if "unset" in form else str(form["value"]))
    except (LookupError, ValueError):
        raise web.HTTPBadRequest(text="distobs: the form needs a name and a value\n") from None
    await _change(job_to_change(request), body, _FORM_WAIT_SECONDS)
    raise web.HTTPSeeOther(f"./knobs{ranks_query(request)}")


_MENU = MenuEntry(Heading.CONTROL, "Knobs", "settings that change at run time")
_PAGE = Page("/knobs", "Knobs", _build, Level.READ, _MENU, most_ranks=None)
ROUTES = [
    _PAGE,
    _PAGE.json_endpoint("/api/v1/knobs"),
    command("/knobs", _post_form, form_of=_PAGE),
    command("/api/v1/knobs", _post_json),
]
