"""torch.compile and the tensor dumper. Rare events are shown as running totals, which stay in sight."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from generator.board import board
from generator.panels import NOTHING, Column, Panel, figure, graph, listing
from generator.promql import TOP, counted, of_ranks, quantile, total, worst
from generator.ranks import highest

_OF_WORST = "On the chosen rank that has the most, since it began."


def _compilation() -> list[list[Panel]]:
    def most(title: str, unit: str, name: str) -> Panel:
        return figure(title, _OF_WORST, unit, worst(of_ranks(name).last)).no_value(NOTHING)

    def by(title: str, unit: str, name: str, *labels: str) -> Panel:
        legend = " ".join(f"{{{{{label}}}}}" for label in labels)
        return graph(title, _OF_WORST, unit, {legend: worst(counted(of_ranks(name)), *labels)}, empty=NOTHING)

    breaks = f"topk({TOP}, {worst(of_ranks('compile_graph_breaks_total').last, 'reason')})"
    return [
        [
            most("Compilations", "none", "compiles_total"),
            most("Recompilations", "none", "recompiles_total"),
            most("Time compiling", "s", "compile_seconds_total"),
            most("Time recompiling", "s", "recompile_seconds_total"),
            most("Recompile limit hits", "none", "recompile_limit_hits_total"),
            most("Failed compilations", "none", "compile_failures_total"),
        ],
        [
            highest(
                "Recompilations by rank",
                "Since the rank began. It should level off.",
                "none",
                of_ranks("recompiles_total").top,
                NOTHING,
            ),
            highest(
                "Share of time compiling",
                "Counted when a compilation ends, so a long one shows as a peak.",
                "percentunit",
                of_ranks("compile_seconds_total").top_rate,
                NOTHING,
            ),
        ],
        [
            by("Compile time by phase", "s", "compile_phase_seconds_total", "phase"),
            by("Compiler caches", "none", "compile_cache_total", "cache", "result"),
            listing(
                "Graph breaks",
                f"The {TOP} commonest reasons. {_OF_WORST}",
                {"reason": "Reason"},
                [Column("Count", breaks)],
                empty=NOTHING,
            ),
        ],
    ]


def _dumps() -> list[list[Panel]]:
    def together(title: str, text: str, unit: str, lines: dict[str, str]) -> Panel:
        return graph(title, f"{text} Of the chosen ranks together.", unit, lines, empty=NOTHING)

    writes = of_ranks("dumper_write_duration_seconds", part="bucket")
    troubles = {
        "error: {{reason}}": total(counted(of_ranks("dumper_errors_total")), "reason"),
        "dropped": total(of_ranks("dumper_dropped_total").now),
    }
    return [
        [
            together(
                "Records written",
                "Since the run began.",
                "none",
                {"{{kind}}": total(counted(of_ranks("dumper_dumps_total")), "kind")},
            ),
            together(
                "Bytes written",
                "Since the run began.",
                "bytes",
                {"written": total(of_ranks("dumper_written_bytes_total").now)},
            ),
            together("Errors and dropped records", "Since the run began. None reaches the script.", "none", troubles),
        ],
        [
            together(
                "Time to write a record",
                "Estimated from buckets.",
                "s",
                {"p99": quantile(0.99, writes), "p50": quantile(0.5, writes)},
            ),
            highest("Queue", "Records that wait to be written.", "none", of_ranks("dumper_queue_depth").top, NOTHING),
            highest(
                "Script held up",
                "Time that it has waited for room in the queue.",
                "s",
                of_ranks("dumper_wait_seconds_total").top,
                NOTHING,
            ),
        ],
    ]


def build() -> Dashboard:
    sections = {"torch.compile": _compilation(), "Tensor dumps": _dumps()}
    pages = {"Verdict": "/", "Compile": "/compile", "Dumper": "/dumper"}
    return board(
        "compile",
        "Compilation and tensor dumps",
        "What torch.compile and the tensor dumper do and cost.",
        sections,
        pages,
    )
