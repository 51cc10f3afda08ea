"""How the ranks of one run differ."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from generator.board import RANK_PAGE, board
from generator.job import findings, spread
from generator.panels import NOTHING, Column, Panel, graph, heat_map, listing
from generator.promql import TOP, of_ranks, of_run, top, total, worst

_RANK = "rank {{rank}}"
_NO_GPU = "No GPU figures"
_HOST = worst(of_ranks("rank_info").newest("rank"), "run_id", "rank", "rank_host")


def highest(title: str, text: str, unit: str, expression: str, empty: str = "") -> Panel:
    return graph(title, f"{text} The {TOP} highest of the chosen ranks.", unit, {_RANK: expression}, empty=empty)


def _stragglers() -> list[list[Panel]]:
    waited_for = of_ranks("job_waited_for_ratio")
    # Divided by all of the job's reports: in a large job a rank has this series only while it stands out.
    reports = of_run("job_wait_ratio", 'stat="median"').selector
    summed = total(f"sum_over_time({waited_for.selector}[$__range] @ end())", "run_id", "rank")
    mean = f"{summed} / scalar({total(f'count_over_time({reports}[$__range] @ end())')})"
    meaning = (
        "The share of its time that the typical rank spends waiting for this one. "
        "Of completed steps: for a hang, see the findings. Stages of a pipeline may rightly differ."
    )

    def of_listed(expression: str) -> str:
        return top(expression, mean)

    table = listing(
        "Most waited for",
        f"The {TOP} ranks that were waited for most in the time range: the mean share, then their last figures.",
        {"rank": "Rank", "rank_host": "Host"},
        [
            Column("Waited for", of_listed(mean), "percentunit"),
            Column("Steps", of_listed(of_ranks("steps_total").last), "locale"),
            Column("Memory", of_listed(of_ranks("resident_memory_bytes").last), "bytes"),
            Column("", of_listed(_HOST)),
        ],
        {"Rank": RANK_PAGE},
    )
    pauses = of_ranks("gc_pause_seconds_total")
    return [
        [findings()],
        [highest("Waited for", meaning, "percentunit", of_listed(waited_for.now)), table],
        [
            spread("Waiting for peers", "Share of recent steps.", "percentunit", "job_wait_ratio"),
            highest(
                "Waiting for input",
                "Share of the time.",
                "percentunit",
                of_ranks("step_phase_seconds_total", 'phase="input"').top_rate,
            ),
            highest("Garbage collection", "Share of the time.", "percentunit", total(pauses.top_rate, "rank")),
            heat_map(
                "Step times",
                "Steps per second of the chosen ranks, by duration. A dot leads to that step's trace.",
                "s",
                total(of_ranks("step_duration_seconds", part="bucket").rate, "le"),
            ),
        ],
    ]


def _collectives() -> list[Panel]:
    def by_op(title: str, text: str, unit: str, name: str) -> Panel:
        return graph(
            title,
            f"{text} Mean over the chosen ranks that use the operation.",
            unit,
            {"{{op}}": f"avg by (op) ({of_ranks(name).rate})"},
        )

    return [
        by_op("Operations", "Collectives, sends and receives issued by a rank.", "ops", "collectives_total"),
        by_op(
            "Data",
            "Size of the tensors that a rank gives to them; not the traffic on the wire.",
            "Bps",
            "collective_bytes_total",
        ),
        by_op(
            "Time in waits",
            "Share of the time that the host waits. Absent on NCCL, where the GPU waits.",
            "percentunit",
            "collective_wait_seconds_total",
        ),
    ]


def _host() -> list[Panel]:
    return [
        spread("Memory of all ranks", "Resident memory.", "bytes", "job_resident_memory_bytes"),
        highest(
            "Memory by rank", "Resident memory of the rank's process.", "bytes", of_ranks("resident_memory_bytes").top
        ),
        highest(
            "Memory of child processes",
            "Loader workers, for example. Shared pages count in each.",
            "bytes",
            of_ranks("children_resident_memory_bytes").top,
        ),
        highest("CPU", "Cores in use.", "none", of_ranks("cpu_seconds_total").top_rate),
    ]


def _gpu() -> list[list[Panel]]:
    busy = of_ranks("gpu_utilization_ratio")
    least_busy = top(busy.now, busy.over_range("avg_over_time"), pick="bottomk")
    timed = f"scalar({total(of_ranks('device_timed_steps_total').rate)})"
    phases = f"{total(of_ranks('device_phase_seconds_total').rate, 'phase')} / {timed}"

    def gauge(title: str, text: str, unit: str, name: str) -> Panel:
        return highest(title, text, unit, of_ranks(name).top, _NO_GPU)

    troubles = {
        "retries": total(of_ranks("cuda_allocation_retries_total").now),
        "out of memory": total(of_ranks("cuda_out_of_memory_total").now),
    }
    return [
        [
            graph(
                "GPU time per step",
                "By phase, of the steps timed with CUDA events.",
                "s",
                {"{{phase}}": phases},
                stacked=True,
                empty=_NO_GPU,
            ),
            graph(
                "GPU utilization",
                f"The {TOP} lowest. A GPU that waits in NCCL counts as busy.",
                "percentunit",
                {_RANK: least_busy},
                empty=_NO_GPU,
            ),
            gauge("GPU temperature", "By NVML.", "celsius", "gpu_temperature_celsius"),
            gauge("GPU power", "By NVML.", "watt", "gpu_power_watts"),
        ],
        [
            gauge("GPU memory in tensors", "By torch's allocator.", "bytes", "cuda_allocated_bytes"),
            gauge("GPU memory reserved", "By torch's allocator.", "bytes", "cuda_reserved_bytes"),
            gauge("GPU memory in use", "By NVML, other processes included.", "bytes", "gpu_memory_used_bytes"),
            graph(
                "GPU allocation troubles",
                "Of the chosen ranks together, since they began.",
                "none",
                troubles,
                empty=_NO_GPU,
            ),
        ],
    ]


def _gpu_health() -> list[list[Panel]]:
    clock = of_ranks("gpu_sm_clock_hertz")
    slowest = top(clock.now, clock.over_range("avg_over_time"), pick="bottomk")
    limited = total(of_ranks("gpu_clock_limited", 'reason!="idle"').now, "reason")
    xids = of_ranks("gpu_xid_errors_total")
    uncorrected = of_ranks("gpu_ecc_errors_total", 'kind="uncorrected"')
    links = of_ranks("gpu_nvlink_errors_total", 'kind=~"down|recovery"')
    faults = {"Xids": xids, "Uncorrectable ECC": uncorrected, "NVLink faults": links}
    counts = {title: total(series.last, "run_id", "rank") for title, series in faults.items()}
    # The label keeps the three apart, as `or` would else drop all but a rank's first.
    apart = (f'label_replace({count}, "fault", "{title}", "", "")' for title, count in counts.items())
    weight = f"({' or '.join(apart)}) > 0"
    place = f"{of_ranks('gpu_info').newest('rank')} * on (run_id, rank) group_left (rank_host) {_HOST}"

    def errors(title: str, text: str, name: str, label: str = "kind") -> Panel:
        text += " Of the chosen ranks together, since they began."
        lines = {f"{{{{{label}}}}}": total(of_ranks(name).now, label)}
        return graph(title, text, "none", lines, empty=NOTHING if label == "xid" else _NO_GPU)

    table = listing(
        "GPUs with errors",
        f"The {TOP} with the most. Some Xids, such as 13, 31 and 43, are usually the program's fault.",
        {"rank": "Rank", "rank_host": "Host", "gpu": "GPU", "uuid": "UUID"},
        [
            *(Column(title, top(count, weight), "locale") for title, count in counts.items()),
            Column("", top(place, weight)),
        ],
        {"Rank": RANK_PAGE},
        empty=NOTHING,
    )
    return [
        [
            table,
            graph("GPU clock", f"Of the multiprocessors. The {TOP} lowest.", "hertz", {_RANK: slowest}, empty=_NO_GPU),
            graph(
                "GPU clock limits",
                "How many of the chosen ranks' GPUs each reason holds down. A power cap is normal under load.",
                "none",
                {"{{reason}}": limited},
                empty=_NO_GPU,
            ),
        ],
        [
            errors("GPU Xid events", "By code.", "gpu_xid_errors_total", "xid"),
            errors("GPU ECC errors", "Corrected ones are normal.", "gpu_ecc_errors_total"),
            errors("GPU rows remapped", "By the errors that they had.", "gpu_remapped_rows_total"),
            errors("GPU NVLink errors", "A few CRC errors and replays are normal.", "gpu_nvlink_errors_total"),
        ],
    ]


def build() -> Dashboard:
    sections = {
        "Who is waited for": _stragglers(),
        "Collectives": [_collectives()],
        "Memory and CPU": [_host()],
        "GPU": _gpu(),
        "GPU health": _gpu_health(),
    }
    pages = {"Verdict": "/", "Stacks": "/stacks", "Collectives": "/collectives", "Timeline": "/timeline"}
    return board(
        "ranks", "Ranks and stragglers", "Who is waited for; collectives, memory and GPUs by rank.", sections, pages
    )
