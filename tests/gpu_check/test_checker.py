"""The checker itself must be able to fail. The cases run in `make gpu-check`."""

import json
import socket
import sys
import threading
import time
import zipfile
from dataclasses import replace

import psutil
import pytest

from distobs.model.snapshot import Frame, RankDetail, RankState, Snapshot, Stacks, Thread
from gpu_check import check, fixtures, judges
from gpu_check.job import Job, WrongResultError
from gpu_check.machine import SCRIPTS, Machine
from gpu_check.plan import Case, plan
from gpu_check.report import FAILED, NOT_RUN, PASSED, Report
from gpu_check.trial import Trial

SIMULATED = Machine(
    sys.executable, {"PYTHONPATH": ""}, "3.12.3", "2.14.1+cpu", None, None, False, has_transformers=True
)
REAL = replace(SIMULATED, torch="2.14.1+cu130", gpu="Some GPU", nccl=[2, 29, 7], has_nccl2=True)
FAULTS = SCRIPTS / "faults.py"
MARKED_LINE = next(n for n, text in enumerate(FAULTS.read_text().splitlines(), 1) if text.endswith("  # here"))
FINDING = {
    "kind": "rank_stuck",
    "cause": "blocked",
    "severity": "critical",
    "ranks": [1],
    "summary": "Rank 1 is asleep.",
    "evidence": [],
    "where": [{"file": str(FAULTS), "line": MARKED_LINE}],
}
VERDICT = judges.Verdict("rank_stuck", "blocked", says="asleep", names_line=True, after_deaths=True)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "deadlock"},
        {"cause": "device"},
        {"severity": "warning"},
        {"summary": "Rank 1 is busy."},
        {"where": [{"file": str(FAULTS), "line": MARKED_LINE + 1}]},
    ],
)
def test_a_verdict_must_be_right_in_each_part(change):
    assert VERDICT.flaw([FINDING]) is None
    assert VERDICT.flaw([FINDING | change])


def test_a_verdict_is_one_finding_that_blames_nobody_else():
    assert VERDICT.flaw([])
    assert VERDICT.flaw([FINDING, FINDING])
    with pytest.raises(WrongResultError, match="innocent"):
        VERDICT.flaw([FINDING, FINDING | {"ranks": [0, 1]}])


def test_a_victim_must_be_where_the_case_says_with_its_heartbeat_going():
    def judge(wait, gil_age=0.3, steps=10):
        stacks = Stacks([Thread("main", (Frame("faults.py", 1, "in_item"),), "training")], gil_age=gil_age)
        ranks = {0: RankState(0, steps=steps), 1: RankState(1, steps=9)}
        return judges.check_victim(Snapshot("run", 2, ranks=ranks, details={0: RankDetail(stacks=stacks)}), 0, wait)

    assert judge("in_item")
    assert judge("in_a_full_queue", steps=50)
    with pytest.raises(WrongResultError, match="heartbeat"):
        judge("in_item", gil_age=5)
    for wait in ("in_synchronize", "in_a_full_queue"):
        with pytest.raises(WrongResultError, match="is not in"):
            judge(wait)


def test_a_real_gpu_runs_every_case_and_each_has_its_script():
    assert [case.name for case in plan(REAL) if case.skipped] == []
    assert [case.name for case in plan(SIMULATED)] == [case.name for case in plan(REAL)]
    for case in plan(REAL):
        module, function = case.function.split(".")
        assert f"\ndef {function}(" in (SCRIPTS / f"{module}.py").read_text()


def test_a_case_that_hangs_or_raises_costs_no_other_and_leaves_no_process(tmp_path):
    program = tmp_path / "python"
    program.write_text("#!/bin/sh\nsetsid sleep 600 &\necho $! > draft\nmv draft child.0.told\nwait\n")
    program.chmod(0o755)
    machine = replace(SIMULATED, executable=str(program))
    children = []

    def hang(trial):
        with Job(trial, watched=False) as job:
            while not job.told("child"):
                time.sleep(0.01)
            children.append(psutil.Process(job.told("child")[0]))
            job.wait_for_success()

    cases = [
        Case("hangs", "", hang, seconds=0.5),
        Case("raises", "", lambda _: 1 / 0),
        Case("skipped", "", hang, skipped="no way"),
        Case("fine", "", lambda _: "good", alone=True),
    ]
    report = Report(tmp_path / "out", machine, cases)
    check.run_all([Trial(case, machine, tmp_path) for case in cases], report, 1, time.monotonic() + 600)
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
    assert [row["result"] for row in rows] == [FAILED, FAILED, NOT_RUN, PASSED]
    assert "out of time" in rows[0]["note"]
    assert report.has_failed
    assert "SIMULATED" in (tmp_path / "out" / "table.txt").read_text()
    assert "raises/checker.txt" in zipfile.ZipFile(tmp_path / "out" / "cases.zip").namelist()
    assert not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE


def test_a_case_for_which_no_time_is_left_fails(tmp_path):
    row = Trial(Case("late", "", lambda _: "good"), SIMULATED, tmp_path).run(time.monotonic())
    assert (row.result, row.note) == (FAILED, "never begun: no time left")


def test_the_reports_of_a_simulated_ras_are_saved(tmp_path):
    def serve():
        for _ in range(2):
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                report = b"Communicators... (0.00s)\n"
                for line in iter(lines.readline, b"VERBOSE STATUS\n"):
                    connection.sendall(b"SERVER PROTOCOL 2\n" if line.startswith(b"CLIENT") else b"OK\n")
                    report = b'{"communicators": []}\n' if b"json" in line else report
                connection.sendall(report)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        fixtures.save_ras(listener.getsockname()[1], tmp_path)
        server.join()
    assert (tmp_path / "ras-text.txt").read_text().endswith("Communicators... (0.00s)\n")
    assert (tmp_path / "ras-json.txt").read_text().endswith('OK\n{"communicators": []}\n')
