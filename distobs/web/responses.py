"""Responses in JSON and in HTML."""

from __future__ import annotations

import socket
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from aiohttp import web

from distobs.aggregator.overview import caveats, how_it_ended
from distobs.web import access, rendering
from distobs.web.context import CONTEXT
from distobs.web.endpoint import NAVIGATION

_POLICY = (
    f"default-src 'none'; script-src {rendering.SCRIPT_SOURCE}; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


class TokenHelp(NamedTuple):
    """What token.html tells a visitor who lacks the control token."""

    trouble: str | None  # see `access.token_trouble`
    is_set: bool  # by DISTOBS_TOKEN
    is_per_node: bool  # this is not the agent whose file the job's output names
    file: Path | None = None
    host: str = ""


def as_json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")


def download(content: bytes, content_type: str, file_name: str) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return web.Response(body=content, content_type=content_type, headers=headers)


def render(request: web.Request, template: str, **values: object) -> web.Response:
    """Fills a template with the values, and with what base.html shows around every page."""
    context = request.app[CONTEXT]
    root = _root(request)
    frame = {
        "href": lambda rank: f"{root}ranks/{rank}/",
        "job": context.job,
        "caveats": caveats(context.job),
        "ended": how_it_ended(context.job),
        "navigation": request.app.get(NAVIGATION, {}),
        "sibling_links": context.sibling_links,
        "own_links": context.frontend.links,
        "aggregator": context.aggregator_url and (context.settings.public_url or context.aggregator_url),
        "may_control": access.may_control(request),
    }
    return render_without_job(request, template, **frame | values)


def render_without_job(request: web.Request, template: str, **values: object) -> web.Response:
    """For a visitor who may not read the pages, and so learns neither the run's name nor its state."""
    frame = {
        "root": _root(request),
        "url": request.rel_url.without_query_params("token"),
        "token_help": partial(_token_help, request),
    }
    text = rendering.own_templates().get_template(template).render(frame | values)
    return web.Response(text=text, content_type="text/html", headers={"Content-Security-Policy": _POLICY})


def _root(request: web.Request) -> str:
    """Links are relative, so that the pages work under a path prefix."""
    depth = request.rel_url.raw_path.count("/") - 1
    return "../" * depth if depth else "./"


def _token_help(request: web.Request) -> TokenHelp:
    context = request.app[CONTEXT]
    is_set = bool(context.settings.token)
    for_anyone = TokenHelp(access.token_trouble(request), is_set, not context.job.role.sees_whole_job)
    # The path has the user's id in it. Whoever may read the pages sees far more than that.
    if access.allows(request, access.Level.READ) or access.is_owner(request):
        return for_anyone._replace(file=context.token_file, host=socket.gethostname())
    return for_anyone
