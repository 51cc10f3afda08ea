"""What NCCL 2.28.9 and torch 2.11 printed on an H100, in the GPU check's jobs. Rank 1 has the fault in each."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "kind", "says"),
    [
        # Rank 0 waits in a sync and rank 2 in a full launch queue, so no two counts are equal.
        ("ras-text", "rank_stuck", "has not launched AllReduce #50"),
        ("ras-json", "rank_stuck", "has not launched AllReduce #50"),
        ("watchdog", "rank_stuck", "never arrived"),
        ("illegal-access", "rank_died", "illegal memory access"),
        ("out-of-memory", "rank_died", "out of memory"),
    ],
)
def test_only_the_culprit_is_named(name, kind, says):
    path = Path(__file__).with_name("h100") / f"{name}.txt"
    done = subprocess.run([sys.executable, "-m", "distobs", "doctor", "--json", path], capture_output=True)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["kind"], finding["ranks"]) == (kind, [1])
    assert says in finding["summary"]
