"""Every healthy case, as it was recorded from start to end, through the watch loop."""

import lzma
import re
from pathlib import Path

import pytest

from faults import score
from support.replay import HEALTHY_RUNS, Replay, recorded_rounds

CASES = {path.stem: score.Case(path) for path in Path(__file__).parents[1].glob("faults/**/healthy_*.py")}


def replay(name, folder, **variables):
    with Replay(folder, **({"DISTOBS_ABORT_AFTER": "0"} | CASES[name].settings | variables)) as run:
        run.play(recorded_rounds(name))
    return run


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_healthy_run_raises_no_alarm_and_is_not_aborted(name, tmp_path):
    run, allowed = replay(name, tmp_path), score.SEVERITY[CASES[name].expect["at_most"]]
    assert [finding.summary for finding in run.findings if score.SEVERITY[finding.severity] > allowed] == []
    assert (run.aborted_for, run.warnings, run.job.verdict.state) == (None, [], "finished")
    assert "healthy" in run.statuses


def test_every_healthy_case_has_a_recording_and_every_recording_a_case():
    assert {path.name.partition(".")[0] for path in HEALTHY_RUNS.iterdir()} == CASES.keys()


def test_recordings_name_no_machine():
    for path in HEALTHY_RUNS.iterdir():
        text = lzma.decompress(path.read_bytes()).decode()
        assert set(re.findall(r'"host":"([^"]*)"', text)) == {"node-0"}, path
        assert set(re.findall(r'"(/\w+)/', text)) <= {"/src", "/usr"}, path


@pytest.mark.parametrize(
    ("name", "lowered", "kind"),
    [
        ("healthy_slow_steps", {"DISTOBS_STALL_AFTER": "2"}, "rank_stuck"),
        ("healthy_one_rank_caches", {"DISTOBS_GROWTH_AFTER": "5"}, "memory_growth"),
    ],
)
def test_a_lowered_threshold_raises_an_alarm_in_the_replay(name, lowered, kind, tmp_path):
    assert kind in {finding.kind for finding in replay(name, tmp_path, **lowered).findings}


def test_a_checkpoint_that_outlasts_hang_after_is_aborted_in_the_replay(tmp_path):
    run = replay("healthy_slow_checkpoint", tmp_path, DISTOBS_HANG_AFTER="8")
    assert (run.aborted_for.kind, run.aborted_for.ranks) == ("rank_stuck", [0])
