"""The job computes and compiles the same with and without distobs, and survives whatever happens to distobs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import requests

from distobs.probe import user_metrics
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.shm.recorder import recorder
from support.jobs import PYTHON, need, torchrun

pytestmark = pytest.mark.usefixtures("plain_python")

TRAIN = """
    import hashlib, random, numpy
    rank = toy.join()
    random.seed(1)
    numpy.random.seed(2)
    model, optimizer = toy.ddp(toy.network(nn.Dropout(), nn.BatchNorm1d(32)))
    for batch in torch.utils.data.DataLoader(toy.Points(20), 8, True, num_workers=1, multiprocessing_context="fork"):
        toy.train_step(model, optimizer, batch)
    state = [*model.state_dict().values(), torch.get_rng_state()]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state)).hexdigest()
    issued = dist.group.WORLD._get_sequence_number_for_group()
    reached("done", digest=digest, python=random.random(), numpy=numpy.random.rand(), issued=issued)
    torch.save(model.module, f"model{rank}.pt")
    dist.barrier()
"""
COMPILE = """
    import warnings
    import torch.distributed._functional_collectives as functional
    from torch._dynamo.utils import counters, get_compilation_metrics
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    inputs, outcomes = torch.ones(4, 16), {}

    class Breaks(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.hooked = toy.network(), nn.Linear(1, 1)
            self.hooked.register_forward_hook(lambda module, args, output: output * 2)

        def forward(self, x):
            x = self.inner(x)
            torch._dynamo.graph_break()
            dist.all_reduce(torch.ones(3), async_op=True).wait()
            dist.barrier()
            return self.hooked(x)

    def whole_step(model, optimizer, batches):
        model(next(batches)).sum().backward()
        optimizer.step()

    def with_collectives(model, x):
        y = model(x).detach()
        dist.all_reduce(y)
        return functional.all_reduce(y, "sum", dist.group.WORLD).sum()

    def observe(name, run):
        torch._dynamo.reset()
        torch._dynamo.utils.clear_compilation_metrics()
        counters.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            values = [run() for _ in range(3)]
        outcomes[name] = {
            "frames": [(each.co_name, each.compile_id, each.graph_op_count) for each in get_compilation_metrics()],
            "breaks": sum(counters["graph_break"].values()),
            "warnings": sorted(str(warning.message)[:100] for warning in caught),
            "values": repr(values),
        }

    model, breaks = toy.network(), Breaks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = iter(torch.utils.data.DataLoader([inputs[0]] * 12, batch_size=4))
    for name, target, args, options in [
        ("module", model, (inputs,), {"fullgraph": True}),
        ("hooked", breaks.hooked, (inputs[:, :1],), {"fullgraph": True}),
        ("collectives", with_collectives, (model, inputs), {"fullgraph": True}),
        ("break", breaks, (inputs,), {}),
        ("step", whole_step, (model, optimizer, batches), {}),
        ("ddp", nn.parallel.DistributedDataParallel(model), (inputs,), {}),
        ("inductor", with_collectives, (model, inputs), {"fullgraph": True, "backend": "inductor"}),
    ]:
        compiled = torch.compile(target, **{"backend": "aot_eager", **options})
        observe(name, lambda: compiled(*args))
    observe("export", lambda: str(torch.export.export(model, (inputs,)).graph))
    observe("fx", lambda: torch.fx.symbolic_trace(model).code)
    observe("script", lambda: torch.jit.script(model)(inputs))
    observe("trace", lambda: torch.jit.trace(toy.network(), inputs).code)
    observe("functorch", lambda: torch.vmap(torch.func.grad(lambda x: model(x).sum()))(inputs).sum())
    reached("done", **outcomes)
"""
SHORT = """
    toy.join()
    model, optimizer = toy.ddp()
    for step, batch in enumerate(toy.batches(10)):
        toy.train_step(model, optimizer, batch)
        if step == 4:
            reached("halfway")
            gate("go")
    reached("trained")
    gate()
    dist.barrier()
"""


def outcome(job, ranks=1):
    assert job.wait() == 0, job.log
    assert not job.warnings()
    return [{name: value for name, value in said.items() if name != "pid"} for said in job.reached("done", ranks)]


@pytest.mark.quick
def test_weights_random_state_and_collectives_are_identical_and_the_model_loads_elsewhere(launch):
    watched = launch(TRAIN, torchrun(2))
    assert outcome(watched, 2) == outcome(launch(TRAIN, torchrun(2), watched=False), 2)
    assert "20 steps" in watched.log
    load = "import sys, torch; sys.modules['distobs'] = None; torch.load('model0.pt', weights_only=False).eval()(torch.ones(2, 16))"
    subprocess.run([sys.executable, "-c", load], cwd=watched.folder, check=True)


def test_torch_compile_sees_no_difference(launch, tmp_path):
    need("g++")
    # Trying out vector instructions and precompiling headers would take longer than the one kernel does.
    sooner = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    jobs = [
        launch(COMPILE, watched=watched, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / f"cache{watched}"), **sooner)
        for watched in (True, False)
    ]
    (watched,), (plain,) = map(outcome, jobs)
    assert watched == plain
    assert all(plain[name]["frames"] for name in ("module", "collectives", "break", "step", "ddp", "inductor"))
    assert "watching 1 rank" in jobs[0].log


@pytest.mark.parametrize("ending", ["clean", "ctrl-c", "killed rank"])
def test_no_process_is_left_and_no_file_but_the_record_and_a_bundle(launch, ending):
    job = launch(SHORT, torchrun(2))
    pids = [said["pid"] for said in job.reached("halfway", 2)]
    (folder,) = job.agents().values()
    if ending == "clean":
        job.open_gate("go")
        job.finish()
    elif ending == "ctrl-c":
        os.killpg(job.process.pid, signal.SIGINT)
    else:
        os.kill(pids[1], signal.SIGKILL)
    job.wait()
    assert (job.pids(), folder.exists()) == ([], False)
    assert {"clean": "finished after", "ctrl-c": "was cancelled after", "killed rank": "failed after"}[
        ending
    ] in job.log
    bundles = ["incident-001.zip"] if ending == "killed rank" else []
    assert sorted(path.name for path in (job.folder / "out").glob("*/*")) == [*bundles, "run.json"]
    assert ("CRITICAL" in job.log) == bool(bundles)


@pytest.mark.parametrize("watched", [True, False])
def test_a_pipe_from_the_job_ends_with_it(launch, watched):
    source = "import distobs; distobs.start(linger=0 if os.environ.get('_DISTOBS_RUN') else 600); gate()"
    job = launch(source, watched=watched, output=subprocess.PIPE)
    job.metrics()
    job.open_gate()
    assert b"watching 1 rank" in job.process.communicate(timeout=60)[0]
    assert bool(job.agents()) != watched  # the lingering agent has let go of the pipe


def test_a_killed_agent_is_replaced_under_the_same_name(launch):
    job = launch(SHORT, torchrun(2))
    job.reached("halfway", 2)
    before, (agent,) = job.state(), job.agents()
    os.kill(agent, signal.SIGKILL)
    job.open_gate("go")
    job.reached("trained", 2)
    assert (
        job.metrics(lambda m: m.per_rank("steps_total") == [10, 10]).value("restarts_total", run_id=before["run_id"])
        == 0
    )
    job.finish()
    assert len(job.warnings()) == 1
    assert "10 steps" in job.log


def test_a_taken_port_is_one_warning_and_another_port(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = launch(SHORT, torchrun(2), DISTOBS_PORT=str(taken.getsockname()[1]))
        job.port = job.state()["port"]
        job.open_gate("go")
        job.metrics(lambda metrics: metrics.per_rank("steps_total") == [10, 10])
    job.finish()
    (warning,) = job.warnings()
    assert f"Using port {job.port}" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("options", ["size=4k", "ro"])
def test_a_full_or_read_only_shm_is_one_warning(launch, options):
    private_mounts = [
        need("unshare"),
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o {options} none /dev/shm && exec "$@"',
        "sh",
    ]
    job = launch(SHORT, torchrun(2), prefix=private_mounts)
    job.open_gate("go")
    job.metrics(lambda metrics: metrics.per_rank("steps_total") == [10, 10])
    job.finish()
    (warning,) = job.warnings()
    assert "/dev/shm" in warning


def test_an_unwritable_incident_folder_still_gives_the_finding(launch, tmp_path):
    (tmp_path / "file").touch()
    job = launch("toy.network()(torch.ones(1, 16)); raise KeyError('k')", DISTOBS_DIR=str(tmp_path / "file" / "out"))
    assert job.wait() == 1
    assert "CRITICAL  Rank 0 raised KeyError" in job.log
    assert len(job.warnings()) == 1


def test_a_failing_source_is_one_warning_and_shows_as_off(launch):
    job = launch("""
        from distobs.probe.sources.collectives.channels import channels
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        channels.describe_call = None
        for _ in range(3):
            dist.all_reduce(total := torch.ones(1))
        reached("done", total=total.item())
        gate()
    """)
    assert job.reached("done")[0]["total"] == 1
    assert (
        job.metrics(lambda metrics: metrics.value("source_up", source="collectives") == 0).value(
            "source_up", source="steps"
        )
        == 1
    )
    job.finish()
    assert len(job.warnings()) == 1


def test_without_ptrace_the_ranks_own_handler_gives_its_stack(launch):
    # A process that is not dumpable refuses all who lack CAP_SYS_PTRACE.
    without_capability = [need("setpriv"), "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
    source = "import ctypes, distobs; distobs.start(); ctypes.CDLL(None).prctl(4, 0); reached('ready'); gate()"
    job = launch(source, PYTHON, prefix=without_capability)
    job.reached("ready")
    (group,) = job.until(lambda: job.get("/api/v1/stacks").json()["groups"])
    assert (group["source"], group["threads"][0]["frames"][0]["function"]) == ("handler", "gate")


def test_the_probe_loads_no_server_and_the_agent_no_torch(launch):
    job = launch("toy.network()(torch.ones(1, 16)); reached('ready', modules=list(sys.modules)); gate()")
    loaded = {name.partition(".")[0] for name in job.reached("ready")[0]["modules"]}
    assert not loaded & {"aiohttp", "msgspec", "jinja2", "prometheus_client", "opentelemetry", "grpc", "psutil"}
    job.metrics()
    (agent,) = job.agents()
    with open(f"/proc/{agent}/maps") as maps:
        assert "libtorch" not in maps.read()
    assert os.getsid(agent) != os.getsid(job.process.pid)


def test_errors_pass_through_the_hooks_unchanged_and_pin_nothing(launch):
    source = """
        import datetime, gc, weakref
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        errors = []

        def note(function, *args):
            try:
                function(*args)
            except Exception as error:
                errors.append(f"{type(error).__name__}: {error}")

        class Slow(dist.Work):
            def wait(self, *args):
                return super().wait(datetime.timedelta(milliseconds=1))

        def attempt():
            model = toy.network()
            attempt.model = weakref.ref(model)
            torch.optim.SGD(model.parameters()).step(lambda: model(torch.ones(1, 3)))

        note(attempt)
        note(lambda: Slow().wait())
        note(dist.all_gather, [torch.ones(3)], torch.ones(2))
        note(dist.broadcast, torch.ones(2), 5)
        gc.collect()
        reached("done", errors=errors, freed=attempt.model() is None)
    """
    (watched,), (plain,) = (outcome(launch(source, watched=watched)) for watched in (True, False))
    assert watched == plain
    assert (len(plain["errors"]), plain["freed"]) == (4, True)


def test_a_running_job_can_be_profiled_again_and_again_and_ends_cleanly_in_the_middle_of_it(launch):
    source = """
        toy.join()
        model, optimizer = toy.ddp()
        done = torch.zeros(1)
        while not done:
            toy.train_step(model, optimizer, (torch.ones(8, 16), torch.ones(8, 1)))
            done += os.path.exists("end.gate")
            dist.all_reduce(done)
            time.sleep(0.005)
    """
    job = launch(source, torchrun(2))
    job.metrics(lambda metrics: len(metrics.per_rank("loss")) == 2)
    for _ in range(5):
        assert job.get("/profile?duration=0.3&format=json").json()["responded"] == 2
    job.until(lambda: job.get("/profile?duration=0.5") and "aten::addmm" in job.get("/ranks/1/profile.json").text)
    with contextlib.suppress(requests.Timeout):
        job.get("/profile?duration=60", timeout=1)
    assert job.get("/profile").status_code == 429
    job.finish()


def test_a_thread_of_ours_that_waits_for_the_recorder_does_not_hold_up_the_scripts_metrics(monkeypatch):
    waiting, released = threading.Event(), threading.Event()
    in_time = []

    def allocate(count):
        """As if the script's thread held the recorder's lock, which only that thread can take again."""
        if threading.current_thread() is ours:
            waiting.set()
            in_time.append(released.wait(10))

    monkeypatch.setattr(recorder, "allocate", allocate)
    monkeypatch.setattr(user_metrics, "_declared", {})
    ours = threading.Thread(target=RankMetric("example_total", "An example.").add)
    ours.start()
    assert waiting.wait(10)
    user_metrics.declare(user_metrics.Counter, "signals", "")
    released.set()
    ours.join()
    assert in_time == [True]
