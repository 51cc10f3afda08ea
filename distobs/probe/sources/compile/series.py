"""The metrics that the compile source records."""

from distobs.probe.shm.metrics import RankMetric

PHASE_SECONDS = RankMetric(
    "compile_phase_seconds_total", "Time spent in torch.compile by phase; no moment counts twice.", "phase"
)
RECOMPILE_SECONDS = RankMetric(
    "recompile_seconds_total", "Time spent on compiling frames that had been compiled before."
)
LIMIT_HITS = RankMetric("recompile_limit_hits_total", "Times that torch refused to compile a frame again.")
GRAPH_BREAKS = RankMetric("compile_graph_breaks_total", "Graph breaks met while compiling.", "reason")
FAILURES = RankMetric(
    "compile_failures_total", "Compilations that ended in an exception, caught by torch or not.", "type"
)
CACHE = RankMetric("compile_cache_total", "Hits, misses and bypasses of the compiler's caches.", "cache", "result")
TRITON_BUILDS = RankMetric("compile_triton_builds_total", "Triton kernels built in the rank's own process.", "outcome")
INSIGHTS = RankMetric(
    "compile_insights_total", "Advice from the compiler, such as on shapes that should be dynamic.", "category"
)
SIGNPOSTS = RankMetric("torch_signposts_total", "Signpost events of torch.", "category", "event")
TRACE_RECORDS = RankMetric(
    "torch_trace_records_total", "Records given to torch's structured trace log (`TORCH_TRACE`).", "record"
)
EXPORTS = RankMetric("torch_exports_total", "Calls of torch.export's `export` and `draft_export`.", "api", "outcome")
EXPORT_SECONDS = RankMetric("torch_export_seconds_total", "Time spent in those calls.", "api")
EXPORT_EVENTS = RankMetric(
    "torch_export_events_total", "Other events of torch.export, such as calls of its private API.", "event"
)
TORCHSCRIPT = RankMetric("torchscript_calls_total", "Calls of torch.jit's `script`, `trace`, `save` and `load`.", "api")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, RankMetric))
