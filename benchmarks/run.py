"""Every benchmark, each beside its peer in the same run: run.py [NAME ...]. Exits with 1 if a target is missed."""

import sys

from big_logs import big_logs
from chaos import chaos
from diff import diffing
from dumper import dumping
from front_end import agent_at_rest, frozen_stacks
from knobs import knob_read
from overhead import hot_path, slowdown, with_export, workloads
from overview import overview_size
from recordings import recordings
from run_listing import run_listing
from scale import scale
from start_up import start_up

BENCHMARKS = {
    each.__name__: each
    for each in (
        hot_path,
        slowdown,
        with_export,
        workloads,
        knob_read,
        start_up,
        frozen_stacks,
        agent_at_rest,
        dumping,
        diffing,
        overview_size,
        recordings,
        big_logs,
        run_listing,
        scale,
        chaos,
    )
}

if __name__ == "__main__":
    sys.exit(not all([met for name in sys.argv[1:] or BENCHMARKS for met in BENCHMARKS[name]()]))  # noqa: C419
