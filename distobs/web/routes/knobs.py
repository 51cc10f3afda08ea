"""The routes that change a running job."""

from __future__ import annotations

from functools import partial

import msgspec
from aiohttp import web

from distobs.aggregator.control import knobs
from distobs.aggregator.control.coordinator import Change, RefusedError
from distobs.model import knobs as model
from distobs.web.access import Level, may_control
from distobs.web.context import CONTEXT, Handler
from distobs.web.pages.knobs import knobs as build_page
from distobs.web.pages.page import Page
from distobs.web.query import Query
from distobs.web.routes import dumper
from distobs.web.routes import script_pages as pages
from distobs.web.routes.control import check_is_aggregator, coordinator

WAIT_SECONDS = 10.0
_FORM_WAIT_SECONDS = 3.0


class _Wish(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: bool | int | float | str | None  # None unsets it
    force: bool = False


async def _page(request: web.Request, always_json: bool = False, refusal: str = "") -> web.Response:
    build = partial(build_page, coordinator(request), {"may_control": may_control(request), "refusal": refusal})
    return await pages.show("knobs", Page("Knobs", build, most_ranks=None), request, always_json)


async def _change(request: web.Request, wish: _Wish, seconds: float) -> Change:
    check_is_aggregator(request)
    text = wish.value if wish.value is None or isinstance(wish.value, str) else str(wish.value).lower()
    try:
        model.check_name(wish.name)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if len(text or "") > model.MAX_TEXT:
        raise RefusedError(f"the value of knob {wish.name} is longer than {model.MAX_TEXT} characters")
    change = await knobs.change(request.app[CONTEXT].job, coordinator(request), wish.name, text, wish.force)
    await change.wait(seconds)
    return change


async def _post_json(request: web.Request) -> web.Response:
    seconds = Query(request.query, ("timeout",)).seconds("timeout", WAIT_SECONDS, pages.MAX_TIMEOUT_SECONDS)
    try:
        wish = msgspec.json.decode(await request.read(), type=_Wish)
        change = await _change(request, wish, seconds)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise web.HTTPBadRequest(text=f'distobs: send JSON like {{"name": "lr", "value": 0.1}}: {error}\n') from None
    except RefusedError as error:
        raise web.HTTPBadRequest(text=f"distobs: {error}\n") from None
    response = pages.as_json({"name": wish.name, **change.document()})
    response.set_status(409 if change.state == "called_off" else 200)
    return response


async def _post_form(request: web.Request) -> web.Response:
    try:
        form = await request.post()
        wish = _Wish(str(form["name"]), None if "unset" in form else str(form["value"]))
    except (LookupError, ValueError):
        raise web.HTTPBadRequest(text="distobs: the form needs a name and a value\n") from None
    try:
        await _change(request, wish, _FORM_WAIT_SECONDS)
    except RefusedError as error:
        response = await _page(request, refusal=str(error))
        response.set_status(400)
        return response
    raise web.HTTPSeeOther("./knobs")


POST_ROUTES: dict[str, tuple[Level, Handler]] = {
    "/api/v1/knobs": (Level.CONTROL, _post_json),
    "/knobs": (Level.CONTROL, _post_form),
    **dumper.POST_ROUTES,
}
GET_ROUTES: dict[str, tuple[Level, Handler]] = {
    "/api/v1/knobs": (Level.READ, partial(_page, always_json=True)),
    "/knobs": (Level.READ, _page),
    "/ranks/{rank}/knobs": (Level.READ, _page),
    **dumper.GET_ROUTES,
}
