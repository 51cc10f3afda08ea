"""What every route that changes the job needs."""

from __future__ import annotations

from aiohttp import web

from distobs.aggregator.control.coordinator import Coordinator, RefusedError
from distobs.web.context import CONTEXT


def coordinator(request: web.Request) -> Coordinator:
    context = request.app[CONTEXT]
    job = context.job
    if job.coordinator is None:
        job.coordinator = Coordinator(job.fan_out, lambda line: context.say([line], [0]))
    return job.coordinator


def check_is_aggregator(request: web.Request) -> None:
    """An agent could reach its own ranks alone, and they would then differ from the others."""
    context = request.app[CONTEXT]
    if context.job.partial:
        where = f"at {context.aggregator_url}" if context.aggregator_url else "which this agent is not connected to"
        raise RefusedError(f"only the aggregator, {where}, can change the job")
