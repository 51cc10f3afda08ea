"""Real jobs, judged by the scorer; and the recorded evidence of the other faults. See also test_healthy_runs.py."""

import json
import re
import zipfile
from pathlib import Path

import msgspec
import pytest

from distobs.aggregator.incidents import bundle
from distobs.diagnosis import diagnose
from distobs.host import runtime
from faults import score
from support.jobs import PYTHON_PATH

TESTS = Path(__file__).parents[1]
CASES = {path.stem: path for path in TESTS.glob("faults/**/*.py") if score.is_case(path)}
# One of each kind, with the fewest ranks that show it. rank_missing and node_unreachable are in test_nodes.py.
REAL = {
    "killed": 3, "gil_held": 2, "silent_skip": 3, "send_before_recv": 2, "stream_dries_up": 3, "slow_forward": 2,
    "recompiles": 3, "memory_leak": 2, "nan_on_one_rank": 3, "nccl_settings_differ": 3, "no_sync_around_forward": 2,
    "healthy_late_averaging": 2, "storage_slows_for_all": 2, "sends_fewer_tokens": 3, "local_rank_as_rank": 3,
    "nobody_hosts_the_store": 2, "dead_layer_on_all": 3, "shared_memory_runs_out": 2,
    "optimizer_holds_stale_weights": 3, "same_data_everywhere": 3, "loss_explodes": 3,
}  # fmt: skip


@pytest.mark.parametrize("name", REAL)
def test_a_real_job(name, monkeypatch):
    # How soon a finding comes is for `make score` to judge, on a machine that does nothing else.
    monkeypatch.setattr(score, "FAULT_DEADLINE_S", 140)
    case = score.Case(CASES[name])
    sooner = {"DISTOBS_GROWTH_AFTER": "5"} if name == "memory_leak" else {}
    with score.Job(case.anonymous, str(REAL[name]), PYTHONPATH=PYTHON_PATH, **case.settings, **sooner) as job:
        result = (score.score_healthy if case.healthy else score.score_fault)(case, job)
        log, folders = (
            (job.folder / "log").read_text(),
            [folder for folder in runtime.node_folders() if _is_of(folder, job)],
        )
    for folder in folders:
        runtime.sweep(folder)
    assert result.passed and (case.healthy or (result.cause and result.line)), f"{result}\n{log}"
    assert "distobs: warning" not in log


def _is_of(folder, job):
    try:
        return json.loads((folder / runtime.AGENT_STATE).read_text())["port"] == job.port
    except OSError:
        return False


@pytest.mark.parametrize("path", sorted(TESTS.glob("bundles/*.zip")), ids=lambda path: path.stem)
def test_a_recorded_bundle_of_format_version_1(path):
    saved, case = bundle.read(path), score.Case(CASES[path.stem])
    with zipfile.ZipFile(path) as archive:
        case.lines = set(json.loads(archive.read("expected.json"))["lines"])
    findings = msgspec.to_builtins(diagnose(saved.snapshot).findings)
    result = case.judge(findings, 0)
    assert saved.manifest.version == 1
    assert result and result.cause and result.line, findings
    assert all(findings[0][part] for part in ("summary", "evidence", "advice"))
    assert not re.search(r"(?<![\w.])-\d+(\.\d+)? (ms|s|min)\b", json.dumps(findings))


def test_a_bundle_of_growth_that_all_ranks_share_in_their_first_epoch_opens_with_no_finding():
    saved = bundle.read(TESTS / "bundles" / "now_healthy" / "first_epoch_grows.zip")
    assert all(state.memory for state in saved.snapshot.ranks.values())
    assert diagnose(saved.snapshot).findings == []


def test_every_fault_is_run_or_recorded():
    faults = {name for name in CASES if not name.startswith("healthy")}
    assert faults <= {*REAL, *(path.stem for path in TESTS.glob("bundles/*.zip"))}
