"""Kills or stops the agent or the aggregator of a real two-node job at random moments. Needs root, for namespaces.

python benchmarks/chaos.py [TIMES] [SEED]
"""

import collections
import sys
import tempfile
import time

import harness  # noqa: F401  (puts the tests' support on the path)

from support import ordeals
from support.servers.hosts import Network

CHECK_EVERY = 5  # in between, a blow may fall while the last one is still being recovered from


def chaos(times=100, seed=0):
    with tempfile.TemporaryDirectory() as folder, Network(folder) as network:
        first, second = jobs = ordeals.start(network)
        run_id = ordeals.watched(first).find("world_size")[0].labels["run_id"]
        blows, recoveries = collections.Counter(), []
        for count, (job, how) in enumerate(ordeals.strike(jobs, times, seed), 1):
            blows[f"{'aggregator' if job is first else 'agent'} {how.name}"] += 1
            if count % CHECK_EVERY == 0 or count == times:
                began = time.monotonic()
                assert ordeals.watched(first).value("restarts_total", run_id=run_id) == 0
                recoveries.append(time.monotonic() - began)
        steps = ordeals.assert_ends_as_without_distobs(jobs)
        assert f"run {run_id} finished" in first.log
        assert f"{steps} steps" in first.log
        assert "CRITICAL" not in first.log + second.log
        assert first.pids() + second.pids() == []
        recoveries.sort()
        print(f"{times} blows: {', '.join(f'{count} {blow}' for blow, count in sorted(blows.items()))}")
        print(f"After {steps} steps the weights and exit status are those of a run without distobs.")
        print(f"Recovery: median {recoveries[len(recoveries) // 2]:.1f} s, longest {recoveries[-1]:.1f} s", flush=True)
    yield True


if __name__ == "__main__":
    sys.exit(not all(chaos(*map(int, sys.argv[1:]))))
