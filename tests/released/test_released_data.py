"""Bundles and dumps that release 0.1.0 holds still open, and say the same."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from released import surface

TESTS = Path(__file__).parent.parent
DUMP = TESTS / "dumps" / "v1"


def distobs(*arguments):
    return subprocess.run(["distobs", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("line", surface.stored("sha256.txt"), ids=lambda line: line.split()[1])
def test_a_sample_is_not_made_anew(line):
    digest, name = line.split()
    assert hashlib.sha256((TESTS / name).read_bytes()).hexdigest() == digest


@pytest.mark.parametrize(
    ("name", "status", "kind", "cause", "ranks", "waiting_ranks", "step"),
    [
        ("extra_barrier", "warning", "collective_mismatch", "extra_collective", [0], [1, 2], 41),
        ("nan_on_one_rank", "critical", "non_finite", None, [2], [], 41),
        ("rank0_raises", "critical", "rank_died", "exception", [0], [1, 2], 41),
        ("slow_shard", "warning", "straggler", "input", [0], [1], 136),
    ],
)
def test_doctor_reads_a_bundle(name, status, kind, cause, ranks, waiting_ranks, step):
    diagnosis = json.loads(distobs("doctor", "--json", TESTS / "bundles" / f"{name}.zip").stdout)
    assert diagnosis.keys() >= {"run_id", "world_size", "status", "findings", "state", "attempt", "unseen_ranks"}
    assert diagnosis["status"] == status
    (finding,) = diagnosis["findings"]
    assert finding.keys() >= {"severity", "summary", "evidence", "advice", "where", "lost_share", "seconds"}
    wanted = {"kind": kind, "cause": cause, "ranks": ranks, "waiting_ranks": waiting_ranks, "step": step}
    assert {key: finding[key] for key in wanted} == wanted


def test_dump_show_lists_a_dump():
    result = distobs("dump", "show", DUMP)
    assert result.returncode == 0
    assert "No NaN or infinity in 5 records." in result.stdout
    assert {"hidden", "grad__hidden", "param__weight", "grad__param__weight", "note"} <= set(result.stdout.split())


def test_diff_compares_a_dump(tmp_path):
    result = distobs("diff", DUMP, shutil.copytree(DUMP, tmp_path / "copy"))
    assert result.returncode == 0
    assert "The runs agree: 5 comparisons passed." in result.stdout


def test_the_loader_reads_a_dump():
    source = "from distobs.dumper import dump_loader; print(dump_loader.load('hidden', layer_id=0).tolist())"
    env = os.environ | {"SGLANG_DUMP_LOADER_DIR": str(DUMP)}
    result = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [[3.0, 3.0], [3.0, 3.0]]
