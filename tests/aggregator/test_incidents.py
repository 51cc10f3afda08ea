"""What happens around a finding: messages, metrics, bundles, the webhook and --abort-after."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from distobs.aggregator.incidents import bundle, saving
from distobs.cli.main import main
from distobs.runs.store import run_folder
from support.jobs import torchrun

SAMPLE = Path(__file__).parents[1] / "bundles" / "uneven_inputs.zip"
SCRIPT = """
    rank = toy.join()
    model, optimizer = toy.ddp()
    for step, batch in enumerate(toy.batches(20)):
        if step == 10:
            reached("halfway")
            if rank == 1:
                gate("go")
        toy.train_step(model, optimizer, batch)
    dist.barrier()
"""


@pytest.fixture
def webhook():
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(posts) == 1 else 204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posts
        server.shutdown()


def test_a_finding_is_told_everywhere_once_and_again_when_it_clears(launch, webhook):
    url, posts = webhook
    command = [*torchrun(2), "--hub-token", "flag-secret"]
    script = "    print('signed in with', os.environ['HF_TOKEN'], file=sys.stderr)" + SCRIPT
    job = launch(
        script.replace("    dist.barrier()", "    gate()"), command, DISTOBS_WEBHOOK=url, HF_TOKEN="variable-secret"
    )
    job.reached("halfway", 2)
    job.until(lambda: job.finding("rank_stuck")["step"] == 11)
    metrics = job.metrics(lambda metrics: metrics.value("lost_seconds_total", cause="blocked"))
    assert metrics.value("finding", kind="rank_stuck", cause="blocked", severity="warning", rank=1) == 1
    assert metrics.value("lost_seconds_total", cause="blocked") > 1

    doctor = job.cli("doctor", "--json", "--save")
    assert (doctor.returncode, json.loads(doctor.stdout)["findings"][0]["ranks"]) == (1, [1])
    (saved,) = job.folder.glob("out/*/incident-001.zip")
    with zipfile.ZipFile(saved) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert {"findings.json", "stacks.txt", "environment.json", "flight_recorder/rank_0.json"} <= files.keys()
    assert json.loads(files["environment.json"])["1"]["variables"]["HF_TOKEN"] == "***"
    assert files["stderr.txt"].startswith("=== ranks 0-1: /") and "signed in with ***" in files["stderr.txt"]
    assert not [name for name, text in files.items() if "-secret" in text or url in text]
    assert json.loads(files["snapshot.json"])["details"]["1"]["events"]

    job.open_gate("go")
    job.logged("distobs: cleared")
    assert not job.metrics().find("finding", kind="rank_stuck")
    job.until(lambda: posts[-1]["event"] == "cleared")
    job.finish()
    assert job.log.count("distobs: WARNING  Rank 1 is asleep or blocked on a lock in step 11") == 1
    assert [post["event"] for post in posts if post["finding"]["step"] == 11][-2:] == ["found", "cleared"]
    assert posts[0] == posts[1]  # the first was refused, and sent again
    assert "WARNING (earlier)  Rank 1" in job.log


def test_abort_after_ends_a_critical_job_once_its_evidence_is_saved(launch):
    job = launch(SCRIPT, torchrun(2), DISTOBS_ABORT_AFTER="1")
    os.kill(job.reached("halfway", 2)[1]["pid"], signal.SIGSTOP)
    assert job.wait() != 0
    assert job.log.index("Evidence saved") < job.log.index("ending the job") < job.log.index("was aborted")
    assert "is stopped" in job.cli("doctor", job.folder / "out").stdout
    job.until(lambda: not job.pids())


@pytest.mark.quick
def test_a_wait_becomes_critical_after_hang_after_and_stays_in_the_summary_after_ctrl_c(launch):
    job = launch(SCRIPT, torchrun(2), DISTOBS_HANG_AFTER="4", DISTOBS_STALL_AFTER="2")
    job.logged("CRITICAL  Rank 1 is asleep or blocked on a lock in step 11")
    os.killpg(job.process.pid, signal.SIGINT)
    job.wait()
    summary = job.log[job.log.index("was cancelled after") :]
    assert "10 steps" in summary
    assert "CRITICAL  Rank 1 is asleep" in summary


def test_control_characters_in_an_exception_do_not_reach_the_terminal(launch):
    job = launch(
        "toy.network()(torch.ones(1, 16)); sys.stderr = None; raise ValueError('\\x1b[2J\\udcff password=hunter22')"
    )
    assert job.wait() == 1
    for text in (job.log, job.cli("doctor", job.folder / "out").stdout):
        assert "ValueError: \\x1b[2J? password=***" in text


def test_a_bundle_opens_without_torch():
    program = "import sys; sys.modules['torch'] = None; from distobs.cli.main import main; main()"
    doctor = subprocess.run([sys.executable, "-c", program, "doctor", SAMPLE], capture_output=True, text=True)
    assert (doctor.returncode, doctor.stderr) == (1, "")
    assert "Rank 2 ran out of data after 39 batches" in doctor.stdout


def changed(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("manifest", "snapshot"):
            if (content := members.get(name, sample.read(f"{name}.json"))) is not None:
                archive.writestr(f"{name}.json", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: SAMPLE.read_bytes()[:-200], "cut short"),
        (lambda: b"", "cut short"),
        (lambda: b"step 1 loss 0.5\n", "not an incident bundle"),
        (lambda: changed(manifest=None), "not an incident bundle"),
        (lambda: changed(manifest='{"format": "other", "version": 1}'), "not an incident bundle"),
        (lambda: changed(manifest='{"format": "distobs-incident", "version": 2}'), "version 2"),
        (lambda: changed(snapshot=None), "no snapshot.json"),
        (lambda: changed(snapshot='{"run_id": 5}'), "damaged"),
        (lambda: changed(snapshot='{"run_id": "a", "world_size": 99999999999}'), "damaged"),
        (lambda: changed(snapshot=" " * (3 << 20)), "limit of 2 MiB"),
        (lambda: bytes(2 << 20), "larger than 1 MiB"),
    ],
)
def test_a_bad_bundle_gets_a_clear_message(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(bundle, "MAX_SNAPSHOT_BYTES", 2 << 20)
    (path := tmp_path / "incident-001.zip").write_bytes(content())
    for target in (path, tmp_path):
        result = CliRunner().invoke(main, ["doctor", str(target)])
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr


def test_doctor_says_when_there_is_nothing_to_read(tmp_path):
    for target, message in ((tmp_path, "no incident bundle under"), (tmp_path / "gone.zip", "is no file")):
        result = CliRunner().invoke(main, ["doctor", str(target)])
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_count_and_size_kept_are_bounded_and_other_files_are_left_alone(tmp_path, monkeypatch):
    def save(run, age):
        path = saving.save(bytes(100), tmp_path / run, keep=3)
        os.utime(path, (age, age))

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes.txt").touch()
    for age in range(5):
        save("old", age)
    assert sorted(path.name for path in tmp_path.glob("old/*")) == [
        *(f"incident-00{n}.zip" for n in (3, 4, 5)),
        "notes.txt",
    ]
    monkeypatch.setattr(saving, "MAX_KEPT_BYTES", 250)
    save("new", 10)
    assert [str(path.relative_to(tmp_path)) for path in saving.newest_first(tmp_path, depth=1)] == [
        "new/incident-001.zip",
        "old/incident-005.zip",
    ]
    assert (tmp_path / "old" / "notes.txt").exists()


@given(st.sampled_from(["..", ".", "../x", "/etc", "-rf"]) | st.text(min_size=1, max_size=128))
def test_any_run_id_stays_inside_the_folder(run_id):
    folder = run_folder("/state", run_id)
    assert folder.parent == Path("/state")
    assert folder.name[0] not in ".-"
