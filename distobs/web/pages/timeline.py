"""/timeline: the spans of the last steps, or of one step beside a typical one, with no collector."""

from __future__ import annotations

from aiohttp import web

from distobs.aggregator.job import Job
from distobs.aggregator.traces import blames, comparison, step_traces
from distobs.export import trace_files
from distobs.export.otlp import exporter
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.spans import MAX_TRACE_RANKS, RankSpans, StepIds, has_ended
from distobs.model.text import plural, sentence
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import PageResult
from distobs.web.query import Query, bad, fetch_timeout, rank_in_path
from distobs.web.responses import as_json, render
from distobs.web.views.span_charts import step_charts

DEFAULT_STEPS = 3
MAX_STEPS = 100
MAX_STEP = 1 << 32
MOST_FINDINGS = 3
MAX_RANK_STEPS = 1024  # ranks times steps
_FORMATS = ("json", "otlp", "perfetto", "html")  # the first is the default
_BROWSER_FORMATS = ("html", "otlp", "perfetto", "json")


async def timeline(request: web.Request) -> web.Response:
    job = request.app[CONTEXT].job
    query = Query(request.query, ("format", "ranks", "step", "steps", "timeout"))
    form = query.choice("format", _BROWSER_FORMATS if "text/html" in request.headers.get("Accept", "") else _FORMATS)
    timeout = fetch_timeout(request, query)
    rank = rank_in_path(request, job)
    chosen = query.ranks(job)
    count = _number(query, "steps", MAX_STEPS)
    step = _number(query, "step", MAX_STEP)
    if step and count:
        raise bad("steps", "give either one step or a count of the latest steps")
    if chosen and len(chosen) > MAX_TRACE_RANKS:
        raise bad("ranks", f"a timeline shows at most {MAX_TRACE_RANKS} ranks")
    ranks = [rank] if rank is not None else chosen or job.all_ranks
    if (count or 0) * min(len(ranks), MAX_TRACE_RANKS) > MAX_RANK_STEPS:
        raise bad("steps", f"ranks times steps may be {MAX_RANK_STEPS} at most")
    if form == "html" and not step and not count:
        step = next((each.step for each in job.verdict.findings if blames.stops_the_job(each)), None)
    states = job.snapshot().ranks
    counts = [states[each].steps for each in ranks if each in states]
    # The rank that is furthest behind says which steps matter; the others' next step shows where they wait for it.
    last = min(filter(None, counts), default=0)
    ids = step_traces.step_ids(job, states.values())
    shown = await step_traces.informative_ranks(job, ranks, step or last, timeout)
    typical = None
    if step:
        (found, failures), typical = await comparison.compare(job, ids, shown, step, timeout)
    else:
        count = count or DEFAULT_STEPS
        steps = range(max(1, last - count + 1), last + 3)
        found, failures = await step_traces.fetch_spans(job, ids, shown, steps, timeout, unended="", export=False)
        _keep_last(found, count)
    result = PageResult("timeline.html", {}, shown, failures)
    if form != "html":
        return _file(job, ids, found, form, result)
    newest = max(counts, default=0)
    return render(
        request,
        result.template,
        page="timeline",
        title="Timeline",
        json_link=True,
        left_out=len(ranks) - len(shown),
        rank=rank,
        result=result,
        step=step,
        opened={"step": step} if step else {},
        typical=typical,
        newest=newest,
        absence=_absence(found, step, newest) if step else "",
        findings=[each for each in job.verdict.findings if step and _is_about(job, each, step)][:MOST_FINDINGS],
        slowest=job.roster.slowest,
        drawn=step_charts(found, step, typical),
    )


def _file(job: Job, ids: StepIds, found: list[RankSpans], form: str, result: PageResult) -> web.Response:
    if form == "perfetto":
        response = as_json(trace_files.perfetto(found))
        response.headers["Content-Disposition"] = 'attachment; filename="timeline.trace.json"'
    else:
        groups = [(each.resource, [span for spans in each.steps.values() for span in spans]) for each in found]
        roots = [
            span for root in step_traces.roots(job, ids, found).values() for span in (step_traces.title(root), root)
        ]
        response = as_json(trace_files.otlp_json(exporter.settings.service, [(job.resource, roots), *groups]))
    if result.headline:  # neither format has a place for it
        response.headers["X-Distobs-Partial"] = result.headline
    return response


def _number(query: Query, name: str, most: int) -> int | None:
    text = query.text(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 12 and 1 <= int(text) <= most):
        raise bad(name, f"it must be a number from 1 to {most}")
    return int(text) if text else None


def _is_about(job: Job, finding: Finding, step: int) -> bool:
    return blames.blame(job, finding, []).covers(step, ended=True)


def _absence(found: list[RankSpans], step: int, newest: int) -> str:
    """Why ranks that have answered have nothing of that step."""
    without = [each for each in found if step not in each.steps]
    behind = [each.rank for each in without if any(n < step and not has_ended(s) for n, s in each.steps.items())]
    lost = [each.rank for each in without if each.rank not in behind]
    if without and len(without) == len(found):
        if step > newest:
            return f"Step {step} has not begun. {plural(newest, 'step')} had ended at the last report."
        return f"Step {step} is no longer held. A rank keeps only its latest steps and the slowest ones."
    told = [f"{sentence(name_ranks(behind))} had not begun step {step}."] if behind else []
    return " ".join([*told, f"Nothing is held of step {step} on {name_ranks(lost)}."] if lost else told)


def _keep_last(ranks: list[RankSpans], count: int) -> None:
    """Drops the older steps. More were fetched than asked for, since the digests that chose them are a second old."""
    ended = ([step for step, spans in rank.steps.items() if has_ended(spans)] for rank in ranks)
    last = min((max(steps) for steps in ended if steps), default=0)
    for rank in ranks:
        rank.steps = {step: spans for step, spans in rank.steps.items() if step > last - count}


_MENU = MenuEntry(Heading.CAUSE, "Timeline", "the latest and the slowest steps")
ROUTES = [Endpoint("/timeline", timeline, Level.READ, per_rank=True, menu=_MENU, replaceable=True)]
