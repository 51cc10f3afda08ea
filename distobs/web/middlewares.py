"""What happens to every request on its way to its handler, as its route's declaration says."""

from __future__ import annotations

from aiohttp import web

from distobs.export import request_spans
from distobs.export.otlp import exporter
from distobs.host.log import hint, log
from distobs.model.masking.secrets import mask_text
from distobs.web import access
from distobs.web.client_limits import CLIENTS
from distobs.web.context import CONTEXT, Handler
from distobs.web.endpoint import Endpoint
from distobs.web.routes import script_pages

MAX_BODY_BYTES = 1 << 20
ENDPOINTS: web.AppKey[dict[web.AbstractRoute, Endpoint]] = web.AppKey("endpoints")


def _endpoint(request: web.Request) -> Endpoint:
    if refusal := request.match_info.http_exception:  # the path does not take this method
        raise refusal
    endpoint = request.app[ENDPOINTS][request.match_info.route]
    return script_pages.PAGE if endpoint.replaceable and script_pages.serves(request) else endpoint


@web.middleware
async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Checks access first, so that only a request that may be served counts towards a quota."""
    endpoint = _endpoint(request)
    assert endpoint.level is not None
    acts = endpoint.acts is not None and endpoint.acts(request)
    access.check(request, access.Level.PROFILE if acts else endpoint.level)
    if request.content_length and request.content_length > MAX_BODY_BYTES:
        text = f"distobs: a request's body may have {MAX_BODY_BYTES >> 20} MiB at most\n"
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length, text=text)
    if endpoint.quota is None:
        return await handler(request)
    with request.app[CLIENTS].within_quota(request, endpoint.quota):
        return await handler(request)


@web.middleware
async def report_faults(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPException, ConnectionError):
        raise
    except Exception as error:
        log.error("internal error in a request for %s", request.path, exc_info=error)
        fault = mask_text(f"{type(error).__name__}: {error}")
        text = f"distobs: internal error: {fault}\n{hint(request.app[CONTEXT].settings.log)}\n"
        raise web.HTTPInternalServerError(text=text) from None


@web.middleware
async def trace(request: web.Request, handler: Handler) -> web.StreamResponse:
    endpoint = _endpoint(request)
    parent = request.headers.get("traceparent")
    # A scrape or a refresh every few seconds would crowd out the traces that people asked for.
    repeats = endpoint.polled or "X-Distobs-Refresh" in request.headers
    if not endpoint.traced or (repeats and parent is None) or not exporter.sends("traces"):
        return await handler(request)
    resource = request.match_info.route.resource
    route = resource.canonical if resource else ""
    with request_spans.root(f"{request.method} {route}", request.app[CONTEXT].job.resource, parent, "server") as span:
        span.attributes |= {"http.request.method": request.method, "http.route": route}
        span.attributes |= {"url.scheme": request.scheme, "url.path": request.path[:200]}
        try:
            response = await handler(request)
        except web.HTTPException as refusal:
            response = refusal
        except Exception as error:
            span.attributes["error.type"] = type(error).__name__
            raise
        span.attributes["http.response.status_code"] = response.status
        if response.status >= 500:
            span.error = response.reason
            span.attributes["error.type"] = str(response.status)
    if isinstance(response, web.HTTPException):
        raise response
    return response


async def dispatch(request: web.Request) -> web.StreamResponse:
    return await _endpoint(request).handler(request)
