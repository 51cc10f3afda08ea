"""The metrics that an agent or the aggregator works out, each declared once.

One that a rank records itself is a `RankMetric`, declared with the code that records it.
"""

from __future__ import annotations

from dataclasses import dataclass

PREFIX = "distobs_"
STEP_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
FETCH_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
SIZE_BUCKETS = (1e3, 1e4, 1e5, 1e6, 1e7, 1e8)
MAX_LISTED_RANKS = 32  # in a series of the job that has the label `rank`
STATUSES = ("healthy", "unknown", "warning", "critical")
RANK_STATES = ("running", "ended", "waiting", "silent", "stopped", "failed", "named")  # the most relevant last
# The labels of the fetches that distobs's own rounds and pages make. A handler that is called by its name adds one.
FETCH_ENDPOINTS = (
    "metrics", "states", "details", "stacks", "recorders", "samples", "flame", "control", "dumps", "environment",
    "ways", "stderr", "store", "spans", "busiest", "compile_report", "knobs", "dumper", "wait_counter_values",
    "fr_trace_json", "fr_dump_file", "dump_nccl_trace_json", "torchcomms_fr_trace_json", "torchcomms_health_check",
    "c10d_health_check", "pyspy_dump", "torch_profile", "other",
)  # fmt: skip
USUAL_FETCH_ENDPOINTS = ("metrics", "states", "details", "stacks")  # a histogram is 11 series, so only these start at 0
FETCH_FAILURE_REASONS = ("timeout", "dead", "busy", "unreachable", "missing", "error")
# What no dashboard or rule reads, and DISTOBS_EXTRA_METRICS=false leaves out. A test keeps it true.
EXTRA = frozenset(PREFIX + name for name in (
    "forward_passes_total", "last_step_age_seconds", "loss", "step_loss", "trained_samples_total", "tokens_total",
    "learning_rate", "threads", "open_fds", "gc_collections_total", "torch_waits_total", "torch_wait_seconds_total",
    "torch_waits_active", "gpu_sm_clock_max_hertz", "gpu_memory_clock_hertz", "gpu_row_remap_pending",
    "gpu_row_remap_failed", "gpu_nvlinks_up", "gradient_norm", "gradient_shard_norm", "compile_triton_builds_total",
    "compile_insights_total", "torch_signposts_total", "torch_trace_records_total", "torch_exports_total",
    "torch_export_seconds_total", "torch_export_events_total", "torchscript_calls_total", "cuda_peak_allocated_bytes",
    "knob_changes_total", "probe_light", "dumper_forward_passes_total", "dumper_file_size_bytes", "job_samples_total",
    "job_input_ratio", "job_loss", "job_max_rank",
))  # fmt: skip


@dataclass(frozen=True)
class Metric:
    name: str
    kind: str  # counter, gauge or histogram
    scope: str  # rank, node or job
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


CATALOGUE: dict[str, Metric] = {}


