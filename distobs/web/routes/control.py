"""What every route that changes a running job shares: its access level, its refusals and the reading of its body."""

from __future__ import annotations

from typing import TypeVar

import msgspec
from aiohttp import web

from distobs.aggregator.control.coordinator import RefusedError
from distobs.aggregator.job import Job
from distobs.web.access import Level
from distobs.web.context import CONTEXT, Handler
from distobs.web.endpoint import Endpoint
from distobs.web.pages.page import Page

Body = TypeVar("Body")


def command(path: str, handler: Handler, form_of: Page | None = None) -> Endpoint:
    """Declares a POST, whose handler uses `job_to_change`. A RefusedError is a 400: as text, or on the form's page."""

    async def serve(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RefusedError as error:
            if form_of is None:
                raise web.HTTPBadRequest(
                    text=f"distobs: {error}\n".encode(errors="backslashreplace").decode()
                ) from None
            response = await form_of.serve(request, refusal=str(error))
            response.set_status(400)
            return response

    return Endpoint(path, serve, Level.CONTROL, methods=("POST",), quota="commands")


def decode(body: bytes, kind: type[Body], example: str) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(f"send JSON like {example}: {error}") from None


def job_to_change(request: web.Request) -> Job:
    """Refuses at any other agent than the aggregator: it reaches only its own ranks, which would then differ."""
    context = request.app[CONTEXT]
    if not context.job.role.takes_changes:
        where = f"at {context.aggregator_url}" if context.aggregator_url else "which this agent is not connected to"
        raise RefusedError(f"only the aggregator, {where}, can change the job")
    return context.job
