"""Verdicts on real Ray actors and Ray Train workers. The jobs share one cluster."""

import json
import os
import signal
import textwrap

import pytest

from support.jobs import NO_STRAGGLERS, PATIENT
from support.servers.ray import Ray

# `make test-ray` runs the cases that have this mark too.
RARE = pytest.mark.skipif("TEST_RAY" not in os.environ, reason="`make test-ray` runs it")
PRELUDE = """\
import asyncio, json, os, signal, subprocess, sys, threading, time
import ray
from support.ports import free_port
from support.steering import gate, reached

HERE = os.getcwd()
watching = json.loads(subprocess.check_output(["distobs", "env", "--json"]))
settings = {name: value for name, value in os.environ.items() if name.startswith(("DISTOBS_", "JOB_MARK"))}
watching["PYTHONPATH"] += os.pathsep + HERE
ray.init(address="auto", runtime_env={"env_vars": watching | settings})


class Trainer:
    def join(self, rank, port):
        import torch, torch.distributed as dist, toy
        os.chdir(HERE)
        self.rank = rank
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.model, self.optimizer = toy.ddp()
        self.batches = iter(toy.batches())

    def train(self, steps, raises_on=None):
        import toy
        if self.rank == raises_on:
            raise ValueError("a bad batch")  # raises
        for _ in range(steps):
            toy.train_step(self.model, self.optimizer, next(self.batches))

    def hang(self):
        if self.rank == 1:
            reached("hangs")
            threading.Event().wait()  # hangs
        Trainer.train(self, 1)


class AsyncTrainer(Trainer):
    async def hang(self):
        if self.rank == 1:
            await asyncio.Event().wait()  # awaits


def run(actor, function, *arguments):
    return actor.__ray_call__.remote(lambda self: function(*arguments))


def group(kind=Trainer, **options):
    actors = [ray.remote(kind).options(num_cpus=0, **options).remote() for _ in range(2)]
    port = free_port()
    ray.get([actor.join.remote(rank, port) for rank, actor in enumerate(actors)])
    ray.get([actor.train.remote(20) for actor in actors])
    return actors

"""
TRAIN = """
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

def loop():
    import ray.train.torch, torch, toy
    if FAILS_AT == "start" and ray.train.get_context().get_world_rank() == 1:
        threading.Event().wait()  # never starts
    model = ray.train.torch.prepare_model(toy.network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(toy.batches(30)):
        if step == FAILS_AT and ray.train.get_context().get_world_rank() == 1:
            raise ValueError("a bad shard")  # fails
        toy.train_step(model, optimizer, batch)
        if step % 10 == 9:
            ray.train.report({"step": step})

TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=HERE)).fit()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Ray(tmp_path_factory.mktemp("ray")) as ray:
        ray.start_cluster(dashboard=False)
        yield ray


@pytest.fixture
def drive(cluster, tmp_path):
    jobs = []

    def start(source, **settings):
        jobs.append(
            cluster.launch(textwrap.dedent(source), folder=tmp_path, watched=False, prelude=PRELUDE, **settings)
        )
        return jobs[-1]

    yield start
    for job in jobs:  # the next one needs the agent's port
        job.kill()


def outcome(job):
    """The report on a job of one group, once that has ended."""
    job.wait()

    def ended():
        printed = job.cli("report", "--json", job.folder / "out").stdout
        return printed and (report := json.loads(printed))["state"] not in ("starting", "running") and report

    job.until(lambda: not job.agents(), "the agent's end")
    return job.until(ended, "the run's end")


def bundles(job):
    return list(job.folder.glob("out/**/incident-*.zip"))


def lines_of(finding):
    return [place["text"].rpartition("# ")[2] for place in finding["where"] if place["file"].endswith("train.py")]


def states(job):
    return "".join(node["states"] for node in job.get("/api/v1/overview").json()["nodes"])


@pytest.mark.parametrize(
    "end",
    [
        "",
        pytest.param("for actor in actors: ray.kill(actor)", marks=RARE),
        pytest.param("del actors", marks=RARE),
        pytest.param("ray.shutdown()", marks=RARE),
        pytest.param("ray.wait([run(actor, ray.actor.exit_actor) for actor in actors], num_returns=2)", marks=RARE),
    ],
)
def test_actors_that_have_done_their_work_have_finished(drive, end):
    job = drive(f"actors = group()\n{end}", **PATIENT)
    report = outcome(job)
    assert (report["state"], report["steps"], report["findings"], bundles(job)) == ("finished", 20, [], [])


@RARE
@pytest.mark.parametrize("v2", ["1", "0"])
def test_ray_train_finishes(drive, v2):
    job = drive(f"FAILS_AT = None{TRAIN}", RAY_TRAIN_V2_ENABLED=v2, **PATIENT)
    report = outcome(job)
    assert (report["state"], report["steps"], report["findings"], bundles(job)) == ("finished", 30, [], [])


@pytest.mark.parametrize("v2", ["1", pytest.param("0", marks=RARE)])
def test_under_ray_train_the_verdict_has_the_exception_and_its_line(drive, v2):
    job = drive(f"FAILS_AT = 15{TRAIN}", RAY_TRAIN_V2_ENABLED=v2, **PATIENT)
    report = outcome(job)
    (finding,) = report["findings"]
    assert (report["state"], finding["kind"], finding["cause"]) == ("failed", "rank_died", "exception")
    assert finding["summary"] == "Rank 1 raised ValueError: a bad shard (step 16)."
    assert lines_of(finding) == ["fails"] and bundles(job)


@pytest.mark.parametrize(
    ("end", "says"),
    [
        ("ray.kill(actors[1])", "Rank 1 was ended in the middle of a call"),
        pytest.param("os.kill(pid, signal.SIGKILL)", "Rank 1 was killed by SIGKILL", marks=RARE),
        pytest.param("os.kill(pid, signal.SIGTERM)", "Rank 1 was killed by SIGTERM", marks=RARE),
        pytest.param("os.kill(pid, signal.SIGSEGV)", "Rank 1 crashed with SIGSEGV", marks=RARE),
    ],
)
def test_an_actor_that_is_killed_in_a_call_has_died(drive, end, says):
    source = f"""
    actors = group()
    pid = ray.get(run(actors[1], os.getpid))
    calls = [actor.train.remote(1000) for actor in actors]
    gate("kill")
    {end}
    ray.get(calls)
    """
    job = drive(source, **PATIENT)
    job.metrics(lambda metrics: min(metrics.per_rank("steps_total"), default=0) > 25)
    job.open_gate("kill")
    report = outcome(job)
    assert report["state"] == "failed" and says in report["findings"][0]["summary"]


@pytest.mark.parametrize("options", [pytest.param("", marks=RARE), "max_concurrency=4"])
def test_idle_actors_are_told_from_missing_failed_and_hung_ones(drive, options):
    source = f"""
    actors = group({options})
    gate("idle")
    calls = [actors[0].train.remote(5)]
    gate("uncalled")
    ray.wait([actors[1].train.remote(5, raises_on=1)])
    gate("raised")
    ray.get([*calls, actors[1].train.remote(5)])
    gate("retried")
    ray.get([actor.hang.remote() for actor in actors])
    """
    job = drive(source, DISTOBS_HANG_AFTER="5", **NO_STRAGGLERS)

    def idle_for():
        ranks = job.get("/api/v1/ranks").json()["ranks"]
        return min(
            (rank["idle_seconds"] if rank.get("between_calls") and rank["steps"] else 0 for rank in ranks), default=0
        )

    job.until(lambda: idle_for() > 8, "a long rest")
    assert job.verdict()["status"] == "healthy" and states(job) == "ii"
    job.open_gate("idle")
    uncalled = job.finding("rank_stuck", cause="idle", ranks=[1], waiting_ranks=[0])
    assert uncalled["summary"] == "Rank 1 is idle, with no call to run; rank 0 waits in all_reduce (DDP)."
    job.open_gate("uncalled")
    assert lines_of(job.finding("rank_died", cause="exception", ranks=[1])) == ["raises"]
    job.open_gate("raised")
    job.until(lambda: job.verdict()["status"] == "healthy" and states(job) == "ii", "the recovery")
    job.open_gate("retried")
    assert lines_of(job.finding("rank_stuck", cause="blocked", ranks=[1])) == ["hangs"]
    os.killpg(job.process.pid, signal.SIGINT)
    assert outcome(job)["state"] == "cancelled"


@RARE
def test_a_call_that_hangs_in_an_await_is_not_idle(drive):
    job = drive(
        "actors = group(AsyncTrainer)\nreached('trained')\ngate('rest')\nray.get([actor.hang.remote() for actor in actors])"
    )
    job.reached("trained")
    job.until(lambda: states(job) == "ii", "the rest")
    job.open_gate("rest")
    stalled = job.finding("job_stalled", ranks=[1])
    assert stalled["summary"].endswith("rank 1 is asleep or blocked on a lock, and rank 0 is idle.")
    assert lines_of(stalled) == ["awaits"]


@RARE
def test_a_hang_before_ray_trains_first_step_is_found_on_its_thread(drive):
    job = drive(f"FAILS_AT = 'start'{TRAIN}")
    assert lines_of(job.finding("rank_stuck", cause="blocked", ranks=[1], waiting_ranks=[0])) == ["never starts"]
    os.killpg(job.process.pid, signal.SIGINT)
    report = outcome(job)
    assert report["state"] in ("cancelled", "failed")  # Ray Train may abort its workers with SIGKILL
    assert "rank_stuck" in [finding["kind"] for finding in report["findings"]]


@RARE
def test_a_call_to_exit_keeps_its_status_and_line(drive):
    source = """
    def leave():
        sys.exit(3)  # exits
    ray.get(run(group()[1], leave))
    """
    report = outcome(drive(source, **PATIENT))
    (finding,) = report["findings"]
    assert (report["state"], finding["summary"]) == ("failed", "Rank 1 exited with status 3 in step 21.")
    assert lines_of(finding)[0] == "exits"


@RARE
def test_groups_that_take_long_turns_are_idle_and_not_stalled(drive):
    source = """
    actors, critics = group(), group()
    for each in (critics, actors, critics):
        ray.get([worker.train.remote(200) for worker in each])
    """
    job = drive(source, DISTOBS_HANG_AFTER="6", **NO_STRAGGLERS)
    assert job.wait() == 0, job.log
    job.until(lambda: not job.agents(), "the agents' end")
    reports = [json.loads(job.cli("report", "--json", run).stdout) for run in job.folder.glob("out/*/")]
    assert sorted(report["steps"] for report in reports) == [220, 420] and not bundles(job)
    for report in reports:
        assert (report["state"], report["findings"], report["seconds"]["stalled"]) == ("finished", [], 0)
        assert report["parts"]["other"]["idle"] > 6
