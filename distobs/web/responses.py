"""Responses in JSON and in HTML."""

from __future__ import annotations

import msgspec
from aiohttp import web

from distobs.aggregator.overview import caveats
from distobs.runs.store import plain_name
from distobs.web import access, rendering
from distobs.web.context import CONTEXT
from distobs.web.endpoint import NAVIGATION

_POLICY = (
    f"default-src 'none'; script-src {rendering.SCRIPT_SOURCE}; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


def as_json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")


def download(content: bytes, content_type: str, file_name: str, run_id: str) -> web.Response:
    """The browser saves it as RUN-`file_name`, so that the files of two runs can be told apart."""
    headers = {"Content-Disposition": f'attachment; filename="{plain_name(run_id)}-{file_name}"'}
    return web.Response(body=content, content_type=content_type, headers=headers)


def render(request: web.Request, template: str, **values: object) -> web.Response:
    """Fills a template with the values, and with what base.html shows around every page."""
    context = request.app[CONTEXT]
    # Links are relative, so that the pages work under a path prefix.
    depth = request.path.count("/") - 1
    root = "../" * depth if depth else "./"
    frame = {
        "root": root,
        "href": lambda rank: f"{root}ranks/{rank}/",
        "url": request.rel_url.without_query_params("token"),
        "job": context.job,
        "caveats": caveats(context.job),
        "navigation": request.app.get(NAVIGATION, {}),
        "sibling_links": context.sibling_links,
        "own_links": context.frontend.links,
        "aggregator": context.aggregator_url and (context.settings.public_url or context.aggregator_url),
        "may_control": access.may_control(request),
    }
    text = rendering.own_templates().get_template(template).render(frame | values)
    return web.Response(text=text, content_type="text/html", headers={"Content-Security-Policy": _POLICY})
