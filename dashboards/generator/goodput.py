"""Where the wall time goes, for one run and for all, from the jobs' own series alone."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from distobs.model.runs.parts import CATEGORIES
from generator import promql
from generator.board import ROWS_RUN, board
from generator.panels import Column, Panel, figure, graph, link, listing
from generator.promql import RUN, RUN_LEGEND, STATES, TOP, Selection, Series, of_run, of_runs, top, total

_RUN = "/d/distobs-goodput?" + ROWS_RUN
_HOUR = 3600
_NOT_KNOWN = "Not known"
_MFU = "The model's FLOPs as a share of the devices' peak; an estimate. Empty where either is not known."
_TRAINING = 'category="training"'
_REST = 'category!="training"'


def _seconds(of: Selection, *matchers: str) -> Series:
    return of("job_seconds_total", *matchers)


def _share(part: str, whole: str, *labels: str) -> str:
    """Absent, not NaN, where the whole is 0."""
    return f"({part}) / on ({', '.join(labels)}) group_left () ({total(whole, *labels)} > 0)"


def _share_of_run(part: str, whole: str) -> str:
    return _share(total(part, RUN), whole, RUN)


def _by_ranks(expression: str, world_size: str) -> str:
    return f"{expression} * on ({RUN}) group_left () {world_size}"


def _by_category(title: str, text: str, unit: str, expression: str) -> Panel:
    return graph(title, text, unit, {"{{category}}": expression}, stacked=True, words=list(CATEGORIES))


def of_one_run() -> Dashboard:
    spent = _seconds(of_run)
    training = _seconds(of_run, _TRAINING)
    samples = of_run("job_trained_samples_total")
    tokens = of_run("job_tokens_total")
    mfu = of_run("job_mfu_ratio")
    figures = [
        figure(
            "Goodput",
            "The share of training in the wall time, from the launch and across restarts.",
            "percentunit",
            _share_of_run(training.last, spent.last),
        ).data_links([link("Read the report, with its bottlenecks and their lines", "${pages:raw}/report")]),
        figure("Wall time", "From the launch and across restarts.", "s", total(spent.last)),
        figure("Not training", "The wall time in all other categories.", "s", total(_seconds(of_run, _REST).last)),
        figure("Samples/s", "Trained on lately, each once however many ranks see it.", "short", samples.rate),
        figure("Tokens/s", "Trained on lately. Empty where tokens cannot be counted.", "short", tokens.rate),
        figure("Mean MFU", f"Over the time range. {_MFU}", "percentunit", mfu.over_range("avg_over_time")),
    ]
    categories = listing(
        "Where the time went",
        "The whole run, whatever the time range. Categories that took no time are left out.",
        {"category": "Category"},
        [
            Column("Duration", f"{spent.last} > 0", "s"),
            Column("Share", _share(f"{spent.last} > 0", spent.last, RUN), "percentunit"),
        ],
    )
    so_far = _by_category("Time by category, in all", "Since the launch. The top is the wall time.", "s", spent.now)
    lately = _by_category(
        "Time by category",
        "What the run was doing at each moment. Its time before the first scrape is only in the totals.",
        "percentunit",
        _share(spent.rate, spent.rate, RUN),
    ).max(1)
    goodput = graph(
        "Goodput over time",
        "The share of training at each moment, and in the run up to then.",
        "percentunit",
        {"lately": _share_of_run(training.rate, spent.rate), "so far": _share_of_run(training.now, spent.now)},
    ).max(1)
    once = "Each once, however many ranks see it."
    work = [
        graph("Samples per second", once, "short", {"samples/s": samples.rate}, empty=_NOT_KNOWN),
        graph("Tokens per second", once, "short", {"tokens/s": tokens.rate}, empty=_NOT_KNOWN),
        graph("MFU", _MFU, "percentunit", {"MFU": mfu.now}, empty=_NOT_KNOWN),
    ]
    sections = {"The whole run": [figures, [categories, so_far]], "Over time": [[lately, goodput], work]}
    pages = {"Report": "/report", "Verdict": "/"}
    return board("goodput", "Goodput", "One run: where its time went, and how much it trained on.", sections, pages)


def of_fleet() -> Dashboard:
    spent = _seconds(of_runs)
    training = _seconds(of_runs, _TRAINING)
    rest = _seconds(of_runs, _REST)
    ranks = of_runs("world_size")
    tokens = of_runs("job_tokens_total")
    mfu = of_runs("job_mfu_ratio")

    def rank_hours(series: Series) -> str:
        return f"{_by_ranks(series.last, ranks.last)} / {_HOUR}"

    weighing = "Of the listed runs since each began, by their latest world size."
    figures = [
        figure(
            "Goodput",
            f"The share of training in the rank-hours. {weighing}",
            "percentunit",
            _share(total(rank_hours(training)), rank_hours(spent)),
        ),
        figure("Rank-hours", weighing, "short", total(rank_hours(spent))),
        figure("Rank-hours not training", weighing, "short", total(rank_hours(rest))),
        figure(
            "MFU now",
            f"The mean over the ranks of the runs that have one. {_MFU}",
            "percentunit",
            _share(total(_by_ranks(mfu.now, ranks.now)), f"{ranks.now} and on ({RUN}) {mfu.now}"),
        ),
    ]
    largest = f"topk by ({RUN}) (1, {rest.last} > 0)"
    runs = listing(
        "Runs",
        "Every run seen in the time range, since its launch. The one with the most to gain comes first.",
        {"run_id": "Run", "namespace": "Namespace", "category": "Largest cost"},
        [
            Column("Rank-hours not training", total(rank_hours(rest), RUN), "short"),
            Column("Goodput", _share_of_run(training.last, spent.last), "percentunit"),
            Column("State", promql.state(of_runs), words=STATES),
            Column("Ranks", ranks.last),
            Column("Wall time", total(spent.last, RUN), "s"),
            Column("Samples/s", of_runs("job_trained_samples_total").rate, "short"),
            Column("Tokens/s", tokens.rate, "short"),
            Column("Mean MFU", mfu.over_range("avg_over_time"), "percentunit"),
            Column("Largest cost's share", _share(largest, spent.last, RUN), "percentunit"),
        ],
        {"Run": link("Open this run's goodput", _RUN)},
    ).height(10)
    by_category = total(rank_hours(spent), "category")
    categories = listing(
        "Where the rank-hours went",
        weighing,
        {"category": "Category"},
        [
            Column("Rank-hours", f"{by_category} > 0", "short"),
            Column("Share", _share(f"{by_category} > 0", rank_hours(spent)), "percentunit"),
        ],
    )
    busy = _by_category(
        "Ranks by category",
        "How many ranks' worth of time went to each, at each moment.",
        "short",
        total(_by_ranks(_share(spent.rate, spent.rate, RUN), ranks.now), "category"),
    )
    whole_runs = _share_of_run(training.final, spent.final)
    trends = [
        graph(
            "Goodput by run",
            f"At each moment, for the {TOP} runs with the lowest since their launch.",
            "percentunit",
            {RUN_LEGEND: top(_share_of_run(training.rate, spent.rate), whole_runs, RUN, pick="bottomk")},
        ).max(1),
        graph(
            "Tokens per second",
            f"For the {TOP} runs with the most.",
            "short",
            {RUN_LEGEND: top(tokens.rate, tokens.over_range("increase"), RUN)},
            empty=_NOT_KNOWN,
        ),
        graph(
            "MFU",
            f"For the {TOP} runs with the lowest. {_MFU}",
            "percentunit",
            {RUN_LEGEND: top(mfu.now, mfu.over_range("avg_over_time"), RUN, pick="bottomk")},
            empty=_NOT_KNOWN,
        ),
    ]
    sections = {"Whole runs": [figures, [runs]], "Categories": [[categories, busy]], "Over time": [trends]}
    text = "Every run: where the rank-hours went, and which runs have the most to gain."
    return board("fleet-goodput", "Fleet goodput", text, sections, {}, of_runs)
