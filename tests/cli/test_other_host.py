"""Commands on a host that shares only DISTOBS_DIR with the job, as a cluster's login host does."""

import json
import os
import subprocess

import pytest
from msgspec.structs import replace

from distobs.cli import live_jobs
from distobs.runs import address
from support import ordeals
from support.jobs import PATIENT, PYTHON
from support.servers.hosts import Network
from support.unprivileged import NOBODY

HANGS = """
    toy.join()
    model, optimizer = toy.ddp()
    for step, batch in enumerate(toy.batches()):
        if step == 5 and dist.get_rank() == 1:
            gate("end")
        toy.train_step(model, optimizer, batch)
"""
LEFT = address.RunAddress(run_id="9", host="node0", urls=["http://node0:26000"], read_token="r", trust=(None, None))


def on_login_host(network, job, *arguments, **env):
    command = [*network.hosts[-1].prefix, "distobs", *arguments]
    return subprocess.run(command, env=job.env | env, capture_output=True, text=True)


def test_a_hang_is_seen_live_then_out_of_reach_and_after_the_job_is_killed(tmp_path):
    with Network(tmp_path, count=3) as network:
        first, second = ordeals.start(network, source=HANGS, DISTOBS_RUN_ID="9", DISTOBS_HANG_AFTER="8")
        first.logged("Evidence saved")

        def ask(*arguments):
            return on_login_host(network, first, *arguments)

        for command in ("doctor", "top", "stacks"):
            result = ask(command, "9")
            assert (result.returncode, result.stderr) == (1, "")
            assert result.stdout.startswith("Run 9, 2 ranks, running, at http://node0:26000")
            assert "in gate" in result.stdout
        assert "at http://node0:26000" in ask("doctor").stdout
        assert json.loads(ask("report", "9", "--json").stdout)["findings"][0]["ranks"] == [1]
        assert "needs its control token" in ask("knob", "set", "a/b:c", "1", "9").stderr

        left = tmp_path / "out" / "9" / address.FILE_NAME
        assert left.stat().st_mode & 0o777 == 0o600
        [control_token] = first.host.path("/dev/shm").glob("distobs-*/token")
        assert control_token.read_text() not in left.read_text()

        first.kill()
        second.kill()
        for command in ("doctor", "top", "stacks"):
            result = ask(command, "9")
            assert (result.returncode, result.stderr) == (1, "")
            assert "incident-001.zip" in result.stdout.replace("\n", "").replace(" ", "")
            assert "in gate" in result.stdout
            assert "does not answer from here" in " ".join(result.stdout.split())

        # Another job takes the port that the address still leads to, and lets anyone in.
        settings = PATIENT | {"DISTOBS_RUN_ID": "10", "DISTOBS_AUTH": "none"}
        other = network.launch(0, "nn.Linear(1, 1)(torch.ones(1)); gate('other')", PYTHON, **settings)
        other.until((tmp_path / "out" / "10" / address.FILE_NAME).exists)
        assert json.loads(ask("doctor", "9", "--json").stdout)["run_id"] == "9"

        other.open_gate("other")
        assert other.wait() == 0
        assert [path.name for path in (tmp_path / "out" / "10").iterdir()] == ["run.json"]
        assert [ask(command, "10").returncode for command in ("doctor", "top", "report", "stacks")] == [0, 0, 0, 2]
        assert "run 10 (finished) has saved no stacks" in ask("stacks", "10").stderr
        assert f"no recorded run under {tmp_path / 'out'}" in ask("top", "11").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_address_is_not_followed(tmp_path):
    address.write(LEFT, tmp_path)
    assert address.read(tmp_path) == LEFT
    os.chown(tmp_path / address.FILE_NAME, NOBODY, NOBODY)
    assert address.read(tmp_path) is None


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"run_id": 9}', b"\xff" * 99, b"[" * 16000])
def test_a_damaged_address_counts_as_none(tmp_path, content):
    (tmp_path / address.FILE_NAME).write_bytes(content)
    assert address.read(tmp_path) is None


def test_an_attempt_that_ends_late_leaves_the_next_ones_address(tmp_path):
    later = replace(LEFT, read_token="another")
    address.write(later, tmp_path)
    address.remove(LEFT, tmp_path)
    assert address.read(tmp_path) == later


def test_another_hosts_loopback_is_never_asked_here(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(live_jobs.LiveJob, "read_whole", lambda job, *_: asked.append(job.url) or {"run_id": "9"})
    address.write(replace(LEFT, urls=["http://127.0.0.1:26000", "http://[::1]:26000"]), tmp_path)
    assert (live_jobs.job_elsewhere(tmp_path), asked) == (None, [])


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({}, "http://node0:26000"),
        ({"KUBERNETES_SERVICE_HOST": "10.99.0.254"}, "http://10.99.0.1:26000"),
        ({"DISTOBS_PUBLIC_URL": "https://pages.example/train/"}, "https://pages.example/train"),
    ],
)
def test_links_lead_to_an_address_that_others_can_reach_and_restarts_count_on(tmp_path, variables, url):
    with Network(tmp_path, count=1) as network:
        source = "nn.Linear(1, 1)(torch.ones(1)); gate('end')"
        job = network.launch(0, source, PYTHON, DISTOBS_ATTEMPT="2", **PATIENT | variables)
        metrics = job.metrics(lambda metrics: metrics.find("job_info"))
        assert (metrics.by("url", "job_info"), metrics.value("restarts_total")) == ({url: 1}, 2)
        job.finish()
        assert f"watching 1 rank at {url}\n" in job.log
        assert "(1 rank, 2 restarts)" in job.log
