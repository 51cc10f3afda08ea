"""Turns an error into a page with a way back, if a browser has asked. Every other client gets the plain text."""

from __future__ import annotations

from aiohttp import hdrs, web

from distobs.host.log import log
from distobs.web import access
from distobs.web.context import CONTEXT, Handler
from distobs.web.responses import render, render_without_job

MAX_MESSAGE_BYTES = 64 << 10
_TITLES = {
    400: "This request cannot be understood",
    401: "This page needs a token",
    403: "This is not allowed",
    404: "Not found",
    405: "This address takes no such request",
    413: "This request is too large",
    429: "distobs is busy",
    500: "Something has gone wrong",
}
_KEPT_HEADERS = (hdrs.WWW_AUTHENTICATE, hdrs.RETRY_AFTER, hdrs.ALLOW)


@web.middleware
async def explain(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except web.HTTPError as error:
        if not access.wants_page(request):
            raise
        return _page(request, error)
    # A rank's handler, or a script's page, returns its failure.
    is_bare = response.status >= 400 and response.content_type == "text/plain"
    if is_bare and isinstance(response, web.Response) and access.wants_page(request):
        return _page(request, response)
    return response


def _page(request: web.Request, error: web.Response) -> web.Response:
    body = error.body if isinstance(error.body, bytes) else b""
    message, _, details = body[:MAX_MESSAGE_BYTES].decode(errors="replace").strip().partition("\n")
    level = error.level if isinstance(error, access.TokenMissing) else None
    only_reads = isinstance(error, access.TokenOnlyReads)
    needs_control = only_reads or level in (access.Level.PROFILE, access.Level.CONTROL)
    values = {
        "status": error.status,
        "title": "This needs the control token" if needs_control else _TITLES.get(error.status, "No answer came"),
        "message": message.removeprefix("distobs: ").removeprefix(f"{error.status}: "),
        "details": details,
        "asks_for_token": only_reads or level is not None,
        "admits_owner": request.app[CONTEXT].settings.auth != "token" and level is not access.Level.CONTROL,
        "was_form": request.method == "POST",
    }
    page = _rendered(request, values)
    page.set_status(error.status)
    page.headers.update({name: error.headers[name] for name in _KEPT_HEADERS if name in error.headers})
    return page


def _rendered(request: web.Request, values: dict[str, object]) -> web.Response:
    if access.allows(request, access.Level.READ):
        try:
            return render(request, "error.html", **values)
        except Exception as fault:  # the error may be one in what every page shows of the job
            log.error("internal error in the page of an error", exc_info=fault)
    return render_without_job(request, "error.html", **values)
