"""Every run, from the jobs' own series alone."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from distobs.model.catalogue import STATUSES
from generator import promql
from generator.board import ROWS_RUN, board
from generator.panels import NOTHING, Column, figure, graph, link, listing, time_line
from generator.promql import RUN, RUN_LEGEND, STATES, TOP, of_runs, top, total, worst

_JOB = "/d/distobs-job?" + ROWS_RUN
_OPEN_RUN = link("Open this run", _JOB)
MOST_TIME_LINES = 30


def build() -> Dashboard:
    pace = of_runs("job_step_duration_seconds", 'stat="median"')
    samples = of_runs("job_trained_samples_total")
    lost = of_runs("lost_seconds_total")

    def counted(name: str, matcher: str) -> str:
        return total(of_runs(name, matcher).now)

    figures = [
        figure("Running", "Runs that are running now.", "none", counted("job_state", 'state="running"')),
        figure(
            "Critical",
            "Runs whose verdict is critical now.",
            "none",
            counted("job_status", 'status="critical"'),
            alarm="red",
        ),
        figure(
            "Warning",
            "Runs that are losing time now.",
            "none",
            counted("job_status", 'status="warning"'),
            alarm="orange",
        ),
        figure("Ranks up", "Living ranks of all runs.", "none", total(of_runs("ranks_up").now)),
        figure(
            "Failed ranks",
            "Ranks that have failed or are unreachable, in runs that still report.",
            "none",
            total(of_runs("failed_ranks").now),
            alarm="red",
        ),
        figure(
            "Lost time",
            "What findings have cost the listed runs since each began.",
            "s",
            total(promql.lost_seconds(of_runs)),
        ),
    ]
    runs = listing(
        "Runs",
        "Every run seen in the time range, with its last figures. One that stopped reporting before it ended has the "
        "state 'no report' and the status 'unknown'.",
        {"run_id": "Run", "namespace": "Namespace", "url": "Pages"},
        [
            Column("Status", promql.status(of_runs), words=STATUSES),
            Column("State", promql.state(of_runs), words=STATES),
            Column("Ranks", of_runs("world_size").last),
            Column("Failed ranks", of_runs("failed_ranks").last),
            Column("Restarts", of_runs("restarts_total").last),
            Column("Step", worst(of_runs("job_steps", 'stat="min"').last, RUN), "locale"),
            Column("Step time", worst(pace.last, RUN), "s"),
            Column("Samples/s", samples.rate, "short"),
            Column("Lost time", promql.lost_seconds(of_runs), "s"),
            Column("", promql.pages_url(of_runs)),
        ],
        {"Run": _OPEN_RUN, "Pages": link("Open the job's pages", "${__value.raw:raw}")},
    ).height(10)
    findings = listing(
        "Findings",
        "Findings in the time range, with the number of ranks that each named (32 at most).",
        {"run_id": "Run", "namespace": "Namespace", "severity": "Severity", "kind": "Kind", "cause": "Cause"},
        [
            Column("When", worst(promql.findings(of_runs), RUN, "severity", "kind", "cause"), words=("earlier", "now")),
            Column("Ranks", f"count by ({RUN}, severity, kind, cause) ({promql.findings(of_runs)})"),
        ],
        {"Run": _OPEN_RUN},
    ).height(14)
    gravity = " or ".join(
        f"""{of_runs("job_status", f'status="{status}"').over_range("max_over_time")} * {2**at}"""
        for at, status in enumerate(STATUSES)
    )
    history = time_line(
        "Status over time",
        f"The verdict of each run; of the {MOST_TIME_LINES} gravest, if there are more.",
        RUN_LEGEND,
        top(promql.live_status(of_runs), gravity, RUN, MOST_TIME_LINES),
        STATUSES,
        MOST_TIME_LINES,
    )
    trends = [
        graph(
            "Step time",
            f"Of the median rank, for the {TOP} slowest runs.",
            "s",
            {RUN_LEGEND: top(pace.now, pace.over_range("avg_over_time"), RUN)},
        ),
        graph(
            "Samples per second",
            f"Trained on, for the {TOP} runs with the most.",
            "short",
            {RUN_LEGEND: top(samples.rate, samples.over_range("increase"), RUN)},
        ),
        graph(
            "Lost time by cause",
            "What findings have cost the runs that report, since each began.",
            "s",
            {"{{cause}}": total(promql.counted(lost), "cause")},
            stacked=True,
            empty=NOTHING,
        ),
    ]
    sections = {"Now": [figures, [runs]], "Over time": [[findings, history], trends]}
    return board("fleet", "Fleet", "Every run: status, pace, failed ranks and lost time.", sections, {}, of_runs)
