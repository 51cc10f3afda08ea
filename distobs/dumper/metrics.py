"""The tensor dumper's metrics."""

from distobs.model.catalogue import SIZE_BUCKETS
from distobs.model.dump_format import KINDS
from distobs.probe.shm.metrics import RankMetric

STEPS = RankMetric("dumper_forward_passes_total", "Passes that the script counted while the tensor dumper was enabled.")
DUMPS = RankMetric("dumper_dumps_total", "Records that the tensor dumper wrote, as files or as statistics.", "kind")
WRITTEN = RankMetric("dumper_written_bytes_total", "Bytes that the tensor dumper wrote, its index included.")
FILE_SIZES = RankMetric("dumper_file_size_bytes", "Sizes of the tensor dumper's files.", buckets=SIZE_BUCKETS)
WRITE_SECONDS = RankMetric(
    "dumper_write_duration_seconds",
    "Time to write one record, with its statistics.",
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0),
)
QUEUE_DEPTH = RankMetric("dumper_queue_depth", "Records that wait to be written.")
WAITED = RankMetric("dumper_wait_seconds_total", "Time that the script waited for room in the tensor dumper's queue.")
ERRORS = RankMetric("dumper_errors_total", "Failures of the tensor dumper, none of which reach the script.", "reason")
DROPPED = RankMetric(
    "dumper_dropped_total", "Records not written because a full disk, the quota or an error stopped the run."
)
ALL = (STEPS, DUMPS, WRITTEN, FILE_SIZES, WRITE_SECONDS, QUEUE_DEPTH, WAITED, ERRORS, DROPPED)
ERROR_REASONS = ("capture", "filter", "save", "stats", "cleanup", "quota", "disk_full", "write")


def start_at_zero() -> None:
    """Once the dumper is used. Prometheus's `increase()` cannot see the first value of a series."""
    for counter in (WRITTEN, WAITED, DROPPED):
        counter.add(0)
    for kind in KINDS:
        DUMPS.add(0, kind=kind)
    for reason in ERROR_REASONS:
        ERRORS.add(0, reason=reason)
