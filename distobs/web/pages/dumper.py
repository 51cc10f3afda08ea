"""/dumper: the script's own dumper, the live captures and their tensors, and the routes that control them."""

from __future__ import annotations

import contextlib
from typing import Any, Final

import msgspec
from aiohttp import web

from distobs.aggregator.cluster.slot_reading import read_slots
from distobs.aggregator.control import captures, dumper
from distobs.aggregator.control.coordinator import ANSWER_SECONDS, RefusedError
from distobs.aggregator.job import Job
from distobs.protocol import slots
from distobs.protocol.control import CaptureRequest
from distobs.protocol.requests import ListDumps
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult, ranks_query
from distobs.web.query import MAX_TIMEOUT_SECONDS, Query
from distobs.web.responses import as_json
from distobs.web.routes.control import command, decode, job_to_change

MAX_LISTED_RANKS = 8
MAX_FIELDS_BYTES = 16 << 10
OWN = "-"  # in place of a capture's name, which cannot begin with a dash
WAIT_SECONDS = 60.0
_SUMMED: Final = ("dumps", "bytes", "queued", "errors")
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
    reading = await read_slots(job.fan_out, slots.DUMPER, job.all_ranks, request.timeout)
    failures = {rank: reading.failures[rank] for rank in request.ranks if rank in reading.failures}
    reports = {rank: reading.documents[rank] for rank in request.ranks if rank in reading.documents}
    found = captures.describe(job, job.coordinator, reading.documents)
    chosen = request.query.text("capture") or next((each["name"] for each in found if each["dumps"]), OWN)
    containing = request.query.text("name")
    listed = list(reports)[:MAX_LISTED_RANKS]
    gathered = await job.fan_out.ask(ListDumps(None if chosen == OWN else chosen, containing), listed, request.timeout)
    data = {
        "dumper": _own({rank: report["own"] for rank, report in reports.items() if report and report["own"]}),
        "captures": found,
        "listed": chosen,
        "dumps": [{"rank": rank, **listing} for rank, listing in sorted(gathered.result.items())],
        "ranks_not_listed": len(request.ranks) - len(failures) - len(listed),
    }
    shown = {"containing": containing, "own_name": OWN}
    return PageResult("dumper.html", data, request.ranks, failures | gathered.failures, shown)


def _own(statuses: dict[int, slots.DumperStatus]) -> list[dict[str, object]]:
    """The rows of the script's own dumper. Ranks in the same state share one."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for rank, status in statuses.items():
        groups.setdefault((status["enabled"], status["folder"], status["stopped"]), []).append(rank)
    return [
        {
            "ranks": ranks,
            "enabled": enabled,
            "folder": folder,
            "stopped": stopped,
            "step": min(statuses[rank]["step"] for rank in ranks),
            **{key: sum(statuses[rank][key] for rank in ranks) for key in _SUMMED},
        }
        for (enabled, folder, stopped), ranks in groups.items()
    ]


async def _list_captures(request: web.Request) -> web.Response:
    Query(request.query, ())
    job = request.app[CONTEXT].job
    reading = await read_slots(job.fan_out, slots.DUMPER, job.all_ranks, ANSWER_SECONDS)
    return as_json({"captures": captures.describe(job, job.coordinator, reading.documents)})


async def _read(request: web.Request) -> bytes:
    body = await request.read()
    if len(body) > MAX_FIELDS_BYTES:
        raise RefusedError(f"the body is over {MAX_FIELDS_BYTES >> 10} KiB")
    return body


async def _start(job: Job, body: _CaptureBody) -> dict[str, object]:
    modules = [body.modules] if isinstance(body.modules, str) else body.modules
    capture = CaptureRequest(
        modules=modules,
        steps=body.steps,
        grads=body.grads,
        stats_only=body.stats_only,
        at=body.at,
        name=body.name or "",
        cancel=False,
    )
    change, notes = await captures.start(job, job.coordinator, capture)
    if change.state == "called_off":
        raise RefusedError(change.message)
    return {"name": change.payload["name"], "first_step": body.at or change.step + 1, "notes": notes}


async def _change(job: Job, method: str, fields: dict[str, Any], seconds: float) -> str:
    """Changes the script's dumper. Says when that is due, if it is not in effect yet."""
    change, in_effect = await dumper.change(job.coordinator, method, fields, seconds)
    if change.state not in ("committed", "applied"):
        raise RefusedError(change.message)
    return "" if in_effect else f"{change.title} is committed for step {change.step + 1}, which the job has not reached"


async def _post_capture(request: web.Request) -> web.Response:
    job = job_to_change(request)
    Query(request.query, ())
    capture = decode(await _read(request), _CaptureBody, '{"modules": ["layers.*.attn"], "steps": 2}')
    return as_json(await _start(job, capture))


async def _post_cancel(request: web.Request) -> web.Response:
    job = job_to_change(request)
    Query(request.query, ())
    body = decode(await _read(request) or b"{}", _CancelBody, '{"name": "a-capture"}')
    return as_json({"name": await captures.cancel(job, job.coordinator, body.name)})


async def _post_sglang(request: web.Request) -> web.Response:
    """SGLang's three routes."""
    job = job_to_change(request)
    seconds = Query(request.query, ("timeout",)).seconds("timeout", WAIT_SECONDS, MAX_TIMEOUT_SECONDS)
    method = request.match_info["method"]
    fields = decode(await _read(request) or b"{}", dict[str, Any], '{"enable": true}')
    if method not in ("configure", "reset", "get_state"):
        raise RefusedError(f"the dumper has no method {method!r:.50}; it has configure, reset and get_state")
    if fields and method != "configure":
        raise RefusedError(f"{method} takes no fields")
    if method == "get_state":
        return as_json(await dumper.states(job.coordinator))
    if pending := await _change(job, method, fields, seconds):
        return as_json([{"pending": pending}] * job.roster.world_size, 202)
    return as_json([{}] * job.roster.world_size)


async def _post_form(request: web.Request) -> web.Response:
    try:
        form = {key: str(value).strip() for key, value in (await request.post()).items()}
        wanted = form["do"]
    except (LookupError, ValueError):
        raise web.HTTPBadRequest(text="distobs: the form needs `do`, and must be valid text\n") from None
    # A browser shows the reply to the second click, which must be that to the first.
    with contextlib.suppress(captures.RepeatedError):
        await _obey(job_to_change(request), wanted, form)
    raise web.HTTPSeeOther(f"./dumper{ranks_query(request)}")


def _capture_in(form: dict[str, str]) -> _CaptureBody:
    try:
        steps = int(form.get("steps") or 1)
        at = int(form["at"]) if form.get("at") else None
    except ValueError:
        raise RefusedError("the number of steps and the first step must be whole numbers") from None
    return _CaptureBody(form.get("modules", "").split() or "*", steps, "grads" in form, "stats_only" in form, at)


async def _obey(job: Job, wanted: str, form: dict[str, str]) -> None:
    if wanted == "capture":
        await _start(job, _capture_in(form))
    elif wanted == "cancel":
        await captures.cancel(job, job.coordinator, form.get("name"))
    elif wanted in ("enable", "disable"):
        await _change(job, "configure", {"enable": wanted == "enable"}, _FORM_WAIT_SECONDS)
    elif wanted == "reset":
        await _change(job, "reset", {}, _FORM_WAIT_SECONDS)
    else:
        raise RefusedError("the form can capture, cancel, enable, disable or reset")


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
