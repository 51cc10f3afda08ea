"""Real jobs whose pauses are known. Each script times its own, so a crowded machine changes the truth too."""

import json
import os
import signal
import time

import pytest

from distobs.runs import store
from distobs.runs.reporting import report_of
from support.jobs import PATIENT, PYTHON, Job, torchrun

TIMING = """
    import collections, contextlib, gc
    from torch.utils.data import DataLoader, Dataset
    spent = collections.Counter()

    @contextlib.contextmanager
    def timed(name):
        began = time.monotonic()
        yield
        spent[name] += time.monotonic() - began

    class Slow(nn.Linear):
        def forward(self, inputs):
            time.sleep(0.03)
            return super().forward(inputs)

    class SlowToSave:
        def __reduce__(self):
            time.sleep(0.7)
            return int, ()
"""

PAUSES = """
    class Data(Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            time.sleep(0.04)  # loads
            return torch.randn(4)

    rank = toy.join()
    model, optimizer = toy.ddp(Slow(4, 1))
    batches = iter(DataLoader(Data()))
    for step in range(1, 61):
        with timed("input"):
            batch = next(batches)
        with timed("training"):
            model(batch).sum().backward()
            optimizer.step()
        with timed("script"):
            time.sleep(0.04)  # logs
        if step % 20 == 0:
            with timed("evaluation"), torch.no_grad():
                model.eval()
                for _ in range(20):
                    model(batch)  # evaluates
                    time.sleep(0.01)
                model.train()
        if step % 15 == 5 and rank == 0:
            with timed("checkpoint"):
                torch.save([model.state_dict(), SlowToSave()], "weights.pt")  # saves
    reached("trained", **spent)
    gate()
"""


def record_of(job):
    (path,) = (job.folder / "out").glob(f"*/{store.FILE_NAME}")
    return store.read(path)


def report(job):
    return report_of(record_of(job), time.time())


