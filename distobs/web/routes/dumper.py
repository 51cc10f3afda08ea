"""The `/dumper` page, live captures, and SGLang's three routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from distobs.aggregator.control import captures, dumper
from distobs.aggregator.control.coordinator import ANSWER_SECONDS, RefusedError
from distobs.web.access import Level, may_control
from distobs.web.context import CONTEXT, Handler
from distobs.web.pages import dumper as page
from distobs.web.pages.page import Page
from distobs.web.query import Query
from distobs.web.routes import script_pages as pages
from distobs.web.routes.control import check_is_aggregator, coordinator

WAIT_SECONDS = 60.0
MAX_FIELDS_BYTES = 16 << 10
_FORM_WAIT_SECONDS = 10.0
Body = TypeVar("Body")


class _Capture(msgspec.Struct, forbid_unknown_fields=True):
    modules: list[str] | str = "*"
    steps: int = 1
    grads: bool = False
    stats_only: bool = False
    at: int | None = None
    name: str | None = None


class _Cancel(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None


async def _page(request: web.Request, always_json: bool = False, refusal: str = "") -> web.Response:
    shown = {"may_control": may_control(request), "refusal": refusal}
    build = partial(page.dumper, coordinator(request), request.query, shown)
    return await pages.show("dumper", Page("Dumper", build, page.ARGUMENTS, None), request, always_json)


async def _list_captures(request: web.Request) -> web.Response:
    Query(request.query, ())
    job = request.app[CONTEXT].job
    slots, _ = await captures.read_slots(job, job.all_ranks, ANSWER_SECONDS)
    return pages.as_json({"captures": captures.describe(job, coordinator(request), slots)})


def _as_json(handler: Callable[[web.Request], Awaitable[web.Response]]) -> tuple[Level, Handler]:
    async def serve(request: web.Request) -> web.Response:
        try:
            check_is_aggregator(request)
            return await handler(request)
        except RefusedError as error:
            text = f"distobs: {error}\n".encode(errors="backslashreplace").decode()
            raise web.HTTPBadRequest(text=text) from None

    return Level.CONTROL, serve


async def _body(request: web.Request, kind: type[Body], example: str, optional: bool = True) -> Body:
    body = await request.read()
    if len(body) > MAX_FIELDS_BYTES:
        raise RefusedError(f"the body is over {MAX_FIELDS_BYTES >> 10} KiB")
    try:
        return msgspec.json.decode(body or b"{}" * optional, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(f"send JSON like {example}: {error}") from None


async def _start(request: web.Request, capture: _Capture) -> dict[str, Any]:
    wish = msgspec.structs.asdict(capture)
    wish["modules"] = [capture.modules] if isinstance(capture.modules, str) else capture.modules
    change, notes = await captures.start(request.app[CONTEXT].job, coordinator(request), wish)
    if change.state == "called_off":
        raise RefusedError(change.message)
    return {"name": change.payload["name"], "first_step": capture.at or change.step + 1, "notes": notes}


async def _post_capture(request: web.Request) -> web.Response:
    Query(request.query, ())
    capture = await _body(request, _Capture, '{"modules": ["layers.*.attn"], "steps": 2}', optional=False)
    return pages.as_json(await _start(request, capture))


async def _post_cancel(request: web.Request) -> web.Response:
    Query(request.query, ())
    wish = await _body(request, _Cancel, '{"name": "a-capture"}')
    name = await captures.cancel(request.app[CONTEXT].job, coordinator(request), wish.name)
    return pages.as_json({"name": name})


async def _post_sglang(request: web.Request) -> web.Response:
    seconds = Query(request.query, ("timeout",)).seconds("timeout", WAIT_SECONDS, pages.MAX_TIMEOUT_SECONDS)
    method, fields = request.match_info["method"], await _body(request, dict[str, Any], '{"enable": true}')
    if method not in ("configure", "reset", "get_state"):
        raise RefusedError(f"the dumper has no method {method!r:.50}; it has configure, reset and get_state")
    if fields and method != "configure":
        raise RefusedError(f"{method} takes no fields")
    if method == "get_state":
        return pages.as_json(await dumper.states(coordinator(request)))
    pending = await _change(request, method, fields, seconds)
    response = pages.as_json([{"pending": pending} if pending else {}] * coordinator(request).roster.world_size)
    response.set_status(202 if pending else 200)
    return response


async def _change(request: web.Request, method: str, fields: dict[str, Any], seconds: float) -> str:
    """Says when it is due, if it is not in effect yet."""
    change, landed = await dumper.change(coordinator(request), method, fields, seconds)
    if change.state not in ("committed", "applied"):
        raise RefusedError(change.message)
    return "" if landed else f"{change.title} is committed for step {change.step + 1}, which the job has not reached"


async def _post_form(request: web.Request) -> web.Response:
    try:
        form = {key: str(value).strip() for key, value in (await request.post()).items()}
        wanted = form["do"]
        capture = _Capture(
            form.get("modules", "").split() or "*",
            int(form.get("steps") or 1),
            "grads" in form,
            "stats_only" in form,
            int(form["at"]) if form.get("at") else None,
        )
    except (LookupError, ValueError):
        raise web.HTTPBadRequest(
            text="distobs: the form needs `do`, and whole numbers for `steps` and `at`\n"
        ) from None
    try:
        check_is_aggregator(request)
        if wanted == "capture":
            await _start(request, capture)
        elif wanted == "cancel":
            await captures.cancel(request.app[CONTEXT].job, coordinator(request), form.get("name"))
        elif wanted in ("enable", "disable"):
            await _change(request, "configure", {"enable": wanted == "enable"}, _FORM_WAIT_SECONDS)
        elif wanted == "reset":
            await _change(request, "reset", {}, _FORM_WAIT_SECONDS)
        else:
            raise RefusedError("the form can capture, cancel, enable, disable or reset")
    except RefusedError as error:
        response = await _page(request, refusal=str(error))
        response.set_status(400)
        return response
    raise web.HTTPSeeOther("./dumper")


POST_ROUTES: dict[str, tuple[Level, Handler]] = {
    "/dumper": (Level.CONTROL, _post_form),
    "/dumper/{method}": _as_json(_post_sglang),
    "/api/v1/captures": _as_json(_post_capture),
    "/api/v1/captures/cancel": _as_json(_post_cancel),
}
GET_ROUTES: dict[str, tuple[Level, Handler]] = {
    "/dumper": (Level.READ, _page),
    "/ranks/{rank}/dumper": (Level.READ, _page),
    "/api/v1/captures": (Level.READ, _list_captures),
}
