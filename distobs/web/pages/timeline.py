"""/timeline: the last steps' spans, with no collector."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from distobs.aggregator.traces import step_traces
from distobs.export import trace_files
from distobs.export.otlp import exporter
from distobs.model.spans import MAX_TRACE_RANKS, RankSpans
from distobs.web.context import CONTEXT
from distobs.web.pages.page import Result
from distobs.web.query import Query, bad, rank_in_path
from distobs.web.routes import script_pages as pages

DEFAULT_STEPS, MAX_STEPS = 3, 100
MAX_RANK_STEPS = 1024  # ranks times steps
MAX_BARS = 3000
_PHASES = ("input", "forward", "backward", "optimizer")


async def timeline(request: web.Request) -> web.Response:
    job, query = request.app[CONTEXT].job, Query(request.query, ("format", "ranks", "steps", "timeout"))
    browses = "text/html" in request.headers.get("Accept", "")
    form = query.choice("format", ("html" if browses else "json", "otlp", "perfetto", "json" if browses else "html"))
    timeout = pages.fetch_timeout(request, query)
    rank, chosen, count = rank_in_path(request, job), query.ranks(job), _count(request.query.get("steps"))
    if chosen and len(chosen) > MAX_TRACE_RANKS:
        raise bad("ranks", f"a timeline shows at most {MAX_TRACE_RANKS} ranks")
    ranks, states = [rank] if rank is not None else chosen or job.all_ranks, job.snapshot().ranks
    if count * min(len(ranks), MAX_TRACE_RANKS) > MAX_RANK_STEPS:
        raise bad("steps", f"ranks times steps may be {MAX_RANK_STEPS} at most")
    # The rank that is furthest behind says which steps matter; the others' next step shows where they wait for it.
    last = min((states[each].steps for each in ranks if each in states and states[each].steps), default=0)
    ids, shown = step_traces.step_ids(job, states.values()), await step_traces.telling_ranks(job, ranks, last, timeout)
    steps = range(max(1, last - count + 1), last + 3)
    found, failures = await step_traces.fetch_spans(job, ids, shown, steps, timeout, unended="", export=False)
    _keep_last(found, count)
    result = Result("timeline.html", {}, str, shown, failures)
    if form == "html":
        values = {"page": "timeline", "title": "Timeline", "rank": rank, "result": result, "charts": _charts(found)}
        return pages.render(request, result.template, left_out=len(ranks) - len(shown), **values)
    if form == "perfetto":
        response = pages.as_json(trace_files.perfetto(found))
        response.headers["Content-Disposition"] = 'attachment; filename="timeline.trace.json"'
    else:
        groups = [(each.resource, [span for spans in each.steps.values() for span in spans]) for each in found]
        roots = list(step_traces.roots(job, ids, found).values())
        response = pages.as_json(trace_files.otlp_json(exporter.settings.service, [(job.resource, roots), *groups]))
    if result.headline:  # neither format has a place for it
        response.headers["X-Distobs-Partial"] = result.headline
    return response


def _count(text: str | None) -> int:
    if text and not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_STEPS):
        raise bad("steps", f"it must be a count from 1 to {MAX_STEPS}")
    return int(text or DEFAULT_STEPS)


def _keep_last(ranks: list[RankSpans], count: int) -> None:
    """The digests that chose the steps are up to a second old, so more were fetched than were asked for."""
    ended = (
        [step for step, spans in rank.steps.items() if "distobs.ended" not in spans[0].attributes] for rank in ranks
    )
    last = min((max(steps) for steps in ended if steps), default=0)
    for rank in ranks:
        rank.steps = {step: spans for step, spans in rank.steps.items() if step > last - count}


def _charts(ranks: list[RankSpans]) -> list[dict[str, Any]]:
    """One chart for each step, the latest first, each on a scale of its own."""
    charts, room = [], MAX_BARS
    for step in sorted({step for rank in ranks for step in rank.steps}, reverse=True):
        own = {rank.rank: rank.steps[step] for rank in ranks if step in rank.steps}
        start = min(spans[0].start for spans in own.values())
        length = max(1, max(spans[0].end for spans in own.values()) - start)
        rows = []
        for rank, spans in own.items():
            visible = sorted(spans[1:], key=lambda span: span.start - span.end)[: max(8, MAX_BARS // 4 // len(own))]
            kept = {span.span_id for span in visible}
            drawn = [spans[0], *(span for span in spans if span.span_id in kept)]
            places = trace_files.lanes(drawn)
            levels = sorted(set(places))
            bars = [
                {
                    "span": span,
                    "left": 100 * (span.start - start) / length,
                    "width": 100 * (span.end - span.start) / length,
                    "level": levels.index(place),
                    "kind": "step" if span is spans[0] else _kind(span.name, "distobs.op" in span.attributes),
                }
                for span, place in zip(drawn, places, strict=True)
            ]
            rows.append({"rank": rank, "bars": bars, "levels": len(levels)})
            room -= len(bars)
        ended = not any("distobs.ended" in spans[0].attributes for spans in own.values())
        charts.append({"step": step, "seconds": length / 1e9, "rows": rows, "ended": ended})
        if room <= 0:
            break
    return charts


def _kind(name: str, is_operation: bool) -> str:
    return "wait" if is_operation or name == "wait" else name if name in _PHASES else "named"
