"""Jobs that have only PYTHONPATH=/distobs, each as a container's first process. tests/pods has real Pods.

The folder is the image's, with the tests' own Python in it. A PID namespace stands in for the container: when its first
process ends, the kernel kills the agent.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from distobs.host import runtime
from support import jobs
from support.jobs import PATIENT, PYTHON, TESTS, need, torchrun

IMAGE = TESTS.parent / "image"
SHELL = ["sh", "-c", f'"{sys.executable}" train.py; exit $?']
TRAINS = """
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        toy.train_step(model, optimizer, (torch.ones(1, 16), torch.ones(1, 1)))
    reached("trained")
"""
LOOKS = """
import json, os, subprocess, sys
child = subprocess.check_output([sys.executable, "-c", "import sys; print(sys.path)"], text=True)
print(json.dumps([sys.path, child, getattr(sys, "customized", 0)]))
"""


@pytest.fixture
def volume(tmp_path):
    volume = Path(shutil.copytree(IMAGE, tmp_path / "distobs"))
    (volume / "python").symlink_to(sys.prefix)
    (volume / "boot").symlink_to(runtime.BOOT_FOLDER)
    return volume


def with_path(path):
    others = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return others if path is None else others | {"PYTHONPATH": path}


def keep(volume, path):
    subprocess.run([sys.executable, "-I", volume / "bin" / "keep-pythonpath"], env=with_path(path), check=True)


@pytest.mark.parametrize(
    ("images", "pods", "without_us", "wrapper"),
    [
        (None, "{}", None, []),
        ("/srv/lib:src:own:", "{}", "/srv/lib:src:own:", []),
        ("own", "/first:{}/:/last", "/first:own:/last", []),
        ("{}:own", "{}", "own", []),
        ("own", "{}", "own", ["distobs", "run", "--"]),
        ("own", "{}", "own", ["env", "DISTOBS_DISABLE=all"]),
    ],
    ids=["none", "relative and empty", "extended by a script", "with ours in it", "under distobs run", "disabled"],
)
def test_a_process_and_its_children_get_the_images_path_back(volume, tmp_path, images, pods, without_us, wrapper):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("import sys; sys.customized = getattr(sys, 'customized', 0) + 1")
    keep(volume, images and images.format(volume))

    def look(path, *wrapper):
        command = [*wrapper, sys.executable, "-c", LOOKS]
        done = subprocess.run(command, env=with_path(path), cwd=tmp_path, capture_output=True, text=True)
        assert "Error" not in done.stderr
        return json.loads(done.stdout)

    assert look(pods.format(volume), *wrapper) == look(without_us)


@pytest.fixture
def container(launch, volume, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can make a PID namespace")

    def start(source, command, **env):
        keep(volume, jobs.PYTHON_PATH)
        (message := tmp_path / "message").touch()
        prefix = [need("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
        env = PATIENT | {"PYTHONPATH": str(volume), "DISTOBS_TERMINATION_LOG": str(message)} | env
        job = launch(source, command, watched=False, prefix=prefix, **env)
        job.message = message.read_text
        return job

    return start


def first_process(job):
    return int(Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text())


@pytest.mark.parametrize("command", [PYTHON, SHELL, torchrun(1)], ids=["python", "shell", "torchrun"])
def test_a_failure_is_in_the_log_the_message_and_a_bundle(container, command):
    job = container(TRAINS + "    raise KeyError('labels')", command)
    assert job.wait() == 1
    assert job.message().startswith("distobs: run ") and " failed after " in job.message()
    assert "CRITICAL  Rank 0 raised KeyError: 'labels'" in job.message()
    assert job.log.count(job.message()) == 1
    assert list(job.folder.glob("out/*/incident-*.zip")) and not job.warnings()


def test_a_healthy_script_runs_its_handlers_and_then_waits_for_the_last_scrape(container, volume):
    early = "import atexit; atexit.register(lambda: print('handler', flush=True))\n"
    job = container(TRAINS + "    gate()", PYTHON, prelude=early + jobs.PRELUDE, DISTOBS_LINGER="600")
    job.metrics(lambda metrics: metrics.value("steps_total", rank=0) == 3)
    (agent,) = job.agents()
    assert Path(f"/proc/{agent}/cmdline").read_text().startswith(f"{volume}/python/bin/python3")
    job.open_gate()
    job.until(lambda: "Nothing was found" in job.message() and " finished after " in job.message(), "the summary")
    assert "handler" in job.log and job.process.poll() is None
    while job.process.poll() is None and (reply := scrape(job)):
        assert jobs.Metrics(reply.text).value("job_state", state="finished") == 1
    assert job.wait() == 0


def scrape(job):
    try:
        return jobs.http(f"{job.url}/metrics")
    except OSError:
        return None


def test_sigterm_to_torchrun_leaves_the_summary(container):
    job = container(TRAINS + "    gate()", torchrun(1))
    job.metrics(lambda metrics: metrics.value("steps_total", rank=0) == 3)
    os.kill(first_process(job), signal.SIGTERM)
    job.wait()
    assert " was cancelled after " in job.message() and job.message() in job.log


def test_a_shell_that_ignores_sigterm_and_is_killed_leaves_the_standing_finding(container):
    source = TRAINS + "    toy.train_step(model, optimizer, (torch.ones(1, 16), torch.full((1, 1), torch.nan)))\n"
    source += (
        "    while True: toy.train_step(model, optimizer, (torch.ones(1, 16), torch.ones(1, 1))); time.sleep(0.05)"
    )
    job = container(source, SHELL)
    job.until(lambda: "CRITICAL" in job.message(), "the finding")
    for number in (signal.SIGTERM, signal.SIGKILL):
        os.kill(first_process(job), number)
    job.wait()
    assert "a loss of nan in step 4" in job.message() and "distobs did not see the end" in job.message()


def test_a_message_that_the_script_writes_stays(container):
    source = TRAINS + "    gate(); open(os.environ['DISTOBS_TERMINATION_LOG'], 'w').write('mine')"
    job = container(source, PYTHON)
    job.until(job.message, "the summary so far")
    job.finish()
    assert job.message() == "mine" and " finished after " in job.log