def line_of(job, comment):
    lines = (job.folder / "train.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


def bottleneck(job, cause):
    return next(each for each in report(job).bottlenecks if each.cause == cause)


def assert_near(found, part, truths):
    """Within a tenth of what some rank has measured. On a crowded machine a finding may have taken some of it."""
    seconds = (found.seconds | found.parts["other"])[part]
    assert 0.9 * min(truths) - found.seconds["stalled"] <= seconds <= 1.1 * max(truths), (part, found.seconds)


@pytest.fixture(scope="module")
def pausing(tmp_path_factory):
    began = time.monotonic()
    job = Job(tmp_path_factory.mktemp("pausing"), TIMING + PAUSES, torchrun(2), **PATIENT)
    try:
        job.truths = job.reached("trained", 2)
        job.counted = job.metrics(lambda metrics: metrics.value("job_steps", stat="min") == 60)
        job.shares = job.get("/api/v1/overview").json()["phase_shares"]
        job.finish()
        job.longest = time.monotonic() - began
        yield job
    finally:
        job.close()


def test_the_parts_add_up_to_the_time_since_the_launch(pausing):
    found = report(pausing)
    assert (found.state, found.steps, found.world_size) == ("finished", 60, 2)
    assert sum(found.seconds.values()) == pytest.approx(found.wall_seconds)
    assert found.wall_seconds == pytest.approx(record_of(pausing).updated - found.started, rel=0.02)
    assert found.wall_seconds < pausing.longest
    assert all(found.parts["startup"][part] > 0 for part in ("launch", "imports", "rendezvous"))


@pytest.mark.parametrize("part", ["input", "evaluation", "script"])
def test_a_known_pause_is_within_a_tenth(pausing, part):
    assert_near(report(pausing), part, [truth[part] for truth in pausing.truths])


def test_the_rank_that_waits_for_a_checkpoint_is_charged_to_it(pausing):
    saver, waiter = pausing.truths
    found = report(pausing)
    assert_near(found, "checkpoint", [saver["checkpoint"]])
    assert found.seconds["training"] < waiter["training"] - 0.8 * saver["checkpoint"]


@pytest.mark.parametrize(
    ("cause", "comment", "advice"),
    [
        ("input", "loads", "num_workers=0"),
        ("checkpoint", "saves", "One rank saves while the others wait, as torch.save is synchronous"),
        ("evaluation", "evaluates", "less often"),
        ("script", "logs", "outside the DataLoader"),
    ],
)
def test_a_bottleneck_has_its_line_and_advice(pausing, cause, comment, advice):
    found = bottleneck(pausing, cause)
    assert line_of(pausing, comment) in [line.line for line in found.where]
    assert advice in found.advice


def test_the_summary_leads_with_goodput_and_the_largest_bottleneck(pausing):
    found = report(pausing)
    lines = pausing.log[pausing.log.rindex("distobs: run ") :].splitlines()
    assert lines[1].startswith(f"  Goodput {found.goodput:.0%}. The rest: ")
    assert lines[2] == f"  Bottleneck: {found.bottlenecks[0].summary}"
    assert lines[-1] == f"  Report: distobs report {pausing.folder / 'out' / found.run_id}"


def test_the_counters_have_every_category(pausing):
    counted = pausing.counted.by("category", "job_seconds_total")
    assert counted.keys() == report(pausing).seconds.keys()
    assert counted["checkpoint"] > 1 and counted["training"] > 1


def test_the_overview_shows_evaluation_apart_and_the_released_series_keeps_its_phases(pausing):
    assert pausing.shares["evaluation"] > 0 and pausing.shares["checkpoint"] > 0
    assert "evaluation" not in pausing.counted.by("phase", "job_phase_ratio")


def test_the_record_says_what_ran_and_how_it_went(pausing):
    found = report(pausing)
    assert found.command[-1] == "train.py"
    assert found.variables["OMP_NUM_THREADS"] == "1"
    assert {"python", "torch"} <= found.versions.keys()
    assert found.hosts == [os.uname().nodename]
    assert found.history[-1].step == 60
    assert all(point.loss is not None for point in found.history)


def test_other_savers_the_collector_the_compiler_and_a_teacher(launch):
    script = """
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    import io, pickle

    class SlowWriter(dcp.FileSystemWriter):
        def write_data(self, *args):
            time.sleep(0.6)
            return super().write_data(*args)

    class SlowTensors(dict):
        def items(self):
            time.sleep(0.3)
            return super().items()

    def slow_backend(graph, inputs):
        time.sleep(1)
        return graph.forward

    toy.join()
    model, teacher = Slow(4, 1), Slow(4, 1).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    compiled = torch.compile(lambda x: x * 2, backend=slow_backend)
    garbage = [[] for _ in range(300_000)]
    for step in range(1, 21):
        with timed("training"):
            with torch.no_grad():
                target = teacher(torch.ones(2, 4))
            (model(torch.ones(2, 4)) - target).sum().backward()
            optimizer.step()
        pickle.dumps(target)
        with timed("gc"):
            gc.collect()  # collects
        if step == 5:
            with timed("compile"):
                compiled(torch.ones(1))
        if step == 10:
            with timed("checkpoint"):
                dcp.save(model.state_dict(), storage_writer=SlowWriter("sharded"))
        if step == 15:
            with timed("checkpoint"):
                save_file(SlowTensors(model.state_dict()), "weights.safetensors")
    reached("trained", **spent)
    """
    job = launch(TIMING + script, torchrun(1), **PATIENT)
    (truth,) = job.reached("trained")
    job.finish()
    found = report(job)
    for part in ("training", "checkpoint", "gc"):
        assert_near(found, part, [truth[part]])
    assert 1 <= found.seconds["compile"] <= truth["compile"]
    assert record_of(job).traits.evaluations <= 1  # until the first step, the teacher may be the model
    traits = record_of(job).traits
    assert (traits.checkpoints, traits.savers) == (2, ["torch.distributed.checkpoint.save", "safetensors' save_file"])
    assert bottleneck(job, "gc").where[0].line == line_of(job, "collects")
    assert "calls gc.collect()" in bottleneck(job, "gc").advice


def test_what_only_looks_like_training_a_checkpoint_an_evaluation_or_a_collection(launch):
    script = """
    class Caching(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            torch.save(index, "cached.pt")
            if index == 20:  # outside the phases, one sample in torch.compile's set-up would be 0.5 s of compute
                torch.compile(lambda x: x * 2, backend=collecting_backend)(torch.ones(4))
            return torch.ones(4)

    def collecting_backend(graph, inputs):
        with timed("compile"):
            for _ in range(10):
                gc.collect()
        return graph.forward

    def evaluate(model, batches):
        with timed("evaluation"), torch.no_grad():
            model.eval()
            for _ in range(batches):
                model(torch.ones(1, 4))
            model.train()

    def train(rank):
        model = Slow(4, 1)
        evaluate(model, 80)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, batch in enumerate(DataLoader(Caching()), 1):
            with timed("training"):
                model(batch).sum().backward()
                optimizer.step()
            if step == 10:
                evaluate(model, 60)
                with timed("script"):
                    time.sleep(4)
        reached("trained", **spent)

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train)
    """
    job = launch(TIMING + script, [*PYTHON, "--api-key", "hunter2-hunter2"], **PATIENT)
    (truth,) = job.reached("trained")
    job.finish()
    found = report(job)
    for part in ("training", "evaluation"):
        assert_near(found, part, [truth[part]])
    assert found.seconds["checkpoint"] == 0
    assert found.parts["other"]["gc"] < truth["compile"] / 2 <= found.seconds["compile"]
    assert found.wall_seconds == pytest.approx(record_of(job).updated - found.started, rel=0.02)
    assert [point.step for point in found.history] == sorted(point.step for point in found.history)
    assert found.history[-1].step <= found.steps == 30
    assert found.command[1:3] == ["train.py", "--api-key"] and "hunter2" not in found.command[3]


def test_a_secret_that_another_variable_repeats_stays_out_of_the_record(launch):
    secret = "s3cr3t-value-0123456789"
    job = launch("toy.join()", torchrun(1), HF_TOKEN=secret, NCCL_LICENCE=secret, DISTOBS_RUN_ID="語" * 100)
    assert job.wait() == 0, job.log
    shown = job.cli("report", "語" * 100, "--json")
    assert "NCCL_LICENCE" in json.loads(shown.stdout)["variables"] and secret not in shown.stdout


def test_a_workers_line_and_gradients_that_are_reduced_in_every_pass(launch):
    script = """
    class Data(Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.05)  # loads
            return torch.randn(4)

    def slowly(state, bucket):
        reduced = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return reduced.then(lambda done: (time.sleep(0.02), done.value()[0])[1])

    toy.join()
    model, optimizer = toy.ddp(nn.Linear(4, 1))
    model.register_comm_hook(None, slowly)
    for count, batch in enumerate(DataLoader(Data(), num_workers=1), 1):
        model(batch).sum().backward()
        if count % 4 == 0:
            optimizer.step()
            if os.path.exists("end.gate"):
                break
    """
    job = launch(TIMING + script, torchrun(1), **PATIENT)

    def has_both():
        found = job.get("/api/v1/report").json().get("bottlenecks", [])
        return len(found) > 1 and any(line.get("worker") for each in found for line in each["where"])

    job.until(has_both, "a worker's line")
    job.finish()
    waiting = bottleneck(job, "input")
    assert (waiting.where[0].line, waiting.where[0].worker) == (line_of(job, "loads"), True)
    assert "num_workers=1" in waiting.advice
    reducing = bottleneck(job, "communication")
    assert "4 times in each step" in reducing.advice and "no_sync()" in reducing.advice
    assert reducing.most_saved == pytest.approx(0.75 * reducing.seconds, abs=0.01)


def test_a_simulated_gpu_hides_the_input_that_its_host_waits_for(launch):
    script = """
    from support import simulated_gpu as gpu
    rank = toy.join()
    gpu.install()

    class Data(Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.1)
            return torch.ones(1)

    class Model(nn.Linear):
        def forward(self, inputs):
            gpu.kernel(0.3 if rank == 0 else 0.1)
            return super().forward(inputs).sum()

    model = Model(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batches = iter(DataLoader(Data()))
    for step in range(24):
        model(torch.ones(1, 1)).backward()
        dist.all_reduce(gpu.on_gpu(torch.ones(8)))
        next(batches)
        optimizer.step()
        gpu.synchronize()
    """
    job = launch(TIMING + script, torchrun(2), **PATIENT)
    assert job.wait() == 0, job.log
    found = report(job)
    assert record_of(job).traits.on_device
    # The hosts spend a third of each step on input and the rest in a sync. The GPUs compute for two thirds.
    assert found.seconds["input"] + found.parts["other"]["script"] < 0.3 * found.seconds["training"]
    assert found.parts["training"]["compute"] > found.parts["training"]["communication"] > 0.5


RESUMING = """
    toy.join()
    model = Slow(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    done = 0
    if os.path.exists("weights.pt"):
        done, weights = torch.load("weights.pt")
        model.load_state_dict(weights)
    for step in range(done + 1, 61):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if step % 20 == 0:
            torch.save((step, model.state_dict()), "weights.pt")
        if step == 30 and not os.path.exists("crashed"):
            open("crashed", "w").close()
            raise RuntimeError("once")
        if step == 45 and not os.path.exists("end.gate"):
            reached("held")
            gate()
"""


def test_a_restart_and_a_new_launch_after_a_kill_are_attempts_of_one_run(launch):
    variables = PATIENT | {"DISTOBS_RUN_ID": "long-run"}
    first = launch(TIMING + RESUMING, torchrun(1, "--max-restarts", "1"), **variables)
    first.reached("held")
    first.until(lambda: report(first).steps == 45, "a record with the latest step")
    first.kill()
    assert report(first).state == "running"
    assert report_of(record_of(first), time.time() + 3600).state == "lost"

    first.open_gate()
    second = launch(TIMING + RESUMING, torchrun(1), folder=first.folder, **variables)
    assert second.wait() == 0, second.log
    found = report(second)
    assert (found.state, found.attempts, found.steps, found.repeated_steps) == ("finished", 3, 60, 15)
    assert found.samples == 120
    assert found.seconds["repeated"] >= 15 * 0.03
    assert found.seconds["restart"] > 0
    assert found.wall_seconds == pytest.approx(record_of(second).updated - found.started, rel=0.02)
    assert [finding.kind for finding in found.findings] == ["rank_died"]
    assert [(each.host, each.kind) for each in record_of(second).culprits] == [(os.uname().nodename, "rank_died")]
    assert "2 restarts" in second.log


def test_an_agent_that_replaces_a_killed_one_goes_on_with_the_same_attempt(launch):
    job = launch(TIMING + RESUMING.replace("step == 30", "False"), torchrun(1), **PATIENT)
    job.reached("held")
    job.until(lambda: list((job.folder / "out").glob("*/run.json")) and report(job).steps == 45, "a record")
    (agent,) = job.agents()
    os.kill(agent, signal.SIGKILL)
    job.until(lambda: set(job.agents()) - {agent}, "another agent")
    job.metrics(lambda metrics: metrics.find("job_seconds_total"))
    job.finish()
    found = report(job)
    assert (found.attempts, found.steps, found.seconds["restart"]) == (1, 60, 0)


@pytest.mark.parametrize(
    ("content", "said", "kept_as"),
    [
        (b'{"format": "distobs run record", "version": 1, "run', "the old one is kept as run.damaged", "run.damaged"),
        (json.dumps({"format": "distobs run record", "version": 99}).encode(), "will not be recorded", "run.json"),
    ],
)
def test_an_earlier_record_that_cannot_be_read_is_not_lost(launch, tmp_path, content, said, kept_as):
    folder = tmp_path / "job" / "out" / "again"
    folder.mkdir(parents=True)
    (folder / store.FILE_NAME).write_bytes(content)
    job = launch("toy.join()", torchrun(1), folder=tmp_path / "job", DISTOBS_RUN_ID="again")
    assert job.wait() == 0, job.log
    assert [said in warning for warning in job.warnings()] == [True]
    assert (folder / kept_as).read_bytes() == content
