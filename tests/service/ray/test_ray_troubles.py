"""Rarer ways to use Ray, and what can go wrong around it. `make test-ray` runs them."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from distobs.host import runtime
from support.jobs import PYTHON, PYTHON_PATH, need
from support.servers.ray import Ray
from support.servers.ray_jobs import announced, launch, on_node, recorded, submission

HANG = """
        def hang():
            import torch.distributed as dist
            if dist.get_rank() == 1:
                gate("never")
            dist.barrier()
        ray.init(address="auto")
        actors = group(Policy, 29500, [1, 0])
        each(actors, train, 5)
        each(actors, hang)
"""
SOON = {"DISTOBS_STALL_AFTER": "3", "DISTOBS_HANG_AFTER": "4"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Ray(tmp_path_factory.mktemp("ray"), nodes=2) as ray:
        ray.start_cluster(DISTOBS_DIR=None)
        yield ray


def test_concurrent_trials_are_runs_of_their_own_and_no_restarts(cluster, tmp_path):
    source = """
        from ray import tune
        ray.init(address="auto")
        def trial(config):
            reached("running")
            gate("train")
            train(config["steps"], False)
        space = {"steps": tune.grid_search([3, 4])}
        tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(name="sweep", storage_path=FOLDER)).fit()
    """
    job = launch(cluster, tmp_path / "job", source)
    job.reached("running", 2)
    job.open_gate("train")
    assert job.wait() == 0, job.log
    runs = {run["run_id"].partition(".")[2]: (run["steps"], run["attempts"]) for run in recorded(job)}
    assert runs == {"sweep": (3, 1), "sweep_00001": (4, 1)}, job.log
    assert "restart" not in job.log.partition("had 2 groups")[2]


def test_tasks_and_actors_that_get_their_ranks_from_variables_are_named(cluster, tmp_path):
    """As in verl, whose workers are ranks before Ray has made their actors. The driver trains a little too."""
    source = """
        import torch
        train(2, False)
        ray.init(address="auto")
        @ray.remote(resources={"node0": 1})
        class Learner(Member):
            def __init__(self):
                torch.distributed.init_process_group("gloo")
        @ray.remote(max_calls=1)
        def fine_tune():
            train(4, False)
        store = {"MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29510", "WORLD_SIZE": "2"}
        places = [store | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        learners = [Learner.options(runtime_env={"env_vars": place}).remote() for place in places]
        each(learners, train, 3)
        ray.get(fine_tune.remote())
    """
    job = launch(cluster, tmp_path / "job", source)
    assert job.wait() == 0, job.log
    runs = {run["run_id"].partition(".")[2]: (run["steps"], run["world_size"]) for run in recorded(job)}
    assert runs == {"": (2, 1), "Learner": (3, 2), "fine_tune": (4, 1)}, job.log


def test_a_job_that_is_stopped_leaves_its_verdict_in_its_log(cluster, tmp_path):
    variables = [f"DISTOBS_DIR={tmp_path}/runs", "DISTOBS_STALL_AFTER=3"]
    job = launch(cluster, tmp_path / "job", HANG, submission("stopped", *variables))
    job.logged("[Policy] WARNING  Rank 1 ")
    assert on_node(job, "ray", "job", "stop", "stopped").returncode == 0

    def summary():
        return on_node(job, "ray", "job", "logs", "stopped").stdout.partition("distobs: run stopped.Policy ")[2]

    assert re.match(r"was cancelled.*WARNING  Rank 1 ", job.until(summary), re.S), summary()
    assert list(tmp_path.glob("runs/stopped.Policy/incident-*.zip"))


def test_a_hang_is_aborted_over_tls(cluster, tmp_path):
    command = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=distobs"]
    subprocess.run([*command, "-keyout", "key.pem", "-out", "cert.pem"], cwd=tmp_path, check=True, capture_output=True)
    tls = {"DISTOBS_TLS_CERT": f"{tmp_path}/cert.pem", "DISTOBS_TLS_KEY": f"{tmp_path}/key.pem"}
    job = launch(cluster, tmp_path / "job", HANG, DISTOBS_ABORT_AFTER="1", **SOON, **tls)
    assert job.wait() != 0
    assert job.log.count("ending the job") == 1, job.log
    assert re.search(r"distobs: run \S+\.Policy was aborted", job.log), job.log


def test_a_job_whose_hub_is_killed_trains_on_and_is_still_watched(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        reached("connected")
        gate("train")
        actors = group(Policy, 29520, [1, 1])
        each(actors, train, 5)
        gate("end")
    """
    job = launch(cluster, tmp_path / "job", source)
    job.reached("connected")
    job.logged("watching the workers")
    [hub] = [pid for pid in job.pids() if b"\0distobs-hub\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(hub, signal.SIGKILL)
    job.open_gate("train")
    job.logged("the Ray job's driver cannot be reached")
    announced(job, "Policy-[0-9a-f]{6}")
    job.finish()


def test_the_client_and_a_wrapped_submission_are_told_at_once_what_to_do(cluster, tmp_path):
    source = """
        ray.init("ray://10.99.0.1:10001")
        print("answer", ray.get(ray.remote(lambda: 42).remote()))
    """
    job = launch(cluster, tmp_path / "client", source)
    assert job.wait() == 0, job.log
    assert re.search(r"Ray Client .* not watched\. .*ray job submit -- distobs run --.*answer 42", job.log, re.S)
    job = launch(cluster, tmp_path / "wrapped", "", ["distobs", "run", "--", "ray", "job", "submit", "--", "true"])
    assert job.wait() == 0, job.log
    assert job.log.startswith("distobs: warning: a submitted job runs in the cluster")


def test_a_node_without_distobs_trains_all_the_same_and_the_end_says_what_it_needs(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        each(group(Policy, 29530, [1]), train, 5)
        print("cwd is searched:", each([Policy.remote()], lambda: "" in os.environ["PYTHONPATH"].split(":")))
    """
    node = cluster.nodes[1]
    subprocess.run([*node.prefix, "mount", "-t", "tmpfs", "none", runtime.BOOT_FOLDER], check=True)
    try:
        job = launch(cluster, tmp_path / "job", source)
        assert job.wait() == 0, job.log
    finally:
        subprocess.run([*node.prefix, "umount", runtime.BOOT_FOLDER], check=True)
    assert "cwd is searched: [False]" in job.log
    assert re.search(r"was seen to train\.\n  If one did: its node needs distobs in /", job.log), job.log


def test_a_driver_that_fails_is_named_beside_groups_that_have_ended_well(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        actors = group(Policy, 29540, [0])
        each(actors, train, 1)
        raise KeyError("rewards")
    """
    job = launch(cluster, tmp_path / "job", source)
    assert job.wait() == 1
    assert re.search(r"distobs: run \S+\.Policy finished.*\n  The Ray job's driver failed\.\n$", job.log, re.S), job.log


def test_an_actor_that_ray_restarts_is_the_next_attempt_and_one_made_anew_is_not(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        actor = Policy.options(max_restarts=1, max_task_retries=-1).remote()
        each([actor], train, 3, False)
        gate("kill")
        first = each([actor], os.getpid)
        ray.kill(actor, no_restart=False)
        while each([actor], os.getpid) == first:
            time.sleep(0.1)
        each([actor], train, 3, False)
        ray.kill(actor)
        fresh = Policy.remote()
        each([fresh], train, 3, False)
    """
    job = launch(cluster, tmp_path / "job", source, DISTOBS_RUN_ID="again")
    announced(job, "Policy")
    job.open_gate("kill")
    assert job.wait() == 0, job.log
    assert {run["run_id"]: run["attempts"] for run in recorded(job)} == {"again.Policy": 2, "again.Policy-2": 1}


@pytest.mark.parametrize("v2", ["0", "1"])
def test_a_trainer_that_fails_in_its_first_line_is_one_run(cluster, tmp_path, v2):
    source = """
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        ray.init(address="auto", runtime_env={"env_vars": {"RAY_TRAIN_V2_ENABLED": os.environ["RAY_TRAIN_V2_ENABLED"]}})
        run = RunConfig(name="typo", storage_path=FOLDER, failure_config=FailureConfig(max_failures=2))
        TorchTrainer(lambda: modle, run_config=run, scaling_config=ScalingConfig(num_workers=1)).fit()
    """
    job = launch(cluster, tmp_path / "job", source, RAY_TRAIN_V2_ENABLED=v2, DISTOBS_RUN_ID="quick")
    assert job.wait() == 1
    assert re.search(r"distobs: run quick\.typo failed after .* \(1 rank, 2 restarts\)", job.log), job.log
    assert [(run["run_id"], run["attempts"]) for run in recorded(job)] == [("quick.typo", 3)]


def test_ctrl_c_on_a_local_ray_leaves_a_summary(tmp_path):
    source = """
        ray.init(include_dashboard=False)
        actors = group(Policy, 29500, [0, 0])
        each(actors, train, 1)
        reached("trained")
        each(actors, train, 10**9)
    """
    with Ray(tmp_path) as ray:
        job = launch(ray, tmp_path / "job", source, DISTOBS_RUN_ID="local")
        job.reached("trained")
        announced(job, "Policy")
        os.killpg(job.process.pid, signal.SIGINT)
        job.logged("distobs: run local.Policy was cancelled")  # `job.wait` would wait only for nsenter
    assert "driver failed" not in job.log


def test_with_the_variables_in_the_script_a_retry_is_the_next_attempt(cluster, tmp_path):
    printed = subprocess.check_output(["distobs", "env", "--json"], env=os.environ | {"PYTHONPATH": PYTHON_PATH})
    variables = json.loads(printed) | {"DISTOBS_DIR": f"{tmp_path}/job/out", "DISTOBS_RUN_ID": "inside"}
    source = f"""
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        ray.init(address="auto", runtime_env={{"env_vars": {variables}}})
        def loop():
            train(3)
            if not os.path.exists(f"{{FOLDER}}/fail.gate"):
                reached("first")
                gate("fail")
                raise ValueError("bad batch")
            gate("end")
        run = RunConfig(name="fit", storage_path=FOLDER, failure_config=FailureConfig(max_failures=1))
        TorchTrainer(loop, run_config=run, scaling_config=ScalingConfig(num_workers=1)).fit()
    """
    job = launch(cluster, tmp_path / "job", source, PYTHON)
    job.reached("first")
    [first] = job.until(lambda: recorded(job))
    assert re.fullmatch(r"inside\.fit-[0-9a-f]{6}", first["run_id"])
    job.open_gate("fail")
    job.until(lambda: [run["attempts"] for run in recorded(job)] == [2], "the second attempt")
    job.finish()
    job.until(lambda: [(run["state"], run["finding"]) for run in recorded(job)] == [("finished", "rank_died")])


def test_actors_that_call_start_before_they_join_are_one_run(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        @ray.remote(resources={"node0": 1})
        class Learner(Member):
            def __init__(self):
                import distobs
                distobs.start(dir=f"{FOLDER}/out")
        actors = [Learner.remote(), Learner.remote()]
        gate("join")
        ray.get([actor.join.remote(rank, 2, "10.99.0.1:29550") for rank, actor in enumerate(actors)])
        each(actors, train, 5)
        gate("end")
    """
    job = launch(cluster, tmp_path / "job", source, PYTHON)
    job.until(lambda: len(recorded(job)) == 2, "a run for each")
    job.open_gate("join")
    job.until(lambda: [(run["world_size"], run["steps"]) for run in recorded(job)] == [(2, 5)], "one run")
    job.finish()
    job.until(lambda: [run["state"] for run in recorded(job)] == ["finished"], "its end")
