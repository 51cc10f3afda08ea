"""/dumper: the script's own dumper, the live captures and their tensors, and the routes that control them."""

from __future__ import annotations

from typing import Any

import msgspec
from aiohttp import web

from distobs.aggregator.control import captures, dumper
from distobs.aggregator.control.coordinator import ANSWER_SECONDS, RefusedError
from distobs.aggregator.job import Job
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult, coordinator, ensure_coordinator
from distobs.web.query import MAX_TIMEOUT_SECONDS, Query
from distobs.web.responses import as_json
from distobs.web.routes.control import command, decode

MAX_LISTED_RANKS = 8
MAX_FIELDS_BYTES = 16 << 10
OWN = "-"  # in place of a capture's name, which cannot begin with a dash
WAIT_SECONDS = 60.0
_FORM_WAIT_SECONDS = 10.0


class _CaptureBody(msgspec.Struct, forbid_unknown_fields=True):
    modules: list[str] | str = "*"
    steps: int = 1
    grads: bool = False
    stats_only: bool = False
    at: int | None = None
    name: str | None = None


class _CancelBody(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None


async def _build(request: PageRequest) -> PageResult:
    job = request.job
    slots, silent = await captures.read_slots(job, job.all_ranks, request.timeout)
    failures = {rank: answer for rank, answer in silent.items() if rank in request.ranks}
    found = captures.describe(job, coordinator(job), slots)
    own = _own({rank: slots[rank]["own"] for rank in request.ranks if slots.get(rank, {}).get("own")})
    chosen = request.query.text("capture") or next((each["name"] for each in found if each["dumps"]), OWN)
    listed = [rank for rank in request.ranks if rank in slots][:MAX_LISTED_RANKS]
    containing = request.query.text("name")
    fetched = await job.fan_out.fetch(
        "dumps", listed, request.timeout, capture=None if chosen == OWN else chosen, containing=containing
    )
    listings = sorted(pair for result in fetched.results for pair in result.items())
    data = {
        "dumper": own,
        "captures": found,
        "listed": chosen,
        "dumps": [{"rank": rank, **listing} for rank, listing in listings],
        "ranks_not_listed": len(request.ranks) - len(failures) - len(listed),
    }
    shown = {"containing": containing, "own_name": OWN}
    return PageResult("dumper.html", data, request.ranks, failures | fetched.failures, shown)


def _own(statuses: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
    """Ranks in the same state make one row."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for rank, status in statuses.items():
        groups.setdefault((status["enabled"], status["folder"], status["stopped"]), []).append(rank)
    return [
        {
            "ranks": ranks,
            "enabled": enabled,
            "folder": folder,
            "stopped": stopped,
            "step": min(statuses[rank]["step"] for rank in ranks),
            **{key: sum(statuses[rank][key] for rank in ranks) for key in ("dumps", "bytes", "queued", "errors")},
        }
        for (enabled, folder, stopped), ranks in groups.items()
    ]


async def _list_captures(request: web.Request) -> web.Response:
    ensure_coordinator(request)  # SHIM
    Query(request.query, ())
    job = request.app[CONTEXT].job
    slots, _ = await captures.read_slots(job, job.all_ranks, ANSWER_SECONDS)
    return as_json({"captures": captures.describe(job, coordinator(job), slots)})


async def _read(request: web.Request) -> bytes:
    body = await request.read()
    if len(body) > MAX_FIELDS_BYTES:
        raise RefusedError(f"the body is over {MAX_FIELDS_BYTES >> 10} KiB")
    return body


async def _start(job: Job, capture: _CaptureBody) -> dict[str, object]:
    wish = msgspec.structs.asdict(capture)
    wish["modules"] = [capture.modules] if isinstance(capture.modules, str) else capture.modules
    change, notes = await captures.start(job, coordinator(job), wish)
    if change.state == "called_off":
        raise RefusedError(change.message)
    return {"name": change.payload["name"], "first_step": capture.at or change.step + 1, "notes": notes}


async def _change(job: Job, method: str, fields: dict[str, Any], seconds: float) -> str:
    """Changes the script's dumper. Says when that is due, if it is not in effect yet."""
    change, landed = await dumper.change(coordinator(job), method, fields, seconds)
    if change.state not in ("committed", "applied"):
        raise RefusedError(change.message)
    return "" if landed else f"{change.title} is committed for step {change.step + 1}, which the job has not reached"


async def _post_capture(request: web.Request) -> web.Response:
    Query(request.query, ())
    capture = decode(await _read(request), _CaptureBody, '{"modules": ["layers.*.attn"], "steps": 2}')
    return as_json(await _start(request.app[CONTEXT].job, capture))


async def _post_cancel(request: web.Request) -> web.Response:
    Query(request.query, ())
    job = request.app[CONTEXT].job
    body = decode(await _read(request) or b"{}", _CancelBody, '{"name": "a-capture"}')
    return as_json({"name": await captures.cancel(job, coordinator(job), body.name)})


async def _post_sglang(request: web.Request) -> web.Response:
    """SGLang's three routes."""
    job = request.app[CONTEXT].job
    seconds = Query(request.query, ("timeout",)).seconds("timeout", WAIT_SECONDS, MAX_TIMEOUT_SECONDS)
    method = request.match_info["method"]
    fields = decode(await _read(request) or b"{}", dict[str, Any], '{"enable": true}')
    if method not in ("configure", "reset", "get_state"):
        raise RefusedError(f"the dumper has no method {method!r:.50}; it has configure, reset and get_state")
    if fields and method != "configure":
        raise RefusedError(f"{method} takes no fields")
    if method == "get_state":
        return as_json(await dumper.states(coordinator(job)))
    if pending := await _change(job, method, fields, seconds):
        return as_json([{"pending": pending}] * job.roster.world_size, 202)
    return as_json([{}] * job.roster.world_size)


async def _post_form(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    try:
        form = {key: str(value).strip() for key, value in (await request.post()).items()}
        wanted = form["do"]
        modules = form.get("modules", "").split() or "*"
        at = int(form["at"]) if form.get("at") else None
        capture = _CaptureBody(modules, int(form.get("steps") or 1), "grads" in form, "stats_only" in form, at)
    except (LookupError, ValueError):
        text = "distobs: the form needs `do`, and whole numbers for `steps` and `at`\n"
        raise web.HTTPBadRequest(text=text) from None
    if wanted == "capture":
        await _start(job, capture)
    elif wanted == "cancel":
        await captures.cancel(job, coordinator(job), form.get("name"))
    elif wanted in ("enable", "disable"):
        await _change(job, "configure", {"enable": wanted == "enable"}, _FORM_WAIT_SECONDS)
    elif wanted == "reset":
        await _change(job, "reset", {}, _FORM_WAIT_SECONDS)
    else:
        raise RefusedError("the form can capture, cancel, enable, disable or reset")
    raise web.HTTPSeeOther("./dumper")


_MENU = MenuEntry(Heading.CONTROL, "Dumper", "tensors of the running job")
_PAGE = Page("/dumper", "Dumper", _build, Level.READ, _MENU, arguments=("capture", "name"), most_ranks=None)
ROUTES = [
    _PAGE,
    command("/dumper", _post_form, form_of=_PAGE),
    command("/dumper/{method}", _post_sglang),
    Endpoint("/api/v1/captures", _list_captures, Level.READ),
    command("/api/v1/captures", _post_capture),
    command("/api/v1/captures/cancel", _post_cancel),
]