def declare(scope: str, name: str, text: str, labels: tuple[str, ...], buckets: tuple[float, ...]) -> Metric:
    """With buckets it is a histogram, with a name that ends in `_total` a counter, and else a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(PREFIX + name, "histogram" if buckets else kind, scope, text, labels, buckets)


def _add(scope: str, name: str, text: str, *labels: str, buckets: tuple[float, ...] = ()) -> None:
    CATALOGUE[name] = declare(scope, name, text, labels, buckets)


_add("rank", "rank_up", "1 while the rank's process lives and its node answers, else 0.")
_add("rank", "rank_info", "Where and on what the rank runs.", "rank_host", "local_rank", "torch", "python")
_add("rank", "steps_total", "Steps completed.")
_add("rank", "forward_passes_total", "Calls of the model.")
_add("rank", "step_duration_seconds", "Time from the end of one step to the end of the next.", buckets=STEP_BUCKETS)
_add("rank", "step_phase_seconds_total", "The training thread's time by phase; no moment counts twice.", "phase")
_add("rank", "last_step_age_seconds", "Time since the last step ended.")
_add("rank", "samples_total", "Samples drawn from a DataLoader, or else given to the model.")
_add("rank", "loss", "The last scalar that backward was called on, before a GradScaler scaled it.")
_add("rank", "step_loss", "The latest step's loss as a trainer logs it: over all of its accumulated batches.")
_add("rank", "trained_samples_total", "Samples that this rank has trained on in completed steps.")
_add("rank", "tokens_total", "Tokens that this rank has trained on in completed steps, padding included.")
_add("rank", "learning_rate", "The learning rate of the optimizer's first parameter group.")
_add("rank", "collectives_total", "Collectives, sends and receives issued.", "op")
_add("rank", "collective_bytes_total", "Size of the tensors that this rank gave to those operations.", "op")
_add("rank", "collective_wait_seconds_total", "Time that the host was seen to wait for those operations.", "op")
_add("rank", "compiles_total", "Frames compiled by torch.compile, recompilations included.")
_add("rank", "recompiles_total", "Compilations of a frame that had been compiled before.")
_add("rank", "compile_seconds_total", "Time spent in torch.compile.")
_add("rank", "cpu_seconds_total", "CPU time of the rank's process.")
_add("rank", "resident_memory_bytes", "Resident memory of the rank's process.")
_add("rank", "children_resident_memory_bytes", "Resident memory of its descendants; shared pages count in each.")
_add("rank", "threads", "Threads of the rank's process.")
_add("rank", "open_fds", "Open file descriptors of the rank's process.")
_add("rank", "gc_collections_total", "Runs of Python's garbage collector.", "generation")
_add("rank", "gc_pause_seconds_total", "Time spent in Python's garbage collector.", "generation")
_add("rank", "torch_waits_total", "Calls seen by one of torch's wait counters.", "counter")
_add("rank", "torch_wait_seconds_total", "Time measured by one of torch's wait counters.", "counter")
_add("rank", "torch_waits_active", "Calls in progress in one of torch's wait counters.", "counter")
_add("rank", "device_timed_steps_total", "Steps timed on the GPU.")
_add("rank", "device_phase_seconds_total", "GPU time of the timed steps by phase.", "phase")
_add("rank", "gpu_utilization_ratio", "Share of time in which a kernel ran, by NVML.")
_add("rank", "gpu_memory_used_bytes", "GPU memory in use, by NVML.")
_add("rank", "gpu_temperature_celsius", "GPU temperature, by NVML.")
_add("rank", "gpu_power_watts", "GPU power draw, by NVML.")
_add("rank", "gpu_info", "The rank's GPU: its index in `nvidia-smi`, and its UUID.", "gpu", "uuid")
_add("rank", "gpu_sm_clock_hertz", "The clock of the GPU's multiprocessors.")
_add("rank", "gpu_sm_clock_max_hertz", "The highest that this clock can be.")
_add("rank", "gpu_memory_clock_hertz", "The clock of the GPU's memory.")
_add("rank", "gpu_clock_limited", "1 for each reason that holds the GPU's clocks down now, 0 for the others.", "reason")
_add("rank", "gpu_xid_errors_total", "Xid events of the GPU since the rank began.", "xid")
_add("rank", "gpu_ecc_errors_total", "ECC errors of the GPU since the rank began.", "kind")
_add("rank", "gpu_remapped_rows_total", "Rows of GPU memory remapped since the rank began, by their errors.", "kind")
_add("rank", "gpu_row_remap_pending", "1 if a remapping waits for a reset of the GPU, also one from before the job.")
_add("rank", "gpu_row_remap_failed", "1 if a remapping has ever failed on the GPU, also before the job.")
_add("rank", "gpu_nvlinks_up", "The GPU's active NVLinks.")
_add("rank", "gpu_nvlink_errors_total", "Errors on all of the GPU's NVLinks since the rank began.", "kind")
_add("rank", "user_updates_dropped_total", "Updates of the script's own metrics that were over a limit or not valid.")
_add("rank", "source_up", "0 if a source of the probe is turned off or has failed.", "source")

_add("node", "otlp_exported_total", "Spans, data points and log records that the collector accepted.", "signal")
_add("node", "otlp_dropped_total", "Spans, data points and log records that were given up.", "signal", "reason")
_add("node", "otlp_queued", "Spans, data points and log records that wait to be sent.", "signal")
_add("node", "collector_success", "1 if the collector's last run worked.", "collector")
_add("node", "collector_duration_seconds", "Time that the collector's last run took.", "collector")
_add("node", "aggregator_connected", "1 while this agent is the aggregator or is connected to it.")

_add("job", "world_size", "Ranks in the job.")
_add("job", "job_state", "1 for the job's current state, 0 for the others.", "state")
_add("job", "job_status", "1 for the status of the current verdict, 0 for the others.", "status")
_add("job", "job_report_timestamp_seconds", "When the aggregator worked out the job's series, in Unix time.")
_add("job", "job_info", "The address of the job's pages.", "url")
_add("job", "job_ranks", "Ranks in each state. A rank that a finding names is `named`, whatever else it is.", "state")
_add(
    "job",
    "job_rank_state",
    f"The state of the {MAX_LISTED_RANKS} most telling ranks: "
    + ", ".join(f"{code} {state}" for code, state in enumerate(RANK_STATES))
    + ".",
    "rank",
)
_add(
    "job",
    "job_waited_for_ratio",
    f"The typical rank's recent share of time spent waiting, less this rank's. At most {MAX_LISTED_RANKS} ranks.",
    "rank",
)
_add("job", "job_phase_ratio", "The share of the latest steps' time by phase, over all ranks.", "phase")
_add("job", "job_samples_total", "Samples of all ranks together, once each rank has reported.")
_add("job", "job_seconds_total", "The run's wall time by category, from its launch and across restarts.", "category")
_add("job", "job_trained_samples_total", "Samples trained on, each once however many ranks see it.")
_add("job", "job_tokens_total", "Tokens trained on, each once however many ranks see it.")
_add("job", "job_step_loss", "The mean over the ranks of the latest step's loss, as a trainer logs it.")
_add("job", "job_mfu_ratio", "Recent model FLOPs as a share of the devices' peak; an estimate.")
_add("job", "ranks_up", "Ranks that are alive and whose node answers.")
_add("job", "failed_ranks", "Ranks that ended in failure, or whose node is unreachable.")
_add("job", "restarts_total", "Times that the launcher restarted the job.")
_add(
    "job",
    "finding",
    "1 for each culprit of a current finding, at most 32 per finding.",
    "kind",
    "cause",
    "severity",
    "rank",
)
_add("job", "trace_steps_lost_total", "Steps chosen for a trace that the ranks' rings no longer held.")
_add("job", "lost_seconds_total", "Wall-clock time that findings cost the job.", "cause")
_add("job", "fetch_duration_seconds", "Time to fetch something from all nodes.", "endpoint", buckets=FETCH_BUCKETS)
_add("job", "fetch_failures_total", "Ranks that a fetch got nothing from.", "endpoint", "reason")
_add(
    "job", "dump_size_bytes", "Sizes of the periodic dumps and incident bundles written.", "kind", buckets=SIZE_BUCKETS
)

ROLL_UPS = {
    "steps": "steps completed",
    "step_duration_seconds": "the typical step time",
    "last_step_age_seconds": "the time since the last step",
    "wait_ratio": "the recent share of time spent waiting for peers",
    "input_ratio": "the recent share of time spent waiting for input",
    "loss": "the loss",
    "resident_memory_bytes": "resident memory",
}
for _name, _what in ROLL_UPS.items():
    _add("job", f"job_{_name}", f"Minimum, median and maximum over the ranks of {_what}.", "stat")
_add("job", "job_max_rank", "The rank that has the maximum of a roll-up.", "metric")
