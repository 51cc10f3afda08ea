"""Jobs on real Ray, started with the commands of docs/ray.md."""

import json
import os
import re
import subprocess

import pytest

from support.jobs import PATIENT, PYTHON_PATH, Metrics
from support.servers.ray import Ray
from support.servers.ray_jobs import NODES_OWN, announced, documented, fetch, launch, on_node, recorded, submission


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes that were started with nothing of distobs."""
    with Ray(tmp_path_factory.mktemp("ray"), nodes=2) as ray:
        ray.start_cluster(DISTOBS_DIR=None)
        yield ray


def test_the_groups_of_a_local_ray_are_named_linked_listed_and_summed_up_together(tmp_path):
    source = """
        ray.init(include_dashboard=False)
        policy = group(Policy, 29500, [0, 0])
        critic = group(Critic, 29501, [0])
        each(policy, train, 5)
        each(critic, train, 7)
        reached("trained")
        gate("end")
    """
    with Ray(tmp_path) as ray:
        job = launch(ray, tmp_path / "job", source, DISTOBS_RUN_ID="ppo")
        job.reached("trained")
        [policy] = announced(job, "Policy")
        [critic] = announced(job, "Critic")
        assert {policy, critic} == {"http://node0:26000", "http://node0:26001"}
        job.until(lambda: f'<a href="{critic}/">Critic</a>' in fetch(ray, policy, "/"))
        job.until(lambda: f'<a href="{policy}/">Policy</a>' in fetch(ray, critic, "/stacks"))
        job.until(lambda: len(recorded(job)) == 2)
        choice = on_node(job, "distobs", "doctor", "ppo").stderr
        assert re.search(r"Ray job ppo has 2 groups.*\n  ppo.Critic  1 rank .*\n  ppo.Policy  2 ranks ", choice), choice
        assert "ppo.Critic" in on_node(job, *documented("distobs doctor")).stdout
        job.finish()
        assert {run["run_id"]: run["steps"] for run in recorded(job)} == {"ppo.Policy": 5, "ppo.Critic": 7}
        assert "ppo.Policy" in on_node(job, *documented("distobs runs")).stdout
    summary = job.log.partition("distobs: Ray job ppo had 2 groups\n")[2]
    assert sorted(re.findall(r"^  run (\S+) finished .*\((.*)\)", summary, re.M)) == [
        ("ppo.Critic", "1 rank"),
        ("ppo.Policy", "2 ranks"),
    ], job.log
    assert not job.warnings()


def test_a_driver_on_a_cluster_that_is_up_hears_each_finding_once_and_keeps_its_runtime_env(cluster, tmp_path):
    (tmp_path / "helpers.py").write_text("ANSWER = 42")
    source = f"""
        ray.init(address="auto", runtime_env={{"env_vars": {{"PYTHONPATH": "{tmp_path}:{PYTHON_PATH}", "OWN": "kept"}}}})
        def own():
            import helpers
            return helpers.ANSWER, os.environ["OWN"]
        def hang():
            import torch.distributed as dist
            if dist.get_rank() == 1:
                gate("go on")
            dist.barrier()
        first = group(Critic, 29500, [0, 1])
        assert each(first, own) == [(42, "kept")] * 2
        each(first, train, 5)
        second = group(Critic, 29501, [1, 0])
        each(second, train, 6)
        each(second, hang)
        alone = Policy.remote()
        each([alone], train, 3, False)
    """
    job = launch(
        cluster, tmp_path / "job", source, DISTOBS_DIR=NODES_OWN, DISTOBS_STALL_AFTER="3", DISTOBS_HANG_AFTER="4"
    )
    job.logged("distobs: [Critic-2] CRITICAL")
    [name] = re.findall(r"distobs: watching the workers of Ray job (\S+)\. Their nodes need distobs in /", job.log)
    job.until(lambda: "in hang" in on_node(job, "distobs", "stacks", f"{name}.Critic-2").stdout, "the live stacks")
    job.open_gate("go on")
    assert job.wait() == 0, job.log
    assert len(re.findall(r"distobs: \[Critic-2\] CRITICAL +Rank 1 ", job.log)) == 1, job.log
    assert "pid=" not in "".join(line for line in job.log.splitlines() if "distobs:" in line)
    summary = job.log.partition(f"distobs: Ray job {name} had 3 groups\n")[2]
    assert re.findall(r"^  run \S+\.(\S+) finished", summary, re.M) == ["Critic-2", "Critic", "Policy"], job.log
    assert "    The evidence is on node1.\n" in summary
    # The second group's aggregator was on the other node, and had a folder of its own.
    ours = {run["run_id"]: run["steps"] for run in recorded(job) if run["ray_job"] == name}
    assert ours == {f"{name}.Critic": 5, f"{name}.Critic-2": 6, f"{name}.Policy": 3}
    assert not job.warnings()


def test_workers_that_run_a_model_before_they_join_a_group_leave_one_run(cluster, tmp_path):
    source = """
        ray.init(address="auto")
        actors = [Policy.options(resources={f"node{node}": 1}).remote() for node in (0, 1)]
        each(actors, train, 2, False)
        gate("join")
        ray.get([actor.join.remote(rank, 2, "10.99.0.1:29503") for rank, actor in enumerate(actors)])
        each(actors, train, 5)
        gate("end")
    """
    job = launch(cluster, tmp_path / "job", source)
    job.until(lambda: len(recorded(job)) == 2, "a run for each")
    job.open_gate("join")
    job.until(lambda: [run["world_size"] for run in recorded(job)] == [2], "one run")
    [run] = recorded(job)
    url = announced(job, run["run_id"].partition(".")[2])[0]
    job.until(lambda: len(Metrics(fetch(cluster, url, "/metrics")).per_rank("steps_total")) == 2, "both ranks")
    job.finish()
    assert re.findall(r"run (\S+) finished .*\((.*)\)", job.log) == [(run["run_id"], "2 ranks")], job.log
    assert [each["state"] for each in recorded(job)] == ["finished"] and not job.warnings()


@pytest.mark.parametrize(("then", "state"), [("pass", "finished"), ("raise", "failed")])
def test_an_exception_of_the_last_call_fails_the_run_only_if_it_fails_the_driver(cluster, tmp_path, then, state):
    source = f"""
        ray.init(address="auto")
        actors = group(Policy, 29502, [0, 1])
        each(actors, train, 5)
        gate("upload")
        try:
            each(actors[1:], lambda: {{}}["bucket"])
        except KeyError:
            {then}
    """
    piped = ["distobs", "run", "--", "sh", "-c", "python train.py | cat"]  # whose status is 0 either way
    job = launch(cluster, tmp_path / "job", source, piped)
    announced(job, "Policy")
    job.open_gate("upload")
    assert job.wait() == 0, job.log
    assert re.findall(r"distobs: run \S+\.Policy (\w+) after", job.log) == [state], job.log
    assert ("CRITICAL  Rank 1 raised KeyError" in job.log) == (state == "failed"), job.log
    assert [run["state"] for run in recorded(job)] == [state]
    assert bool(list(job.folder.glob("out/*/incident-*.zip"))) == (state == "failed")


TRAINER = """
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        def loop(config):
            import ray.train
            train(5)
            if config["fails"] and not os.path.exists(f"{FOLDER}/fail.gate"):
                reached("first", host=socket.gethostname())
                gate("fail")
                raise ValueError("bad batch")
            if config["fails"]:
                reached("second", host=socket.gethostname())
                gate("end")

        def fit(name, fails, workers):
            run = RunConfig(name=name, storage_path=FOLDER, failure_config=FailureConfig(max_failures=1))
            scaling = ScalingConfig(num_workers=workers, placement_strategy="STRICT_PACK")
            TorchTrainer(loop, train_loop_config={"fails": fails}, run_config=run, scaling_config=scaling).fit()
