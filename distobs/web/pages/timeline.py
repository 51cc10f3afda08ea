"""/timeline: the last steps' spans, with no collector."""

from __future__ import annotations

from aiohttp import web

from distobs.aggregator.traces import step_traces
from distobs.export import trace_files
from distobs.export.otlp import exporter
from distobs.model.spans import MAX_TRACE_RANKS, RankSpans
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import PageResult
from distobs.web.query import Query, bad, fetch_timeout, rank_in_path
from distobs.web.responses import as_json, render
from distobs.web.views.span_charts import has_ended, step_charts

DEFAULT_STEPS = 3
MAX_STEPS = 100
MAX_RANK_STEPS = 1024  # ranks times steps
_FORMATS = ("json", "otlp", "perfetto", "html")  # the first is the default
_BROWSER_FORMATS = ("html", "otlp", "perfetto", "json")


async def timeline(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    query = Query(request.query, ("format", "ranks", "steps", "timeout"))
    form = query.choice("format", _BROWSER_FORMATS if "text/html" in request.headers.get("Accept", "") else _FORMATS)
    timeout = fetch_timeout(request, query)
    rank = rank_in_path(request, job)
    chosen = query.ranks(job)
    count = _count(query.text("steps"))
    if chosen and len(chosen) > MAX_TRACE_RANKS:
        raise bad("ranks", f"a timeline shows at most {MAX_TRACE_RANKS} ranks")
    ranks = [rank] if rank is not None else chosen or job.all_ranks
    if count * min(len(ranks), MAX_TRACE_RANKS) > MAX_RANK_STEPS:
        raise bad("steps", f"ranks times steps may be {MAX_RANK_STEPS} at most")
    states = job.snapshot().ranks
    # The rank that is furthest behind says which steps matter; the others' next step shows where they wait for it.
    last = min((states[each].steps for each in ranks if each in states and states[each].steps), default=0)
    ids = step_traces.step_ids(job, states.values())
    shown = await step_traces.informative_ranks(job, ranks, last, timeout)
    steps = range(max(1, last - count + 1), last + 3)
    found, failures = await step_traces.fetch_spans(job, ids, shown, steps, timeout, unended="", export=False)
    _keep_last(found, count)
    result = PageResult("timeline.html", {}, shown, failures)
    if form == "html":
        values = {"page": "timeline", "title": "Timeline", "json_link": True, "left_out": len(ranks) - len(shown)}
        return render(request, result.template, rank=rank, result=result, charts=step_charts(found), **values)
    if form == "perfetto":
        response = as_json(trace_files.perfetto(found))
        response.headers["Content-Disposition"] = 'attachment; filename="timeline.trace.json"'
    else:
        groups = [(each.resource, [span for spans in each.steps.values() for span in spans]) for each in found]
        roots = list(step_traces.roots(job, ids, found).values())
        response = as_json(trace_files.otlp_json(exporter.settings.service, [(job.resource, roots), *groups]))
    if result.headline:  # neither format has a place for it
        response.headers["X-Distobs-Partial"] = result.headline
    return response


def _count(text: str) -> int:
    if text and not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_STEPS):
        raise bad("steps", f"it must be a count from 1 to {MAX_STEPS}")
    return int(text or DEFAULT_STEPS)


def _keep_last(ranks: list[RankSpans], count: int) -> None:
    """Drops the older steps. More were fetched than asked for, since the digests that chose them are a second old."""
    ended = ([step for step, spans in rank.steps.items() if has_ended(spans)] for rank in ranks)
    last = min((max(steps) for steps in ended if steps), default=0)
    for rank in ranks:
        rank.steps = {step: spans for step, spans in rank.steps.items() if step > last - count}


_MENU = MenuEntry(Heading.CAUSE, "Timeline", "the last steps, span by span")
ROUTES = [Endpoint("/timeline", timeline, Level.READ, per_rank=True, menu=_MENU, replaceable=True)]
