"""A process of the job that is no rank, and the ways to be watched or not."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.jobs import PYTHON, torchrun

LOOKS = """
import sys
loaded = sorted(sys.modules)
import token, json
print(json.dumps([loaded, sys.path, getattr(token, "MINE", None)]))
"""


def distobs(*arguments, **env):
    return subprocess.run(["distobs", *map(str, arguments)], env=os.environ | env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def variables():
    return json.loads(distobs("env", "--json").stdout)


@pytest.mark.parametrize(
    "inherited",
    [
        {},
        {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x", "_DISTOBS_PARENT": "1-1:n:1"},
        {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "DISTOBS_DISABLE": "gc, ALL"},
        {"DISTOBS_PORT": "no port"},
    ],
    ids=["any process", "a rank's helper", "disabled", "a bad setting"],
)
def test_a_process_without_torch_loads_nothing(tmp_path, variables, inherited):
    (tmp_path / "helper.py").write_text(LOOKS)
    (tmp_path / "token.py").write_text("MINE = True")
    command = [sys.executable, str(tmp_path / "helper.py")]
    watched, plain = (
        subprocess.run(command, env=os.environ | inherited | extra, capture_output=True, start_new_session=True)
        for extra in (variables, {})
    )
    assert (watched.stdout, watched.stderr) == (plain.stdout, b"")
    assert json.loads(watched.stdout)[2] is True


def test_a_workers_own_modules_win_and_one_without_distobs_can_import_it(launch, tmp_path):
    (folder := tmp_path / "job").mkdir()
    for name in ("token", "difflib"):
        (folder / f"{name}.py").write_text("MINE = True")
    source = "import sys, token, difflib, distobs; print('mine:', token.MINE, difflib.MINE, distobs.__version__)"
    worker = {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    job = launch(source, ["setsid", "--wait", sys._base_executable, "train.py"], folder=folder, prelude="", **worker)
    assert job.wait() == 0, job.log
    assert "mine: True True 0." in job.log and "(1 rank)" in job.log


def test_after_torch_the_probe_loads_no_module_that_a_script_might_have_of_its_own(launch):
    source = """
        import json, sys, torch
        before = set(sys.modules)
        import distobs
        distobs.start()
        print("new:", json.dumps(sorted(name for name in set(sys.modules) - before if not name.startswith("distobs"))))
    """
    job = launch(source, prelude="", watched=False)
    assert job.wait() == 0, job.log
    assert set(json.loads(job.log.partition("new: ")[2].splitlines()[0])) <= set(sys.builtin_module_names)


BROKEN = {"DISTOBS_PORT": "x", "DISTOBS_KNOBS": "/no/file", "DISTOBS_AGGREGATOR": "a", "DISTOBS_PROT": "1"}


@pytest.mark.parametrize(
    ("flags", "env"), [([], {"DISTOBS_DISABLE": "All,unknown"}), (["--disable", "all", "--linger", "x"], {})]
)
def test_disable_all_runs_the_command_whatever_the_other_settings_say(flags, env):
    start = "import distobs; distobs.start(port='y'); exit(3)"
    done = distobs("run", *flags, "--", sys.executable, "-c", start, **BROKEN, **env)
    assert (done.returncode, done.stderr) == (3, "")


def test_a_disabled_command_inherits_no_ignored_signal():
    done = distobs("run", "--", "sh", "-c", "kill -PIPE $$", DISTOBS_DISABLE="all")
    assert done.returncode == -signal.SIGPIPE


def test_env_is_quoted_for_a_shell_keeps_the_path_and_can_be_repeated():
    odd = "it's $(odd) `too`"
    script = 'eval "$(distobs env)"; eval "$(distobs env --run-id "$1")"; printenv DISTOBS_RUN_ID PYTHONPATH'
    done = subprocess.run(["sh", "-c", script, "sh", odd], env=os.environ | {"PYTHONPATH": odd}, capture_output=True)
    name, path = done.stdout.decode().splitlines()
    assert (name, [os.path.basename(each) for each in path.split(":")]) == (odd, ["_boot", odd])


def test_env_refuses_a_bad_setting():
    done = distobs("env", "--port", "x")
    assert (done.returncode, done.stdout, "DISTOBS_PORT" in done.stderr) == (2, "", True)


@pytest.mark.parametrize("command", [torchrun(1), PYTHON], ids=["torchrun", "python"])
def test_a_job_with_only_the_variables_gets_its_finding_bundle_and_summary(launch, variables, command):
    source = "toy.network()(torch.ones(1, 16)); raise KeyError('label')"
    path = os.pathsep.join([variables["PYTHONPATH"], os.path.dirname(os.path.dirname(__file__))])
    job = launch(source, command, watched=False, **variables | {"PYTHONPATH": path})
    assert job.wait() == 1
    job.logged("Evidence: distobs doctor")
    assert "CRITICAL  Rank 0 raised KeyError" in job.log and "failed after" in job.log
    assert job.cli("doctor", job.folder / "out").returncode == 1
    job.until(lambda: not job.pids(), "the agent's end")
