"""One run. All but the panel with exemplars reads the job's own series, so its cost does not grow with the ranks."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from distobs.model.catalogue import MAX_LISTED_RANKS, RANK_STATES, STATUSES
from generator import promql
from generator.board import RANK_PAGE, board
from generator.panels import NOTHING, Column, Panel, figure, graph, link, listing, time_line
from generator.promql import STATES, of_ranks, of_run, quantile, top


def spread(title: str, text: str, unit: str, name: str) -> Panel:
    return graph(title, f"{text} Minimum, median and maximum over the ranks.", unit, {"{{stat}}": of_run(name).now})


def findings() -> Panel:
    return listing(
        "Findings",
        "The culprits, never the ranks that wait for them. The job's pages have the line of code and the advice.",
        {"severity": "Severity", "kind": "Kind", "cause": "Cause", "rank": "Rank"},
        [Column("When", promql.findings(of_run), words=("earlier", "now"))],
        {"Rank": RANK_PAGE},
        empty="None",
    ).height(5)


def build() -> Dashboard:
    verdict = figure(
        "Verdict",
        "Critical: the job cannot go on, or computes wrong results. Warning: it is losing time.",
        "none",
        promql.status(of_run),
        STATUSES,
    )
    figures = [
        verdict.data_links([link("Read the verdict and its evidence", "${pages:raw}/")]),
        figure(
            "State",
            "'No report' means that its series stopped before it was seen to end.",
            "none",
            promql.state(of_run),
            STATES,
        ),
        figure("Ranks", "The world size.", "none", of_run("world_size").last),
        figure(
            "Failed ranks",
            "Ranks that ended in failure, or whose node is unreachable.",
            "none",
            of_run("failed_ranks").last,
            alarm="red",
        ),
        figure(
            "Restarts",
            "Times that the launcher restarted the job.",
            "none",
            of_run("restarts_total").last,
            alarm="orange",
        ),
        figure("Step", "Steps that every rank has completed.", "locale", of_run("job_steps", 'stat="min"').last),
        figure(
            "Since the last step",
            "Since any rank completed one.",
            "s",
            of_run("job_last_step_age_seconds", 'stat="min"').now,
        ),
        figure("Lost time", "What findings have cost since the run began.", "s", promql.lost_seconds(of_run)),
    ]
    buckets = of_run("step_duration_seconds", 'rank="0"', part="bucket")
    pace = [
        spread("Step time", "A rank's typical recent step.", "s", "job_step_duration_seconds"),
        graph(
            "Samples per second",
            "Trained on, each once however many ranks see it. Evaluation's are not among them.",
            "short",
            {"samples/s": of_run("job_trained_samples_total").rate},
        ),
        graph(
            "Loss",
            "Of a whole step, as a trainer logs it: the mean over the ranks.",
            "none",
            {"loss": of_run("job_step_loss").now},
        ),
    ]
    time = [
        graph(
            "Time by phase",
            "Shares of the latest completed steps, over all ranks. 'wait' is waiting for peers.",
            "percentunit",
            {"{{phase}}": of_run("job_phase_ratio").now},
            stacked=True,
        ).max(1),
        graph(
            "Slow steps, with traces",
            "Percentiles of rank 0's steps, estimated from buckets. A dot is an exported step: it leads to the trace.",
            "s",
            {"p99": quantile(0.99, buckets), "p50": quantile(0.5, buckets)},
            exemplars=True,
        ),
        graph(
            "Lost time by cause",
            "What findings have cost since the run began.",
            "s",
            {"{{cause}}": promql.counted(of_run("lost_seconds_total"))},
            stacked=True,
            empty=NOTHING,
        ),
    ]
    state = of_ranks("job_rank_state")
    states = time_line(
        "Rank states",
        f"Every rank of a small job; of a large one, the {MAX_LISTED_RANKS} most telling. 'named' is a finding's "
        "culprit, and 'silent' a rank whose node does not report.",
        "rank {{rank}}",
        top(state.now, state.over_range("max_over_time"), count=MAX_LISTED_RANKS),
        RANK_STATES,
        MAX_LISTED_RANKS,
    )
    counts = graph(
        "Ranks by state",
        "All ranks, counted.",
        "none",
        {"{{state}}": of_run("job_ranks").now},
        stacked=True,
        words=RANK_STATES,
    ).decimals(0)
    sections = {"Verdict": [figures, [findings()]], "Progress": [pace, time], "Ranks": [[states], [counts]]}
    pages = {"Verdict": "/", "Stacks": "/stacks", "Timeline": "/timeline", "Incidents": "/incidents"}
    return board("job", "Job", "One run: the verdict, its progress and the states of its ranks.", sections, pages)