"""


def test_a_retry_on_another_node_is_the_next_attempt_and_another_trainer_is_not(cluster, tmp_path):
    source = f"""{TRAINER}
        import threading
        ray.init(runtime_env={{"env_vars": {{"OWN": "kept"}}}})

        def occupy(node):
            return Policy.options(num_cpus=4, resources={{node: 1}}).remote()

        def move(blocker):
            gate("move")
            waiting = occupy("node0")
            ray.kill(blocker)
            reached("moved")
            gate("end")
            ray.kill(waiting)

        blocker = occupy("node1")
        each([blocker], int)
        threading.Thread(target=move, args=[blocker], daemon=True).start()
        fit("tuning", True, 2)
        fit("tuning", False, 1)
    """
    job = launch(
        cluster, tmp_path / "job", source, submission("retried", f"DISTOBS_DIR={NODES_OWN}"), DISTOBS_DIR=NODES_OWN
    )
    assert {each["host"] for each in job.reached("first", 2)} == {"node0"}
    announced(job, "tuning")
    job.open_gate("move")
    job.reached("moved")
    job.open_gate("fail")
    assert {each["host"] for each in job.reached("second", 2)} == {"node1"}
    url = job.until(lambda: announced(job, "tuning")[1:])[0]
    job.until(lambda: Metrics(fetch(cluster, url, "/metrics")).value("restarts_total", run_id="retried.tuning") == 1)
    job.finish()
    logs = on_node(job, *documented("ray job logs")[:-1], "retried").stdout
    assert re.search(r"run retried\.tuning finished after .* \(2 ranks, 1 restart\)", logs), logs
    assert re.search(r"run retried\.tuning-2 finished after .* \(1 rank\)", logs), logs
    assert re.search(r"CRITICAL \(earlier\) .*ValueError", logs), logs
    attempts = {run["run_id"]: run["attempts"] for run in recorded(job) if run["ray_job"] == "retried"}
    assert attempts == {"retried.tuning": 2, "retried.tuning-2": 1}
    assert not job.warnings()


def test_a_retry_of_train_v1_is_the_next_attempt(cluster, tmp_path):
    source = f"""{TRAINER}
        ray.init(address="auto", runtime_env={{"env_vars": {{"RAY_TRAIN_V2_ENABLED": "0"}}}})
        fit("older", True, 1)
    """
    job = launch(cluster, tmp_path / "job", source, RAY_TRAIN_V2_ENABLED="0", DISTOBS_RUN_ID="v1")
    job.reached("first")
    announced(job, "older")
    job.open_gate("fail")
    job.reached("second")
    job.until(lambda: announced(job, "older")[1:])
    job.finish()
    assert re.search(r"distobs: run v1\.older finished after .* \(1 rank, 1 restart\)", job.log), job.log
    assert [(run["run_id"], run["attempts"]) for run in recorded(job)] == [("v1.older", 2)]


def test_a_cluster_that_was_started_with_the_variables_watches_each_job_apart(tmp_path):
    source = """
        ray.init()
        actors = group(Policy, 29500 + int(sys.argv[1]), [0])
        each(actors, train, int(sys.argv[1]))
        reached("trained")
        gate("end")
    """
    printed = subprocess.run(
        documented("distobs env"),
        env={"PATH": os.environ["PATH"], "PYTHONPATH": PYTHON_PATH},
        capture_output=True,
        check=True,
    )
    with Ray(tmp_path) as ray:
        ray.start_cluster(**json.loads(printed.stdout), **PATIENT)
        jobs = {}
        for name, steps in (("one", 3), ("two", 4)):
            command = ["ray", "job", "submit", f"--submission-id={name}", "--", "python", f"{tmp_path}/{name}/train.py"]
            jobs[name] = launch(ray, tmp_path / name, source, [*command, str(steps)])
        for job in jobs.values():
            job.reached("trained")
        commands = on_node(jobs["one"], "sh", "-c", "cat /proc/[0-9]*/cmdline").stdout.split("\0")
        assert commands.count("distobs-hub") == 2  # and none for those of Ray's daemons that call `ray.init`
        for job in jobs.values():
            job.finish()
        logs = {name: on_node(job, "ray", "job", "logs", name).stdout for name, job in jobs.items()}
    for name, steps in (("one", 3), ("two", 4)):
        assert re.findall(r"distobs: run (\S+) finished", logs[name]) == [f"{name}.Policy"], logs[name]
        assert f"  {steps} steps" in logs[name]
        assert "warning" not in logs[name].partition("distobs")[2]
