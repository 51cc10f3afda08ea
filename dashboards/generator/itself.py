"""How distobs fares, and what it costs."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from generator.board import board
from generator.panels import NOTHING, figure, graph
from generator.promql import counted, of_ranks, of_run, quantile, total, worst
from generator.ranks import highest

_NO_EXPORT = "Nothing is exported"


def build() -> Dashboard:
    overhead = of_ranks("probe_overhead_ratio")
    connected = of_run("aggregator_connected").now
    figures = [
        figure(
            "Overhead",
            "Share of the training thread's time that the probe costs, on the rank where it is highest.",
            "percentunit",
            worst(overhead.last),
        ),
        figure("Agents connected", "Agents that are, or are connected to, the aggregator.", "none", total(connected)),
        figure(
            "Collectors failing",
            "Collectors whose last run failed, over all agents.",
            "none",
            total(f"1 - {of_run('collector_success').now}"),
            alarm="orange",
        ),
    ]
    probe = [
        highest(
            "Overhead by rank", "Share of the training thread's time that the probe costs.", "percentunit", overhead.top
        ),
        graph(
            "Sources off",
            "Ranks on which a source of the probe is turned off or has failed.",
            "none",
            {"{{source}}": total(f"1 - {of_ranks('source_up').now}", "source")},
        ),
        graph(
            "Collector time",
            "The last run of each collector, on the slowest agent.",
            "s",
            {"{{collector}}": worst(of_run("collector_duration_seconds").now, "collector")},
        ),
    ]
    latency = quantile(0.95, of_run("fetch_duration_seconds", part="bucket"), "endpoint")
    sizes = f"({counted(of_run('dump_size_bytes', part='sum'))})"
    dumps = of_run("dump_size_bytes", part="count").now
    fetches = [
        graph(
            "Fetch latency",
            "95th percentile of the time to fetch from all nodes. A dot leads to a trace.",
            "s",
            {"{{endpoint}}": latency},
            exemplars=True,
        ),
        graph(
            "Failed fetches",
            "Ranks that a fetch got nothing from, since the run began.",
            "none",
            {"{{endpoint}}: {{reason}}": counted(of_run("fetch_failures_total"))},
            empty=NOTHING,
        ),
    ]
    stored = [
        graph(
            "Dump sizes",
            "Mean size of the periodic dumps and incident bundles so far.",
            "bytes",
            {"{{kind}}": f"{sizes} / {dumps}"},
            empty=NOTHING,
        ),
        graph(
            "Dumps written",
            "Their sizes added up, those since deleted included.",
            "bytes",
            {"{{kind}}": sizes},
            stacked=True,
            empty=NOTHING,
        ),
    ]
    dropped = {
        "{{signal}}: {{reason}}": total(of_run("otlp_dropped_total").now, "signal", "reason"),
        "steps lost before tracing": of_run("trace_steps_lost_total").now,
        "updates of the script's metrics": total(of_ranks("user_updates_dropped_total").now),
    }
    telemetry = [
        graph(
            "Dropped telemetry",
            "Spans, points, log records, steps and updates given up since the run began.",
            "none",
            dropped,
            empty=NOTHING,
        ),
        graph(
            "Exported over OTLP",
            "Spans, points and log records that the collector accepted.",
            "cps",
            {"{{signal}}": total(of_run("otlp_exported_total").rate, "signal")},
            empty=_NO_EXPORT,
        ),
        graph(
            "Waiting to be exported",
            "On the agent that has the most.",
            "none",
            {"{{signal}}": worst(of_run("otlp_queued").now, "signal")},
            empty=_NO_EXPORT,
        ),
    ]
    sections = {"Overhead": [figures, probe], "Fetches and dumps": [fetches, stored], "Telemetry": [telemetry]}
    pages = {"Verdict": "/", "Incidents": "/incidents", "Metrics": "/metrics?level=job"}
    return board("itself", "distobs itself", "Overhead, fetches, dumps and dropped telemetry.", sections, pages)
